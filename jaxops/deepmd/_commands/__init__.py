"""The ``jaxops-dp`` command. Each subcommand is a module, imported only when it runs."""

import importlib
from collections.abc import Sequence

from jaxops.deepmd._commands.arguments import make_parser
from jaxops.deepmd._commands.messages import (
    FAULTS,
    copy_messages_to,
    messages_on_stderr,
    report_fault,
)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    options = make_parser().parse_args(arguments)
    with messages_on_stderr(options.log_level):
        try:
            if options.log_path:
                from jaxops.deepmd._commands.log_path import check_log_path  # Imports the readers.

                check_log_path(options)
                copy_messages_to(options.log_path)
            return importlib.import_module(f"{__name__}.{options.module}").run(options)
        except FAULTS as fault:
            report_fault(fault)
            return 1
