"""The error that the command line reports without a traceback."""


class InputError(ValueError):
    """A fault in what the user supplied: an input file, data, a model or an argument."""
