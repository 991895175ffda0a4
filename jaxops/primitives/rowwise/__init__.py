"""Normalisations and losses. A primitive sees one row, and ``vmap`` supplies the other axes."""
