"""The files that a training writes: checked and claimed first, and an earlier run's kept."""

import contextlib
import filecmp
import logging
from collections.abc import Iterator
from pathlib import Path

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._files.checkpoint import checkpoint_file, numbered_checkpoints
from jaxops.deepmd._files.containers import check_model_path
from jaxops.deepmd._runtime.outputs import (
    Backup,
    check_distinct,
    check_writable,
    exclusive,
    write_text,
)
from jaxops.deepmd._training.curve_reader import last_step

_log = logging.getLogger(__name__)


def _output_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """The files that a job writes, by the option or key that names each."""
    paths = {"--output": output, "training.save_ckpt": Path(config.training.save_ckpt)}
    if config.training.disp_training:
        paths["training.disp_file"] = Path(config.training.disp_file)
    return paths


def named_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """Those, and the ``stat_file``, which may be a folder and may be shared among runs."""
    stat_file = config.training.stat_file
    shared = {"training.stat_file": Path(stat_file)} if stat_file else {}
    return _output_paths(config, output) | shared


def _prepare_outputs(config: TrainingInput, output: Path) -> None:
    check_model_path(output)
    outputs, named = _output_paths(config, output), named_paths(config, output)
    check_distinct(named)
    for section in filter(None, (config.training_data, config.validation_data)):
        for location in section.systems:
            if (file := split_location(location)[0]).is_file():
                check_distinct({"the data": file, **named})
    outputs["training.save_ckpt"].parent.mkdir(parents=True, exist_ok=True)
    for path in outputs.values():
        check_writable(path)


@contextlib.contextmanager
def claimed_outputs(config: TrainingInput, output: Path) -> Iterator[None]:
    """Keep any other training from the files that this one writes."""
    _prepare_outputs(config, output)
    with contextlib.ExitStack() as locks:
        for role, path in _output_paths(config, output).items():
            if path.exists() and not path.is_file():  # Many runs may write to /dev/null.
                continue
            # A checkpoint replaces a link, whereas the other files are written through one.
            target = path if role == "training.save_ckpt" else path.resolve()
            refusal = (
                f"another training is running and writes {path} ({role}); stop it, or train in "
                "another folder"
            )
            locks.enter_context(exclusive(target, refusal))
        yield


@contextlib.contextmanager
def set_aside(
    config: TrainingInput, restart: Path | None, step: int, backup: Backup
) -> Iterator[None]:
    """Back up the files, unless the run that starts at `step` goes on from where they end.

    The block saves the first checkpoint. Only if it succeeds are the files removed that would
    pass for the new run's.
    """
    run = config.training
    newest, curve = Path(run.save_ckpt), Path(run.disp_file)
    curves = [curve] if run.disp_training and curve.is_file() else []
    numbered = numbered_checkpoints(newest)
    checkpoints = [path for path in (newest, *numbered) if path.is_file()]
    source = restart and checkpoint_file(restart)
    # By content, since people roll back by copying or linking an older file over the newest.
    copies = [path for path in checkpoints if source and filecmp.cmp(source, path, shallow=False)]

    if newest in copies and checkpoints[-1] in copies:
        # This run would have saved by then, so such rows are from one that shares the file.
        backup.keep(*(path for path in curves if last_step(path) > step + run.save_freq))
        yield
        return
    backup.keep(*checkpoints, *curves)
    yield
    is_another_run = bool(checkpoints) and not copies
    for path, number in numbered.items():
        is_just_saved = number == step > 0
        if number > step or (is_another_run and not is_just_saved):
            path.unlink(missing_ok=True)
    if is_another_run and curves:
        write_text(curve, "", append=False)
