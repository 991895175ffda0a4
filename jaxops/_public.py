"""Public names, as pickles and tracebacks record them."""

import inspect
import sys


def publish(module_name: str) -> None:
    """Make a module the home of its ``__all__``, so that private modules stay free to move."""
    module = sys.modules[module_name]
    for name in module.__all__:
        value = vars(module).get(name)
        if inspect.isfunction(value) or inspect.isclass(value):
            # Methods move with their class, or doctest would pass them over.
            for part in (value, *filter(inspect.isfunction, vars(value).values())):
                part.__module__ = module_name
