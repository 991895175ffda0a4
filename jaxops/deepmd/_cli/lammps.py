"""``jaxops-dp lammps``: write the file that LAMMPS loads, and print the lines that use it."""

from argparse import Namespace
from pathlib import Path

from jaxops.deepmd._cli.messages import log, show_results
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.containers import read_model
from jaxops.deepmd._inference.arguments import as_parameters
from jaxops.deepmd._inference.model_devi import check_alike
from jaxops.deepmd._lammps.script import DEVIATION_LINES, pair_lines
from jaxops.deepmd._lammps.stored import to_pickle
from jaxops.deepmd._runtime.outputs import Backup, check_distinct, check_writable, write_atomically


def run(options: Namespace) -> int:
    paths, output = options.models, options.output
    for path in paths:
        check_distinct({"--model": path, "--output": output})
    _check_output(output)
    models = [read_model(path) for path in paths]
    check_alike(list(map(str, paths)), models)
    for model in models:
        try:
            as_parameters(model.architecture, options.fparam, options.aparam, 1, 1)
        except InputError as error:
            raise InputError(f"--{error}") from None
    lines = pair_lines(str(output), models[0].architecture) + DEVIATION_LINES * (len(models) > 1)
    Backup().keep(output)
    write_atomically(output, to_pickle(models, options.exact, options.fparam, options.aparam))
    log.info(
        "wrote %s. Use it with `units metal` and these lines, in which pair_coeff names the "
        "element of each LAMMPS type, in LAMMPS's order:",
        output,
    )
    show_results(*lines)
    return 0


def _check_output(path: Path) -> None:
    check_writable(path)
    # LAMMPS gives the first two to PyTorch, and takes EXISTS for a keyword.
    if path.suffix in (".pt", ".pth", ".dp", ".yaml", ".yml") or str(path) == "EXISTS":
        raise InputError(f"--output is {path}, but the file is a pickle; end its name in .pkl")
