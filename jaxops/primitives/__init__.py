"""The operators, one file or folder per family. Private: import them from ``jaxops``."""

__all__: list[str] = []
