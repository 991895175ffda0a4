"""The ``jaxops-dp`` command. Each subcommand is a module, imported only when it runs."""

import importlib
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from jaxops.deepmd._cli.arguments import make_parser
from jaxops.deepmd._cli.messages import (
    FAULTS,
    copy_messages_to,
    messages_on_stderr,
    report_fault,
)
from jaxops.deepmd._runtime.settings import announced_compilations, compilation_cache


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    options = make_parser().parse_args(arguments)
    with messages_on_stderr(options.log_level):
        try:
            if options.log_path:
                from jaxops.deepmd._cli.log_path import check_log_path  # Imports the readers.

                check_log_path(options)
                copy_messages_to(options.log_path)
            command = importlib.import_module(f"{__name__}.{options.module}")
            with _cache(options), announced_compilations():
                return command.run(options)
        except FAULTS as fault:
            report_fault(fault)
            return 1


def _cache(options: Namespace) -> AbstractContextManager[None]:
    given = vars(options)
    if "compilation_cache" not in given:  # The command compiles nothing.
        return nullcontext()
    # JAX needs one cache for all the processes of a job, and each machine may have its own home.
    is_cluster_job = given.get("distributed") or given.get("coordinator")
    return compilation_cache(options.compilation_cache, default_folder=not is_cluster_job)
