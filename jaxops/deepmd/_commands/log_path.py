"""Keeping the log of ``-l`` out of every file that the command reads or writes."""

import re
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from jaxops.deepmd._commands.accuracy import system_locations
from jaxops.deepmd._commands.details import detail_paths
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import read_input
from jaxops.deepmd._training.checkpoint import checkpoint_file


def check_log_path(options: Namespace) -> None:
    """Refuse a log that would spoil another file. Nothing is written before this."""
    log_path = options.log_path.resolve()
    for role, path in _files(options):
        is_hard_link = path.exists() and log_path.exists() and path.samefile(log_path)
        if path.resolve() == log_path or is_hard_link:
            raise InputError(f"--log-path and {role} are both {path}; give each its own file")
    for path in (options.log_path, log_path):
        if path.suffix in (".raw", ".npy") or path.name == "nopbc":
            raise InputError(f"--log-path is {path}, which is named like a file of a system")


def _files(options: Namespace) -> Iterator[tuple[str, Path]]:
    given = vars(options)
    for key, value in given.items():
        if isinstance(value, Path) and key != "log_path":
            yield f"the {key.replace('_', ' ')}", value
            if key in ("checkpoint", "restart", "init_model"):
                yield "the checkpoint", checkpoint_file(value)
    if given.get("detail_file"):
        yield from (("a file of -d", path) for path in detail_paths(options.detail_file).values())
    if "system" in given:
        yield from (("the data", split_location(name)[0]) for name in system_locations(options))
    if "input" in given:
        yield from _training_files(options.input, options.log_path.resolve())


def _training_files(input_path: Path, log_path: Path) -> Iterator[tuple[str, Path]]:
    with warnings.catch_warnings(action="ignore"):  # Training reads it again, and warns then.
        config = read_input(input_path)
    run = config.training
    for key in ("save_ckpt", "disp_file", "stat_file"):
        if name := getattr(run, key, None):
            yield f"training.{key}", Path(name)
    if step := re.search(r"-\d+$", log_path.name):
        yield "a numbered checkpoint", Path(run.save_ckpt + step[0])
    for section in filter(None, (config.training_data, config.validation_data)):
        yield from (("the data", split_location(name)[0]) for name in section.systems)
