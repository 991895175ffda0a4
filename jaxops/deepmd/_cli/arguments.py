"""The command line of ``jaxops-dp``. Options that deepmd-kit also has keep its spelling."""

import contextlib
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxops import __version__

DEFAULT_MODEL = Path("model.dp")  # An option holds this very object unless it was given.
_SYSTEM = "a system, a folder to search for systems, an HDF5 file, or a file of frames"
_UNUSED = "accepted for deepmd-kit's scripts, without effect"
_EXACT = "run the embedding net on every neighbour, instead of a faster table"
_LEVELS = {"0": "ERROR", "1": "WARNING", "2": "INFO", "3": "DEBUG"}


def parse(words: Sequence[str]) -> Namespace:
    # Before Python 3.14, argparse takes -2e2 or -2. for an option, unless a space comes first.
    words = [re.sub(r"^(?=-(\d+\.|[\d.]+[eE][-+]?\d+)$)", " ", word) for word in words]
    return make_parser().parse_args(words)


def make_parser() -> ArgumentParser:
    # Without abbreviations, a new option cannot make an old command line ambiguous.
    parser = ArgumentParser("jaxops-dp", None, "Train and use DeePMD models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jaxops {__version__}")
    _add(parser, "--jax", "for DP-GEN: name files as deepmd-kit's JAX back end does")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, function, add_options, summary in (
        ("train", "train:run", _train, "train a model from a deepmd-kit input file"),
        ("test", "accuracy:run", _test, "compare a model with labelled data"),
        ("freeze", "commands:freeze", _freeze, "turn a checkpoint into a model"),
        ("compress", "commands:compress", _compress, "copy a model, which needs no compression"),
        ("convert", "commands:convert", _convert, "store one of deepmd-kit's models as .dp"),
        ("force-constants", "phonons:force_constants", _phonons, "write them for phonopy"),
        ("model-devi", "commands:model_devi", _model_devi, "find where several models disagree"),
        ("change-bias", "commands:change_bias", _change_bias, "refit the energy of each type"),
        ("neighbor-stat", "commands:neighbor_stat", _neighbors, "report the sel that data needs"),
        ("lammps", "commands:lammps", _lammps, "write the file that runs a model in LAMMPS"),
        ("plot", "plots:learning_curve", _plot, "draw a learning curve"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(function=function)  # Its module is imported only when it runs.
        add_options(command)
        _add(command, "-v --log-level LEVEL", ", ".join(_LEVELS.values()), _level, "INFO")
        _add(command, "-l --log-path FILE", "also append messages and results to this file", Path)
    return parser


def _add(
    parser: Any, usage: str, text: str, kind: Any = str, default: Any = None, **settings: Any
) -> None:
    """Add an option as its help shows it: ``--exact``, ``-o --output FILE`` or ``-s PATH...``."""
    *names, last = usage.split()
    if last.startswith("-"):
        parser.add_argument(*names, last, help=text, **{"action": "store_true"} | settings)
        return
    if last.endswith("..."):
        settings["nargs"] = "+"
    if default:
        text += f" (default: {default[0] if isinstance(default, list) else default})"
    settings |= {"metavar": last.rstrip("."), "help": text, "type": kind, "default": default}
    parser.add_argument(*names, **settings)


def _checked(convert: Callable[[str], Any], is_valid: Callable[[Any], bool], wanted: str) -> Any:
    def check(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if is_valid(value := convert(text)):
                return value
        raise ArgumentTypeError(f"must be {wanted}, not {text.strip()}")

    return check


_count = _checked(int, lambda x: x >= 0, "a whole number from 0 on")
_positive = _checked(int, lambda x: x > 0, "a whole number from 1 on")
_finite = _checked(float, math.isfinite, "a finite number")
_length = _checked(float, lambda x: 0 < x < math.inf, "a positive length in Å")
_order = _checked(int, lambda x: x in (2, 3), "2 or 3")
_mode = _checked(str, lambda x: x in ("change", "set"), "change or set")
_level = _checked(
    lambda x: _LEVELS.get(x, x.upper()),
    lambda x: x in _LEVELS.values(),
    f"one of {', '.join(_LEVELS.values())} or 0 to 3",
)


def _train(parser: ArgumentParser) -> None:
    _add(parser, "input INPUT", "a JSON or YAML input, of version 1 or 2", Path)
    origin = parser.add_mutually_exclusive_group()
    _add(origin, "-r --restart CKPT", "continue from this checkpoint", Path)
    _add(origin, "-i --init-model --init-frz-model MODEL", "start from its weights", Path)
    _add(origin, "-t --finetune MODEL", "as --init-model, with the energy bias refitted", Path)
    _add(parser, "--use-pretrain-script", "take descriptor and fitting_net from that model")
    _add(parser, "--model-branch RANDOM", "fine-tune the descriptor under a new fitting net")
    _add(parser, "-o --output FILE", "the model to write", Path, "model.dp")
    _add(parser, "--skip-neighbor-stat", _UNUSED)
    _evaluation(parser)
    devices = parser.add_argument_group("devices and clusters")
    _add(devices, "--devices N", "use N devices of each process (default: all)", _positive)
    _add(devices, "--distributed", "join the other processes of a Slurm, Open MPI or Cloud TPU job")
    _add(devices, "--coordinator HOST:PORT", "where process 0 listens, for a launch by hand")
    _add(devices, "--processes N", "the number of processes", _positive)
    _add(devices, "--process-id I", "this process, counted from 0", _count)


def _test(parser: ArgumentParser) -> None:
    _add(parser, "-m --model MODEL", "the model", Path, "model.dp")
    _data(parser)
    _add(parser, "-n --numb-test N", "use the first N frames of each system, or 0: all", _count, 0)
    _add(parser, "--shuffle-test", "shuffle each system first, with numb_copy of each frame")
    _add(parser, "-r --rand-seed SEED", "the seed of --shuffle-test", int)
    _add(parser, "-a --atomic", "require atomic energies; any that exist are always compared")
    _add(parser, "-d --detail-file PREFIX", "write labels and predictions to PREFIX.e.out etc.")
    _add(parser, "--plot FILE", "draw parity plots", Path)
    _evaluation(parser)


def _freeze(parser: ArgumentParser) -> None:
    checkpoint = "a checkpoint, or the folder that holds model.ckpt"
    _add(parser, "-c --checkpoint --checkpoint-folder CKPT", checkpoint, Path, "model.ckpt")
    _add(parser, "-o --output FILE", "the model to write", Path, DEFAULT_MODEL)


def _compress(parser: ArgumentParser) -> None:
    _add(parser, "-i --input MODEL", "the model (default: model.dp)", Path)
    _add(parser, "-o --output FILE", "its copy (default: model_compressed.dp)", Path)
    for names in ("-s --step", "-e --extrapolate", "-f --frequency"):
        _add(parser, f"{names} X", _UNUSED, float)
    for names in ("-c --checkpoint-folder", "-t --training-script"):
        _add(parser, f"{names} PATH", _UNUSED)


def _convert(parser: ArgumentParser) -> None:
    _add(parser, "input IN", "a .pb, .pth, .pt, .dp or .yaml model", Path)
    _add(parser, "output OUT", "the .dp or .yaml model to write", Path)


def _phonons(parser: ArgumentParser) -> None:
    _add(parser, "-m --model MODEL", "the model", Path, "model.dp")
    _add(parser, "-s --structure FILE", "the unit cell, in a format of ASE's", Path, "POSCAR")
    _add(parser, "--supercell N", "repeats along each axis", _positive, nargs=3, required=True)
    _add(parser, "--order N", "2 for phonopy, or 3 for phono3py too", _order, 2)
    _add(parser, "-o --output FOLDER", "where the files go", Path, ".")
    _add(parser, "--plot FILE", "draw the phonon dispersion", Path)
    _add(parser, "-t --type-map SYMBOL...", "each type's element, unless the model names them so")
    _parameters(parser)
    _cache(parser)


def _model_devi(parser: ArgumentParser) -> None:
    _add(parser, "-m --models MODEL...", "models with one type map", Path, required=True)
    _add(parser, "-s --system PATH...", _SYSTEM, str, ["."])
    _label_keys(parser)
    _add(parser, "-o --output FILE", "the file to append to", Path, "model_devi.out")
    _add(parser, "-f --frequency N", "the steps between frames that state none", _positive, 1)
    _add(parser, "--real_error --real-error", "measure from the labels instead of the models' mean")
    _add(parser, "--atomic", "add each atom's force deviation")
    _add(parser, "--relative LEVEL", "divide an atom's deviation by this plus its force", _finite)
    _add(parser, "--relative_v --relative-v LEVEL", "likewise for the virial per atom", _finite)
    _evaluation(parser)


def _change_bias(parser: ArgumentParser) -> None:
    _add(parser, "model MODEL", "a model or a checkpoint", Path)
    _add(_data(parser), "-b --bias-value EV...", "each type's bias, in type map order", _finite)
    _add(parser, "-m --mode MODE", "change fits the model's error, set the labels", _mode, "change")
    _add(parser, "-n --numb-batch N", "use the first N frames of each system, or 0: all", _count, 0)
    _add(parser, "-o --output FILE", "the file to write (default: MODEL_updated)", Path)
    _evaluation(parser)


def _neighbors(parser: ArgumentParser) -> None:
    _add(parser, "-s --system PATH...", _SYSTEM, required=True)
    _add(parser, "-r --rcut RCUT", "the cutoff in Å", _length, required=True)
    _add(parser, "-t --type-map NAME...", "the model's types, in order (default: the data's)")
    _add(parser, "--mixed-type", "count all types together, as DPA-1 does")


def _lammps(parser: ArgumentParser) -> None:
    models = "the model, and any others for its deviation"
    _add(parser, "-m --model --models MODEL...", models, Path, [DEFAULT_MODEL], dest="models")
    _parameters(parser)
    _add(parser, "-o --output FILE", "the file to write", Path, "model.pkl")
    _add(parser, "--exact", _EXACT)


def _plot(parser: ArgumentParser) -> None:
    _add(parser, "curve LCURVE", "the learning curve", Path, "lcurve.out", nargs="?")
    _add(parser, "-o --output FILE", "the image to write", Path, "lcurve.png")


def _data(parser: ArgumentParser) -> Any:
    """Returns the group of the ways to give data, of which a command takes exactly one."""
    _label_keys(parser)
    group = parser.add_mutually_exclusive_group(required=True)
    _add(group, "-s --system PATH...", _SYSTEM)
    _add(group, "-f --datafile FILE", "a file with a system on each line", Path)
    return group


def _label_keys(parser: ArgumentParser) -> None:
    text = "where ASE's files keep a label, as in energy=REF_energy force=REF_forces"
    _add(parser, "--label-keys LABEL=KEY...", text, str, [], action="extend")


def _parameters(parser: ArgumentParser) -> None:
    _add(parser, "--fparam X...", "the frame's parameters, if the model has any", _finite)
    _add(parser, "--aparam X...", "every atom's parameters, if the model has any", _finite)


def _evaluation(parser: ArgumentParser) -> None:
    _add(parser, "--exact", _EXACT)
    _cache(parser)


def _cache(parser: ArgumentParser) -> None:
    text = "neither read compiled programs from the user's cache folder nor keep them there"
    _add(parser, "--no-compilation-cache", text, action="store_false", dest="compilation_cache")
