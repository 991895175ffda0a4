"""Clearing the way for a run in a folder that holds another's checkpoints and learning curve."""

import filecmp
from pathlib import Path

from jaxops.deepmd._backups import Backup
from jaxops.deepmd._outputs import write_text
from jaxops.deepmd._training.checkpoint import checkpoint_file, numbered_checkpoints


def set_aside(
    newest: Path, curve: Path | None, restart: Path | None, step: int, backup: Backup
) -> None:
    """Back up the files, unless the run that starts at `step` goes on from where they end.

    Those that would pass for the new run's are then removed.
    """
    numbered = numbered_checkpoints(newest)
    checkpoints = [path for path in (newest, *numbered) if path.is_file()]
    source = restart and checkpoint_file(restart)
    # By content, since people roll back by copying or linking an older file over the newest.
    copies = [path for path in checkpoints if source and filecmp.cmp(source, path, shallow=False)]
    is_link = newest.is_symlink() and newest.resolve() in map(Path.resolve, numbered)
    curves = [curve] if curve and curve.is_file() else []

    if not (newest in copies and checkpoints[-1] in copies):
        backup.keep(*checkpoints, *curves)
        is_another_run = bool(checkpoints) and not copies
        for path, number in numbered.items():
            if is_another_run or number > step:
                path.unlink()
        for path in curves if is_another_run else ():
            write_text(path, "", append=False)
    if is_link:  # Saving through it would overwrite a numbered checkpoint.
        newest.unlink()
