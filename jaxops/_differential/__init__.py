"""Differential operators in one pass: truncated Taylor series pushed through a jaxpr."""
