"""A rank's place in its job, and its share of the machine.

All of it comes from the launcher's environment. A collective call could wait for ever, as the
partitions of a job need not all load a model.
"""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

Device = TypeVar("Device")

# The variables for the rank, the ranks, and both on this machine. Slurm comes last, as an mpirun
# in its allocation inherits them.
_LAUNCHERS = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def find_place(environment: Mapping[str, str]) -> Place:
    """Under Open MPI, MPICH, Intel MPI or srun."""
    for names in _LAUNCHERS:
        if all(name in environment for name in names):
            return Place(*(int(environment[name]) for name in names))
    if tasks := environment.get("SLURM_STEP_TASKS_PER_NODE"):
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks)  # As in 4(x2),3
        by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
        rank, local_rank, node = (
            int(environment.get(f"SLURM_{name}", 0)) for name in ("PROCID", "LOCALID", "NODEID")
        )
        return Place(rank, sum(by_node), local_rank, by_node[node])
    return Place()


def job_name(environment: Mapping[str, str]) -> str:
    """The same for all ranks, or with an unknown launcher for those of one machine."""
    if "PMIX_NAMESPACE" in environment:
        return environment["PMIX_NAMESPACE"]
    if "SLURM_STEP_ID" in environment:
        return f"{environment.get('SLURM_JOB_ID')}.{environment['SLURM_STEP_ID']}"
    return f"{socket.gethostname()}.{os.getppid()}"


def share_of_cores(
    place: Place, own: Sequence[int], launchers: Sequence[int]
) -> tuple[Sequence[int], int]:
    """The cores to run on and the number of threads, from the rank's cores and its launcher's."""
    if set(own) != set(launchers):
        # The launcher's binding stands, but several ranks may be bound to the same socket.
        return own, max(1, min(len(own), len(launchers) // place.local_ranks))
    start, end = (len(own) * (place.local_rank + n) // place.local_ranks for n in (0, 1))
    cores = own[start : max(end, start + 1)]
    return cores, len(cores)


def cores_of(process: int) -> list[int]:
    """Where a process may run, with the hardware threads of a core side by side."""

    def first_sibling(core: int) -> int:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        try:
            return int(re.split("[,-]", siblings.read_text())[0])
        except (OSError, ValueError):
            return core

    return sorted(sorted(os.sched_getaffinity(process)), key=first_sibling)


def own_device(place: Place, devices: Sequence[Device]) -> Device:
    return devices[place.local_rank % len(devices)]
