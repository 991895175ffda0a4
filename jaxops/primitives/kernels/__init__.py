"""Numerics for the operators' formulas. Nothing here is a primitive or gets differentiated."""
