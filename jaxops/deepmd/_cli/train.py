"""``jaxops-dp train``: train a model, alone or as one process of a cluster job."""

import logging
import os
import signal
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import jax

from jaxops.deepmd._cli import FAULTS, is_out_of_memory, log, report_fault
from jaxops.deepmd._cli.commands import found_checkpoint
from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._config.document import read_input
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._lammps.process import find_place
from jaxops.deepmd._runtime.outputs import check_distinct, exclusive, write_text
from jaxops.deepmd._training.devices import Devices, check_processes_agree, fatal_interrupts
from jaxops.deepmd._training.job import named_paths, train
from jaxops.deepmd._training.origin import Source, implied_keys

_POINTER = Path("checkpoint")  # With --jax, this holds the newest checkpoint's name for DP-GEN.


def run(options: Namespace) -> int:
    paths = options.restart, options.init_model, options.finetune
    restart, init, finetune = (path and found_checkpoint(options, path) for path in paths)
    source = Source(restart, init, finetune, options.use_pretrain_script, options.model_branch)
    # Opening a model may start JAX's devices, which has to wait until the cluster is joined.
    config = None if source.use_pretrain_script else _checked_input(options, source)
    with _cluster(options):
        config = config or _checked_input(options, source)
        devices = Devices(options.devices)
        stop_signal = train(config, options.output, devices, source, exact=options.exact)
        if options.jax and devices.writes_files:
            write_text(_POINTER, f"{config.training.save_ckpt}\n", append=False)
    return 128 + stop_signal if stop_signal else 0


def _checked_input(options: Namespace, source: Source) -> TrainingInput:
    config = read_input(options.input, implied_keys(source))
    paths = {"--log-path": options.log_path, "the input": options.input}
    if options.jax:
        name = config.training.save_ckpt.removesuffix(".jax") + ".jax"
        config = replace(config, training=replace(config.training, save_ckpt=name))
        paths["the file of --jax"] = _POINTER
    paths |= named_paths(config, options.output)
    check_distinct({role: path for role, path in paths.items() if path})
    return config


@contextmanager
def _cluster(options: Namespace) -> Iterator[None]:
    """Be one of the processes that the options name, if they name any."""
    by_hand = (options.coordinator, options.processes, options.process_id)
    if not options.distributed and by_hand == (None, None, None):
        yield
        return
    if not options.distributed and None in by_hand:
        raise InputError(
            "give all of --coordinator, --processes and --process-id, "
            "or --distributed to take the missing ones from the job scheduler"
        )
    with ExitStack() as place:
        _join(*by_hand, place)
        if jax.process_index() > 0:
            log.setLevel(logging.ERROR)
        try:
            # Open the connections now, so that a process which ends during start-up is soon missed.
            check_processes_agree("")
            yield
        except (KeyboardInterrupt, Exception) as error:
            status = _report(error)
            place.close()
            # An orderly exit would wait for the others, while they wait for this process in a step.
            os._exit(status)
        jax.distributed.shutdown()


def _report(error: BaseException) -> int:
    """Say why this process ends, and return its exit status."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error):
        log.error("lost contact with another process, or a device failed: %s", error)
    elif isinstance(error, FAULTS):
        report_fault(error)
    else:
        traceback.print_exception(error)
        if type(error) is ValueError:  # As a compiled call reports a failed collective, too.
            log.error("lost contact with another process, or met the bug above: %s", error)
    return 1


def _join(address: str | None, processes: int | None, index: int | None, place: ExitStack) -> None:
    """Connect to the coordinator at `address`. `place` takes the lock on this process's place."""
    if index is not None and processes is not None and index >= processes:
        raise InputError(f"--process-id is {index}, but the {processes} processes count from 0")
    host, _, port = (address or "").rpartition(":")
    if address is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator is {address!r}, but it must be HOST:PORT")
    # Refuse a command that is already running here, before it connects to that one's job.
    if address and index is not None and os.access(".", os.W_OK):
        refusal = f"another training is running in this folder as process {index} of port {port}"
        place.enter_context(exclusive(Path(f"process-{index}-of-port-{port}"), refusal))
    # Without a bind address, JAX listens on every interface.
    own = address if host in ("localhost", "127.0.0.1", "[::1]") else None
    try:
        ids = _own_gpus(processes, index)
        with fatal_interrupts():
            jax.distributed.initialize(address, processes, index, ids, coordinator_bind_address=own)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot join the other processes: {error} Outside Slurm, Open MPI and Cloud TPU jobs, "
            "give --coordinator, --processes and --process-id"
        ) from error


def _own_gpus(processes: int | None, index: int | None) -> list[int] | None:
    """One GPU if the machine's processes share theirs, and else [], which JAX takes for all.

    Left to itself, JAX takes the GPU of the local rank wherever it finds a scheduler's variables.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    place = find_place(index, processes)
    if place is None or place.local_ranks == 1:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    per_task = int(os.environ.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2])  # Or "a100:2".
    count = len(visible.split(",")) if visible else per_task
    is_bound = 0 < count < place.local_ranks or 0 < count == per_task
    return [] if is_bound else [place.local_rank]
