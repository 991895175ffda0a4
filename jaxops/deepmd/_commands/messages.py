"""How the command shows notes, warnings and errors: as plain lines on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

import jax
from tqdm import tqdm

from jaxops.deepmd._errors import InputError

# What the user's files or machine can cause. Anything else is a bug, and keeps its traceback.
FAULTS = (InputError, OSError, FloatingPointError, MemoryError, jax.errors.JaxRuntimeError)

log = logging.getLogger("jaxops.deepmd")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"jaxops-dp: {record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # A closed terminal or a full log disk must not end a run that can still save its work.
        with contextlib.suppress(OSError):
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Show the application's log, and Python's warnings without their source lines."""
    handler, level, propagate = _AboveProgressBar(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def report_fault(fault: BaseException) -> None:
    if isinstance(fault, BrokenPipeError):  # The reader, such as `head`, has seen enough.
        return
    if isinstance(fault, OSError) and fault.filename is not None:
        log.error("%s: %s", fault.filename, fault.strerror)
    elif isinstance(fault, MemoryError) or "RESOURCE_EXHAUSTED" in str(fault):
        log.error("out of memory; use a smaller batch_size or sel, or more devices. %s", fault)
    else:
        log.error("%s", fault)
