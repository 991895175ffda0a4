"""Paddle's activations, one file per family of formulas."""
