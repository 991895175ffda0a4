"""``jaxops-dp train``: train a model, alone or as one process of a cluster job."""

import contextlib
import logging
import os
import signal
import traceback
from argparse import Namespace
from collections.abc import Iterator

import jax

from jaxops.deepmd._commands.messages import FAULTS, log, report_fault
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import read_input
from jaxops.deepmd._outputs import check_distinct
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.job import output_paths, train


def run(options: Namespace) -> int:
    config = read_input(options.input)
    check_distinct({"the input": options.input, **output_paths(config, options.output)})
    with _cluster(options):
        stop_signal = train(
            config,
            options.output,
            Devices(options.devices),
            restart=options.restart,
            init_model=options.init_model,
            exact=options.exact,
        )
    return 128 + stop_signal if stop_signal else 0


@contextlib.contextmanager
def _cluster(options: Namespace) -> Iterator[None]:
    """Be one of the processes that the options name, if they name any."""
    by_hand = (options.coordinator, options.processes, options.process_id)
    if not options.distributed and by_hand == (None, None, None):
        yield
        return
    _join(options.distributed, *by_hand)
    if jax.process_index() > 0:
        log.setLevel(logging.ERROR)
    # An orderly exit would wait for the others, while they wait for this process in a step.
    try:
        yield
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except FAULTS as fault:
        report_fault(fault)
        os._exit(1)
    except Exception as error:
        if "Gloo" in str(error):  # JAX reports some failed collectives as a ValueError.
            log.error("lost contact with another process: %s", error)
        else:
            traceback.print_exc()
        os._exit(1)
    jax.distributed.shutdown()


def _join(detect: bool, coordinator: str | None, processes: int | None, index: int | None) -> None:
    if not detect and None in (coordinator, processes, index):
        raise InputError(
            "give all of --coordinator, --processes and --process-id, "
            "or --distributed to take the missing ones from the job scheduler"
        )
    if index is not None and processes is not None and index >= processes:
        raise InputError(f"--process-id is {index}, but the {processes} processes count from 0")
    bind_address = None
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"--coordinator is {coordinator!r}, but it must be HOST:PORT")
        if host in ("localhost", "127.0.0.1", "[::1]"):  # Otherwise JAX listens on every interface.
            bind_address = coordinator
    try:
        jax.distributed.initialize(
            coordinator, processes, index, coordinator_bind_address=bind_address
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot join the other processes: {error} Outside Slurm, Open MPI and Cloud TPU jobs, "
            "give --coordinator, --processes and --process-id"
        ) from error
