"""Models that a real deepmd-kit has trained and frozen, opened here without any conversion."""

import json
import os

import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from tests.deepmd.data_files import write_npy
from tests.deepmd.peer.test_conversion import OUTPUTS, run
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import TYPES, labelled_arrays

PEERS = {"tf": os.environ.get("JAXOPS_DEEPMD_KIT"), "pt": os.environ.get("JAXOPS_DEEPMD_TORCH")}

TRAIN = """
import sys, numpy
from deepmd.infer import DeepPot
from deepmd.main import main
backend, model = sys.argv[1:]
main([f"--{backend}", "train", "input.json"])
main([f"--{backend}", "freeze", "-o", model])
numpy.savez("results.npz", *DeepPot(model).eval(**numpy.load("frames.npz"), atomic=True))
"""
SE_A = {"type": "se_e2_a", "sel": [8, 9], "rcut": 3.0, "neuron": [3, 6, 6], "axis_neuron": 2}
ATTEN = SE_A | {"type": "se_atten", "sel": 16, "attn": 5, "attn_layer": 1, "rcut_smth": 1.5}
PARAMETERS = {"numb_fparam": 2, "numb_aparam": 1}
TABLE = {"use_srtab": "table.txt", "sw_rmin": 1.0, "sw_rmax": 2.5, "smin_alpha": 0.5}
# A descriptor, then any further keys of the fitting net and of the model.
BOTH = {
    "se_a": [
        SE_A | {"resnet_dt": True, "exclude_types": [[0, 0]], "activation_function": "gelu"},
        {"atom_ener": [-3.0, None], "neuron": [4, 8, 8], "activation_function": "softplus"},
    ],
    "one side": [SE_A | {"type_one_side": True, "exclude_types": [[0, 1]]}, PARAMETERS],
    "concat": [
        ATTEN | {"type_one_side": True, "exclude_types": [[0, 1]]},
        {"atom_ener": [-3.0, 1]},
    ],
    "smooth": [ATTEN | {"type": "se_atten_v2", "attn_layer": 2, "tebd_dim": 4}, PARAMETERS],
}
ONLY = {
    "tf": {
        "centred": [
            ATTEN | {"set_davg_zero": False, "attn_mask": True, "ln_eps": 0.1},
            {},
            {"type_embedding": {"neuron": [2, 4]}},
        ],
    },
    "pt": {
        "se_r": [{"type": "se_e2_r", "sel": [8, 9], "rcut": 3.0, "neuron": [3, 6]}],
        "table": [ATTEN | {"use_tebd_bias": True}, {}, TABLE | {"pair_exclude_types": [[0, 0]]}],
    },
}


def trained_there(folder, backend, descriptor, fitting=None, others=None):
    """The frames of deepmd-kit's results.npz."""
    if not PEERS[backend]:
        pytest.skip("set JAXOPS_DEEPMD_KIT and JAXOPS_DEEPMD_TORCH to Pythons with deepmd-kit")
    arrays, random = labelled_arrays(4), np.random.default_rng(0)
    arrays |= {"fparam": random.normal(size=(4, 2)), "aparam": random.normal(size=(4, 5))}
    write_npy(folder / "data", arrays, types=TYPES)
    r = np.linspace(0, 3, 61)[:, None]
    np.savetxt(folder / "table.txt", np.hstack([r, (3 - r) ** 3 * [1, 2, 3]]))
    model = {"type_map": ["O", "H"], "descriptor": descriptor, **(others or {})}
    model["fitting_net"] = {"neuron": [4, 4], **(fitting or {})}
    training = {"training_data": {"systems": ["data"], "batch_size": 2}, "numb_steps": 3}
    rate = {"type": "exp", "start_lr": 0.05, "stop_lr": 0.01}
    document = {"model": model, "learning_rate": rate, "loss": {}, "training": training}
    (folder / "input.json").write_text(json.dumps(document))
    frames = {"coords": arrays["coord"], "cells": arrays["box"], "atom_types": TYPES}
    frames |= {x: arrays[x] for x in ("fparam", "aparam") if f"numb_{x}" in model["fitting_net"]}
    np.savez(folder / "frames.npz", **frames)
    run(
        folder, PEERS[backend], "-c", TRAIN, backend, {"tf": "model.pb", "pt": "model.pth"}[backend]
    )
    return frames


@pytest.mark.parametrize(("backend", "case"), [(x, y) for x in PEERS for y in BOTH | ONLY[x]])
def test_the_results_are_deepmd_kits(tmp_path, backend, case):
    frames = trained_there(tmp_path, backend, *(BOTH | ONLY[backend])[case])
    (tmp_path / "table.txt").unlink()
    for name in {"tf": ["model.pb"], "pt": ["model.pth", "model.ckpt.pt"]}[backend]:
        here = DeepPot(tmp_path / name, exact=True).eval(**frames, atomic=True)
        there = np.load(tmp_path / "results.npz").values()
        for _, ours, theirs in zip(OUTPUTS, here, there, strict=True):
            assert_close(ours, theirs)


def test_a_compressed_or_newer_model_of_pytorch_is_refused(tmp_path):
    trained_there(tmp_path, "pt", SE_A)
    run(tmp_path, PEERS["pt"], "-m", "deepmd", "--pt", "compress", "-i", "model.pth", "-o", "c.pth")
    with pytest.raises(InputError, match="use the original"):
        DeepPot(tmp_path / "c.pth")
