"""The operators, one file per family. Private: import them from ``jaxops``."""

__all__: list[str] = []
