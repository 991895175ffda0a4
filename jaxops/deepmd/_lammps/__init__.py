"""Models in LAMMPS, through its ML-IAP package, and the lines of a script that use one."""

import re

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import Architecture

# Scripts call `stored.connect` by these names: the first for one model, the second for several.
FUNCTIONS = ("jaxops_setup", "model_devi")


def element_names(architecture: Architecture) -> list[str]:
    """What ``pair_coeff`` calls the types: their indices, if the model does not name them."""
    return list(architecture.type_map or map(str, range(architecture.ntypes)))


def pair_lines(path: str, architecture: Architecture) -> tuple[str, str]:
    names = " ".join(map(quoted, element_names(architecture)))
    return f"pair_style mliap unified {quoted(path)} 0", f"pair_coeff * * {names}"


def python_lines(models: int) -> tuple[str, str]:
    """The lines that hand the running LAMMPS to a file of so many models."""
    name, keywords = FUNCTIONS[models > 1], "out_freq 100 out_file model_devi.out" * (models > 1)
    return f'python {name} input 2 SELF "{keywords}" format ps exists', f"python {name} invoke"


def quoted(text: str) -> str:
    """One word of a script, in which LAMMPS sees no variable, comment or second line.

    >>> print(quoted("run/model.pkl"), quoted("my $HOME #1.pkl"), quoted('a "b".pkl'))
    run/model.pkl "my $HOME #1.pkl" 'a "b".pkl'
    """
    if text.isascii() and text.isprintable() and '"""' not in text:  # LAMMPS garbles other letters.
        if re.fullmatch(r"[\w./+-]+", text):
            return text
        for quote in "\"'":
            if quote not in text:
                return f"{quote}{text}{quote}"
    raise InputError(f"{text!r} cannot be written in a LAMMPS script; choose a plain ASCII name")
