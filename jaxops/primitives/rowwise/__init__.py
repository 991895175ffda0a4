"""Normalisations and losses. A primitive works along axis 0, and ``vmap`` supplies earlier axes."""
