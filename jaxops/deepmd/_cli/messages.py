"""How the command shows notes, warnings and errors: on standard error, and in a log file."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
from tqdm import tqdm

from jaxops.deepmd._errors import InputError

# What the user's files or machine can cause. Anything else is a bug, and keeps its traceback.
FAULTS = (InputError, OSError, FloatingPointError, MemoryError, jax.errors.JaxRuntimeError)

log = logging.getLogger("jaxops.deepmd")
_results = log.getChild("results")
_results.setLevel(logging.INFO)  # The level of -v applies to messages only.


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name == _results.name:  # They are on standard output already.
            return
        prefix = f"jaxops-dp: {record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # A closed terminal or a full log disk must not end a run that can still save its work.
        with contextlib.suppress(OSError):
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


class _LogFile(logging.Handler):
    """Only appends, so that neither a restart nor another process erases any of the file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("[%(asctime)s] %(levelname)-7s %(message)s"))
        self._path: Path | None = path

    def emit(self, record: logging.LogRecord) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(self.format(record) + "\n")
        except OSError as error:
            path, self._path = self._path, None
            log.warning("the log %s ends here: %s", path, error.strerror)


@contextlib.contextmanager
def messages_on_stderr(level: int) -> Iterator[None]:
    """Show the application's log, and Python's warnings without their source lines."""
    handlers, earlier_level, propagate = log.handlers, log.level, log.propagate
    log.handlers = [*handlers, _AboveProgressBar()]
    log.setLevel(level)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.handlers = handlers
        log.setLevel(earlier_level)
        log.propagate = propagate


def copy_messages_to(path: Path) -> None:
    """Append the log to a file too, until `messages_on_stderr` ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()  # A file that cannot be written stops the command before its work.
    log.addHandler(_LogFile(path))


def show_results(*lines: str) -> None:
    """Print lines at every log level, and give a log file its copy."""
    print(*lines, sep="\n", flush=True)
    for line in filter(None, lines):
        _results.info("%s", line)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError):
        # JAX has one type for all of XLA's status codes.
        return getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED"
    return isinstance(error, MemoryError)


def report_fault(fault: BaseException) -> None:
    if isinstance(fault, BrokenPipeError):  # The reader, such as `head`, has seen enough.
        return
    if isinstance(fault, OSError) and fault.filename is not None:
        log.error("%s: %s", fault.filename, fault.strerror)
    elif is_out_of_memory(fault):
        log.error("out of memory; use a smaller batch_size or sel, or more devices. %s", fault)
    else:
        log.error("%s", fault)
