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
        }
        rank = os.environ.get("OMPI_COMM_WORLD_RANK", "0")
        Path(f"rank-{rank}.json").write_text(json.dumps(found))
