"""The lines of a LAMMPS input script that use a model."""

import re

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import Architecture

# Input scripts call the function by this name.
DEVIATION_FUNCTION = "model_devi"
DEVIATION_LINES = (
    f'python {DEVIATION_FUNCTION} input 2 SELF "out_freq 100 out_file model_devi.out" '
    "format ps exists",
    f"python {DEVIATION_FUNCTION} invoke",
)


def element_names(architecture: Architecture) -> list[str]:
    """What ``pair_coeff`` calls the types: their indices, if the model does not name them."""
    return list(architecture.type_map or map(str, range(architecture.ntypes)))


def pair_lines(path: str, architecture: Architecture) -> tuple[str, str]:
    names = " ".join(map(quoted, element_names(architecture)))
    return f"pair_style mliap unified {quoted(path)} 0", f"pair_coeff * * {names}"


def quoted(text: str) -> str:
    """One word of a script, in which LAMMPS sees no variable, comment or second line.

    >>> print(quoted("run/model.pkl"), quoted("my $HOME #1.pkl"), quoted('a "b".pkl'))
    run/model.pkl "my $HOME #1.pkl" 'a "b".pkl'
    """
    if re.fullmatch(r"[\w./+-]+", text):
        return text
    for quote in "\"'":
        if quote not in text and '"""' not in text and text.isprintable():
            return f"{quote}{text}{quote}"
    raise InputError(f"{text!r} cannot be written in a LAMMPS script; choose a plainer name")
