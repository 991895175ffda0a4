"""Models trained here, converted and evaluated by deepmd-kit's PyTorch back end.

JAXOPS_DEEPMD_TORCH names the Python of an environment with deepmd-kit and PyTorch.
"""

import os

import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from tests.deepmd.models.jobs import DESCRIPTOR, NO_TABLE, held_out, write_job
from tests.deepmd.peer.test_conversion import run
from tests.deepmd.potentials import assert_close, stored_tree
from tests.deepmd.training_runs import INPUT, train

PEER = os.environ.get("JAXOPS_DEEPMD_TORCH", "")

pytestmark = pytest.mark.skipif(
    not PEER, reason="set JAXOPS_DEEPMD_TORCH to the Python of deepmd-kit with PyTorch"
)

THERE_AND_BACK = """
import numpy
from deepmd.entrypoints.convert_backend import convert_backend
from deepmd.infer import DeepPot
convert_backend(INPUT="model.dp", OUTPUT="model.pth")
numpy.savez("results.npz", *DeepPot("model.pth").eval(**numpy.load("frames.npz"), atomic=True))
convert_backend(INPUT="model.pth", OUTPUT="back.dp")
"""
FIRST_VERSION = DESCRIPTOR | {"type": "se_atten", "attn_layer": 2, "attn": 4}
EXCLUSIONS = {"model__pair_exclude_types": [[1, 1]], "model__atom_exclude_types": [0]}
CASES = {
    "attention and parameters": ("attention", {}),
    "zbl": ("zbl", {}),
    "concat": ("zbl", NO_TABLE | {"model__descriptor": FIRST_VERSION | {"type_one_side": True}}),
    "exclusions": (
        "zbl",
        NO_TABLE | EXCLUSIONS | {"model__descriptor": DESCRIPTOR | {"exclude_types": [[0, 1]]}},
    ),
    "atom_ener": ("zbl", NO_TABLE | {"model__fitting_net__atom_ener": [None, -1.0]}),
    "se_a": (
        "attention",
        EXCLUSIONS | {"model__descriptor": INPUT["model"]["descriptor"] | {"env_protection": 0.25}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_results_are_the_same_there_and_back(tmp_path, case):
    name, changes = CASES[case]
    assert train(write_job(tmp_path, name, **changes)) == 0
    np.savez(tmp_path / "frames.npz", **(frames := held_out(tmp_path)))
    tree = stored_tree(tmp_path / "model.dp")
    if table := tree["model_def_script"].get("use_srtab"):
        # deepmd-kit opens the table's file again when it converts a .pth.
        np.savetxt(tmp_path / table, tree["model"]["models"][1]["tab"]["@variables"]["vdata"])
    run(tmp_path, PEER, "-c", THERE_AND_BACK)
    there = np.load(tmp_path / "results.npz").values()
    here, back, frozen = (
        DeepPot(tmp_path / file, exact=True).eval(**frames, atomic=True)
        for file in ("model.dp", "back.dp", "model.pth")
    )
    for theirs, *ours in zip(there, here, back, frozen, strict=True):
        assert_close(ours, [theirs] * 3)
