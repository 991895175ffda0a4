"""Paddle's operators on the sequences of a LoDTensor."""
