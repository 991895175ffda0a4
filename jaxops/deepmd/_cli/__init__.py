"""The ``jaxops-dp`` command: it runs a subcommand, and shows its messages, results and errors."""

import contextlib
import logging
import pkgutil
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from tqdm.contrib.logging import logging_redirect_tqdm

from jaxops.deepmd._cli.arguments import parse
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime.outputs import check_distinct
from jaxops.deepmd._runtime.settings import announced_compilations, compilation_cache, own_settings

# What the user's files or machine can cause. Anything else is a bug, and keeps its traceback.
FAULTS = (InputError, OSError, FloatingPointError, MemoryError, jax.errors.JaxRuntimeError)
# The names of data, models, checkpoints and results, which a log must leave free.
_RESERVED = r".*\.(raw|npy|dp|savedmodel|ckpt[-.\w]*|([efvs]|ae|._peratom)\.out)|nopbc|lcurve\.out"

log = logging.getLogger("jaxops.deepmd")
_results = logging.Logger("results")  # It has no parent, so only a log file gets its lines.
_results.addHandler(logging.NullHandler())


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_messages_on_stderr(options.log_level))
        try:
            if options.log_path:
                _open_log_file(options, stack)
            command = pkgutil.resolve_name(f"{__name__}.{options.function}")
            if "compilation_cache" in options:
                # All processes of a job need the same cache, but their machines may share no home.
                is_alone = not any(vars(options).get(key) for key in ("distributed", "coordinator"))
                cache = compilation_cache(options.compilation_cache, default_folder=is_alone)
                stack.enter_context(cache)
            with own_settings(), announced_compilations():
                return command(options) or 0
        except FAULTS as fault:
            report_fault(fault)
            return 1


def show_results(*lines: str) -> None:
    """Print lines at every log level, and give a log file its copy."""
    print(*lines, sep="\n", flush=True)
    for line in filter(None, lines):
        _results.info("%s", line)


def is_out_of_memory(error: BaseException) -> bool:
    status = getattr(error, "error_code_string", None)  # JAX has one type for all XLA's errors.
    return status == "RESOURCE_EXHAUSTED" or isinstance(error, MemoryError)


def report_fault(fault: BaseException) -> None:
    if isinstance(fault, OSError) and fault.filename is not None:
        log.error("%s: %s", fault.filename, fault.strerror)
    elif is_out_of_memory(fault):
        log.error("out of memory; use a smaller batch_size or sel, or more devices. %s", fault)
    elif not isinstance(fault, BrokenPipeError):  # A reader such as `head` has seen enough.
        log.error("%s", fault)


class _TerminalFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"jaxops-dp: {record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + record.getMessage()


@contextlib.contextmanager
def _messages_on_stderr(level: int) -> Iterator[None]:
    """Show the log above any progress bar, and Python's warnings without their source lines."""
    handlers, earlier_level, propagate = log.handlers, log.level, log.propagate
    terminal = logging.StreamHandler()
    terminal.setFormatter(_TerminalFormat())
    log.handlers, log.propagate = [terminal, *handlers], False
    log.setLevel(level)
    try:
        with logging_redirect_tqdm([log]), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(earlier_level)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full log disk is reported once, and does not end a run that can still save its work."""
        self.addFilter(lambda record: False)
        log.warning("the log %s ends here: %s", self.baseFilename, sys.exception())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Closing repeats a write that failed.
            super().close()


def _open_log_file(options: Namespace, stack: contextlib.ExitStack) -> None:
    """Append the messages and results to the file of ``-l``, unless that would spoil another."""
    path = options.log_path
    for key, value in vars(options).items():
        for other in value if isinstance(value, list) else [value]:
            if isinstance(other, Path) and key != "log_path":
                check_distinct({"--log-path": path, f"the {key.replace('_', ' ')}": other})
    if re.fullmatch(_RESERVED, path.resolve().name):
        raise InputError(f"--log-path is {path}, which is named like data, a model or a result")
    if path.is_file():
        with path.open("rb") as file:
            if not re.match(rb"\[\d{4}-|\Z", file.read(6)):  # A log starts with a date.
                raise InputError(f"--log-path is {path}, which holds something other than a log")
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(levelname)-7s %(message)s"))
    stack.callback(handler.close)
    for logger in (log, _results):
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
