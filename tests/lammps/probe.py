"""Run inside LAMMPS, this leaves a report on each rank's process."""

import atexit
import json
import os
from pathlib import Path

import jax


def watch():
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    @atexit.register
    def report():
        found = {
            "compiled": events.count("/jax/compilation_cache/cache_misses"),
            "reused": events.count("/jax/compilation_cache/cache_hits"),
            "cores": sorted(os.sched_getaffinity(0)),
            "threads": os.environ.get("PJRT_NPROC"),
        }
        rank = os.environ.get("OMPI_COMM_WORLD_RANK", "0")
        Path(f"rank-{rank}.json").write_text(json.dumps(found))


def as_in_srun_shell():
    """What `srun --ntasks 4 --pty bash` leaves to a serial program. MPI has started already."""
    step = {"PROCID": "0", "LOCALID": "0", "STEP_NUM_TASKS": "4", "STEP_NUM_NODES": "1"}
    step |= {"STEP_TASKS_PER_NODE": "4", "NTASKS": "4"}
    os.environ.update({f"SLURM_{name}": value for name, value in step.items()})


def as_under_flux():
    rank = os.environ.pop("OMPI_COMM_WORLD_RANK")
    job = {"TASK_RANK": rank, "JOB_SIZE": "2", "TASK_LOCAL_ID": rank, "JOB_NNODES": "1"}
    os.environ.update({f"FLUX_{name}": value for name, value in job.items()})


def note_device():
    Path(f"device-{os.environ['FLUX_TASK_RANK']}").write_text(str(jax.device_put(0).device.id))
