"""Clearing the way for a run in a folder that holds another's checkpoints and learning curve."""

import contextlib
import filecmp
from collections.abc import Iterator
from pathlib import Path

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._files.checkpoint import checkpoint_file, numbered_checkpoints
from jaxops.deepmd._runtime.backups import Backup
from jaxops.deepmd._runtime.outputs import write_text
from jaxops.deepmd._training.curve_reader import last_step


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
