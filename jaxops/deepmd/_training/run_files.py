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
from jaxops.deepmd._training.curve import last_step

_log = logging.getLogger(__name__)


def named_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """The files that a job writes, by the option or key that names each."""
    run = config.training
    paths = {
        "--output": output,
        "training.save_ckpt": run.save_ckpt,
        "training.disp_file": run.disp_file if run.disp_training else None,
        "training.stat_file": run.stat_file,
    }
    return {role: Path(path) for role, path in paths.items() if path}


@contextlib.contextmanager
def claimed_outputs(config: TrainingInput, output: Path) -> Iterator[None]:
    """Check the files that this training writes, and keep any other from them."""
    check_model_path(output)
    check_distinct(named := named_paths(config, output))
    for section in filter(None, (config.training_data, config.validation_data)):
        for location in section.systems:
            if (file := split_location(location)[0]).is_file():
                check_distinct({"the data": file, **named})
    Path(config.training.save_ckpt).parent.mkdir(parents=True, exist_ok=True)
    named.pop("training.stat_file", None)  # It may be a folder, and runs may share it.
    with contextlib.ExitStack() as locks:
        for role, path in named.items():
            check_writable(path)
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
    """Back up all checkpoints and the curve, unless the run goes on from where they all end.

    The block saves the first checkpoint. Only if it succeeds are the files removed that would
    pass for the new run's.
    """
    run = config.training
    newest, curve = Path(run.save_ckpt), Path(run.disp_file)
    curves = [curve] if run.disp_training and curve.is_file() else []
    numbered = numbered_checkpoints(newest)
    checkpoints = [path for path in (newest, *numbered) if path.is_file()]
    source = restart and checkpoint_file(restart)
    copies = [path for path in checkpoints if source and filecmp.cmp(source, path, shallow=False)]
    # This run would have saved by then, so later rows are from one that shares the file.
    is_ahead = any(last_step(path) > step + run.save_freq for path in curves)
    if is_ahead or not (newest in copies and checkpoints[-1] in copies):
        backup.keep(*checkpoints, *curves)
    yield
    is_another_run = bool(checkpoints) and not copies
    for path, number in numbered.items():
        if number > step or (is_another_run and not number == step > 0):
            path.unlink(missing_ok=True)
    if is_another_run and curves:
        write_text(curve, "", append=False)
