"""The command line of ``jaxops-dp``. Options that deepmd-kit also has keep its spelling."""

import contextlib
import logging
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, _ArgumentGroup
from collections.abc import Callable
from pathlib import Path

from jaxops import __version__

_SYSTEM_HELP = "a system, a folder to search for systems, an HDF5 file, or a file that ASE reads"
DEFAULT_MODEL = Path("model.dp")  # An option holds this very object unless it was given.
_LOG_LEVELS = ("ERROR", "WARNING", "INFO", "DEBUG")


def make_parser() -> ArgumentParser:
    # Without abbreviations, a new option cannot make an old command line ambiguous.
    parser = ArgumentParser(
        prog="jaxops-dp", description="Train and test DeePMD potentials.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"jaxops {__version__}")
    parser.add_argument(
        "--jax",
        action="store_true",
        help="for DP-GEN: name checkpoints and frozen models as deepmd-kit's JAX back end does",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module, add_arguments, summary in (
        ("train", "train", _train, "train a model from a deepmd-kit input file"),
        ("test", "accuracy", _test, "compare a model with labelled data"),
        ("freeze", "freeze", _freeze, "turn a checkpoint into a model"),
        ("compress", "compress", _compress, "copy a model, which needs no compression"),
        ("model-devi", "model_devi", _model_devi, "find where several models disagree"),
        ("change-bias", "change_bias", _change_bias, "refit a model's energy for each type"),
        ("neighbor-stat", "neighbor_stat", _neighbor_stat, "report the sel that data needs"),
        ("lammps", "lammps", _lammps, "write the file that runs a model in LAMMPS"),
        ("plot", "plot", _plot, "draw a learning curve"),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
        )
        # Before Python 3.14, argparse takes a value such as -2e2 for an option.
        command._negative_number_matcher = re.compile(r"-\.?\d")
        command.set_defaults(module=module)
        add_arguments(command)
        _add_logging(command)
    return parser


def _train(parser: ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", type=Path, help="a JSON or YAML input, v1 or v2")
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument(
        "-r", "--restart", metavar="CKPT", type=Path, help="continue from this checkpoint"
    )
    origin.add_argument(
        "-i",
        "--init-model",
        "--init-frz-model",
        metavar="MODEL",
        type=Path,
        help="start at step 0 with the weights and statistics of this model or checkpoint; "
        "the input may have a larger sel",
    )
    origin.add_argument(
        "-t",
        "--finetune",
        metavar="MODEL",
        type=Path,
        help="as --init-model, and first fit the energy bias to the new data",
    )
    parser.add_argument(
        "--use-pretrain-script",
        action="store_true",
        help="take descriptor and fitting_net from that model, except for what is trainable",
    )
    parser.add_argument(
        "--model-branch", metavar="RANDOM", help="fine-tune the descriptor under a new fitting net"
    )
    _add_output(parser, "model.dp")
    _add_exact(parser)
    _add_cache(parser)
    parser.add_argument(
        "--skip-neighbor-stat",
        action="store_true",
        help="accepted for deepmd-kit's scripts, without effect: the data is always checked",
    )
    devices = parser.add_argument_group("devices and clusters")
    devices.add_argument(
        "--devices",
        metavar="N",
        type=_integer_from(1),
        help="use N devices of each process (default: all)",
    )
    devices.add_argument(
        "--distributed",
        action="store_true",
        help="join the other processes of a Slurm, Open MPI or Cloud TPU job",
    )
    devices.add_argument(
        "--coordinator", metavar="HOST:PORT", help="where process 0 listens, for a launch by hand"
    )
    devices.add_argument(
        "--processes", metavar="N", type=_integer_from(1), help="the number of processes"
    )
    devices.add_argument(
        "--process-id", metavar="I", type=_integer_from(0), help="this process, counted from 0"
    )


def _test(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", type=Path, default="model.dp", help="the model (default: %(default)s)"
    )
    _add_data(parser.add_mutually_exclusive_group(required=True))
    _add_label_keys(parser)
    parser.add_argument(
        "-n",
        "--numb-test",
        metavar="N",
        type=_integer_from(0),
        default=0,
        help="test the first N frames of each system (default: 0, which means all)",
    )
    parser.add_argument(
        "--shuffle-test",
        action="store_true",
        help="shuffle each system first, with each frame as often as its numb_copy says",
    )
    parser.add_argument(
        "-r", "--rand-seed", metavar="SEED", type=int, help="the seed of --shuffle-test"
    )
    parser.add_argument(
        "-a",
        "--atomic",
        action="store_true",
        help="require atomic energies in the data (they are compared wherever it has them)",
    )
    parser.add_argument(
        "-d",
        "--detail-file",
        metavar="PREFIX",
        help="write labels and predictions to PREFIX.e.out, PREFIX.f.out and so on",
    )
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw parity plots")
    _add_exact(parser)
    _add_cache(parser)


def _freeze(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--checkpoint",
        "--checkpoint-folder",
        metavar="CKPT",
        type=Path,
        default="model.ckpt",
        help="a checkpoint, or the folder that holds model.ckpt (default: %(default)s)",
    )
    _add_output(parser, DEFAULT_MODEL)


def _compress(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--input", dest="model", type=Path, help="the model (default: model.dp)"
    )
    _add_output(parser, None, "model_compressed.dp")
    unused = parser.add_argument_group("accepted for deepmd-kit's scripts, without effect")
    unused.add_argument("-s", "--step", type=float)
    unused.add_argument("-e", "--extrapolate", type=int)
    unused.add_argument("-f", "--frequency", type=int)
    unused.add_argument("-c", "--checkpoint-folder")
    unused.add_argument("-t", "--training-script")


def _model_devi(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--models", nargs="+", type=Path, required=True, help="models with one type map"
    )
    parser.add_argument(
        "-s", "--system", nargs="+", default=["."], help=f"{_SYSTEM_HELP} (default: .)"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        default="model_devi.out",
        help="the file to append to (default: %(default)s)",
    )
    parser.add_argument(
        "-f",
        "--frequency",
        metavar="N",
        type=_integer_from(1),
        default=1,
        help="the steps between two frames, for the first column (default: %(default)s)",
    )
    parser.add_argument(
        "--real_error",
        "--real-error",
        action="store_true",
        help="measure from the data's labels instead of the models' mean",
    )
    _add_label_keys(parser)
    parser.add_argument("--atomic", action="store_true", help="add each atom's force deviation")
    parser.add_argument(
        "--relative",
        metavar="LEVEL",
        type=_finite,
        help="divide an atom's force deviation by this plus the size of its force",
    )
    parser.add_argument(
        "--relative_v",
        "--relative-v",
        metavar="LEVEL",
        type=_finite,
        help="divide the virial's deviation by this plus its norm per atom",
    )
    _add_exact(parser)
    _add_cache(parser)


def _change_bias(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model or a checkpoint")
    data = parser.add_mutually_exclusive_group(required=True)
    _add_data(data)
    data.add_argument(
        "-b",
        "--bias-value",
        metavar="EV",
        nargs="+",
        type=_finite,
        help="the new bias of each type, in the order of the type map",
    )
    _add_label_keys(parser)
    parser.add_argument(
        "-m",
        "--mode",
        type=_bias_mode,
        default="change",
        help="change fits the model's errors; set fits the labels alone (default: %(default)s)",
    )
    parser.add_argument(
        "-n",
        "--numb-batch",
        metavar="N",
        type=_integer_from(0),
        default=0,
        help="use the first N frames of each system (default: 0, which means all)",
    )
    _add_output(parser, None, "MODEL with _updated in its name")
    _add_exact(parser)
    _add_cache(parser)


def _neighbor_stat(parser: ArgumentParser) -> None:
    parser.add_argument("-s", "--system", nargs="+", required=True, help=_SYSTEM_HELP)
    parser.add_argument("-r", "--rcut", type=_cutoff, required=True, help="the cutoff in Å")
    parser.add_argument(
        "-t",
        "--type-map",
        metavar="NAME",
        nargs="+",
        help="the types, in the model's order (default: those of the data)",
    )
    parser.add_argument(
        "--mixed-type", action="store_true", help="count all types together, as DPA-1 does"
    )


def _lammps(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        "--models",
        dest="models",
        metavar="MODEL",
        nargs="+",
        type=Path,
        default=[Path("model.dp")],
        help="the model, and any others for its deviation (default: model.dp)",
    )
    for name, whose in (("--fparam", "the frame's"), ("--aparam", "every atom's")):
        parser.add_argument(
            name,
            metavar="X",
            nargs="+",
            type=_finite,
            help=f"{whose} parameters, if the model has any",
        )
    _add_output(parser, "model.pkl")
    _add_exact(parser)


def _plot(parser: ArgumentParser) -> None:
    parser.add_argument(
        "curve",
        metavar="LCURVE",
        nargs="?",
        type=Path,
        default="lcurve.out",
        help="the learning curve (default: %(default)s)",
    )
    _add_output(parser, "lcurve.png")


def _add_data(group: _ArgumentGroup) -> None:
    group.add_argument("-s", "--system", nargs="+", help=_SYSTEM_HELP)
    group.add_argument(
        "-f", "--datafile", metavar="FILE", type=Path, help="a file with a system on each line"
    )


def _add_label_keys(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--label-keys",
        metavar="LABEL=KEY",
        nargs="+",
        action="extend",
        default=[],
        help="where ASE's files keep a label, as in energy=REF_energy force=REF_forces",
    )


def _add_output(parser: ArgumentParser, default: Path | str | None, chosen_later: str = "") -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        default=default,
        help=f"the file to write (default: {default or chosen_later})",
    )


def _add_exact(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--exact",
        action="store_true",
        help="run the embedding net on every neighbour, instead of a faster table of it",
    )


def _add_cache(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-compilation-cache",
        dest="compilation_cache",
        action="store_false",
        help="neither read compiled programs from the user's cache folder nor keep them there",
    )


def _add_logging(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("messages")
    group.add_argument(
        "-v",
        "--log-level",
        metavar="LEVEL",
        type=_log_level,
        default="INFO",
        help=f"{', '.join(_LOG_LEVELS)}, or 0 to 3 in that order (default: %(default)s)",
    )
    group.add_argument(
        "-l",
        "--log-path",
        metavar="FILE",
        type=Path,
        help="also append the messages and the printed results to this file",
    )


def _log_level(text: str) -> int:
    for number, name in enumerate(_LOG_LEVELS):
        if text.upper() in (name, str(number)):
            return logging.getLevelNamesMapping()[name]
    raise ArgumentTypeError(f"must be one of {', '.join(_LOG_LEVELS)} or 0 to 3, not {text}")


def _integer_from(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def _bias_mode(text: str) -> str:
    if text not in ("change", "set"):
        raise ArgumentTypeError(f"must be change or set, not {text}")
    return text


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise ArgumentTypeError(f"must be a finite number, not {text}")


def _cutoff(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"must be a positive length in Å, not {text}")
