"""Two tiny DPA-1 jobs that between them use every option of a model."""

import numpy as np

from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import TYPES, labelled_arrays, write_input

DESCRIPTOR = {
    "type": "se_atten_v2",
    "sel": 14,
    "rcut": 3.0,
    "neuron": [3, 6],
    "axis_neuron": 2,
    "tebd_dim": 3,
    "attn_layer": 0,
}
QUICK = {"training__numb_steps": 0, "training__disp_training": False}  # Compiles no step.
NO_TABLE = dict.fromkeys(("model__use_srtab", "model__sw_rmin", "model__sw_rmax"))
JOBS = {
    "attention": {
        "model__descriptor": DESCRIPTOR | {"attn_layer": 1, "attn": 8, "env_protection": 0.125},
        "model__fitting_net": {"neuron": [4], "numb_fparam": 1, "numb_aparam": 2},
        "model__pair_exclude_types": [[0, 0]],
    },
    "zbl": {
        "model__descriptor": DESCRIPTOR,
        "model__use_srtab": "zbl",
        "model__sw_rmin": 0.5,
        "model__sw_rmax": 1.25,
        "training__training_data": {"systems": ["bulk", "cluster"], "batch_size": "mixed:3"},
    },
}


def with_parameters(arrays):
    frames, atoms = arrays["atom_ener"].shape
    random = np.random.default_rng(frames)
    fparam, aparam = random.normal(300, 50, (frames, 1)), random.random((frames, 2 * atoms))
    return arrays | {"fparam": fparam, "aparam": aparam}


def write_job(folder, name, **changes):
    """The cluster is smaller than the other frames, and has no cell and no virial."""
    finish = with_parameters if name == "attention" else dict
    write_npy(folder / "bulk", finish(labelled_arrays(9)), types=TYPES)
    write_npy(folder / "held out", finish(labelled_arrays(3, 2)), types=TYPES)
    cluster = {k: x for k, x in labelled_arrays(6, 3, 4).items() if k not in ("box", "virial")}
    (write_npy(folder / "cluster", cluster, types=(0, 1, 1, 0)) / "nopbc").touch()
    data = {"training__training_data": {"systems": ["bulk"], "batch_size": 2}}
    write_input(folder, **data | JOBS[name] | changes)
    return folder


def held_out(folder):
    """The arguments of `DeepPot.eval` for the validation frames."""
    arrays = {path.stem: np.load(path) for path in (folder / "held out/set.000").iterdir()}
    frames = {"coords": arrays["coord"], "cells": arrays["box"], "atom_types": np.array(TYPES)}
    return frames | {name: arrays[name] for name in ("fparam", "aparam") if name in arrays}
