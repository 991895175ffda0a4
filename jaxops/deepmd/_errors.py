"""The error that the command line reports without a traceback."""


class InputError(ValueError):
    """A fault in what the user supplied: an input file, data, a model or an argument."""


def yaml_fault(error: Exception) -> str:
    """PyYAML's message on one line."""
    return " ".join(str(error).replace('in "<byte string>",', "at").split())
