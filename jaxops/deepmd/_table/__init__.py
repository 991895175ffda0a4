"""Summing a net of one scalar over an atom's neighbours: directly, or through a table."""
