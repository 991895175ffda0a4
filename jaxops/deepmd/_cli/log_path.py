"""Keeping the log of ``-l`` out of every file that the command reads or writes."""

import re
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from jaxops.deepmd._cli import change_bias, compress, freeze
from jaxops.deepmd._cli.accuracy import system_locations
from jaxops.deepmd._cli.backend_names import POINTER, found_checkpoint, with_checkpoint_name
from jaxops.deepmd._cli.details import detail_paths
from jaxops.deepmd._config import read_input
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import checkpoint_file

_WITH_DEFAULT_PATHS = {"change_bias": change_bias, "compress": compress, "freeze": freeze}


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
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path) and key != "log_path":
                yield f"the {key.replace('_', ' ')}", path
                if key in ("checkpoint", "restart", "init_model", "finetune"):
                    yield "the checkpoint", checkpoint_file(found_checkpoint(options, path))
    if command := _WITH_DEFAULT_PATHS.get(options.module):
        yield from zip(("the model", "the output"), command.paths(options), strict=True)
    if given.get("detail_file"):
        yield from (("a file of -d", path) for path in detail_paths(options.detail_file).values())
    if given.get("system") or given.get("datafile"):
        yield from (("the data", split_location(name)[0]) for name in system_locations(options))
    if "input" in given:
        yield from _training_files(options)


def _training_files(options: Namespace) -> Iterator[tuple[str, Path]]:
    log_path = options.log_path.resolve()
    if options.jax:
        yield "the file of --jax", POINTER
    with warnings.catch_warnings(action="ignore"):  # Training reads it again, and warns then.
        config = with_checkpoint_name(options, read_input(options.input))
    run = config.training
    for key in ("save_ckpt", "disp_file", "stat_file"):
        if name := getattr(run, key, None):
            yield f"training.{key}", Path(name)
    if step := re.search(r"-\d+$", log_path.name):
        yield "a numbered checkpoint", Path(run.save_ckpt + step[0])
    for section in filter(None, (config.training_data, config.validation_data)):
        yield from (("the data", split_location(name)[0]) for name in section.systems)
