"""se_e2_r against the model by hand, which the peer tests tie to deepmd-kit, and in training."""

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from tests.deepmd.model_by_hand import by_hand, random_frame, random_model, with_parts, write_model
from tests.deepmd.models.jobs import QUICK, held_out
from tests.deepmd.potentials import assert_close, rewritten, stored_tree
from tests.deepmd.training_runs import train, weights, write_input, write_job

FRAME = random_frame(natoms=8, ntypes=2)
DESCRIPTOR = {"type": "se_e2_r", "sel": [8, 8], "rcut": 3.0, "neuron": [3, 6]}


@pytest.mark.parametrize(
    ("one_side", "backend"), [(False, "TensorFlow"), (True, "TensorFlow"), (True, "PyTorch")]
)
def test_energies_forces_and_virials_with_an_excluded_pair(tmp_path, one_side, backend):
    model = random_model(type="se_e2_r", sel=(8, 9), type_one_side=one_side)
    model = with_parts(model, {"exclude_types": ((1, 1),)})
    write_model(model, tmp_path / "theirs.dp", backend)
    pot = DeepPot(rewritten(tmp_path / "theirs.dp", tmp_path / "ours.yaml"))
    _, force, virial, energies, _ = pot.eval(*FRAME, atomic=True)
    expected = by_hand(model, *FRAME, reach=1, backend=backend)
    for actual, wanted in zip((energies, force, virial), expected, strict=True):
        assert_close(actual.squeeze(), wanted)


@pytest.mark.slow
def test_it_trains_resumes_and_takes_a_larger_sel(tmp_path):
    assert train(write_job(tmp_path, model__descriptor=DESCRIPTOR), "-o", "whole.dp") == 0
    stored = stored_tree(tmp_path / "whole.dp")["model"]["descriptor"]
    assert (stored["type"], stored["@variables"]["davg"].shape) == ("se_r", (2, 16, 1))
    assert train(tmp_path, "--restart", "model.ckpt-8") == 0
    np.testing.assert_array_equal(weights(tmp_path / "model.dp"), weights(tmp_path / "whole.dp"))
    earlier, later = (DeepPot(tmp_path / "whole.dp"), weights(tmp_path / "whole.dp"))

    write_input(tmp_path, model__descriptor=DESCRIPTOR, **QUICK)
    assert train(tmp_path) == 0
    assert (weights(tmp_path / "model.dp") != later).all()

    write_input(tmp_path, model__descriptor=DESCRIPTOR | {"sel": [12, 10]}, **QUICK)
    assert train(tmp_path, "--init-model", "whole.dp") == 0
    results = (pot.eval(**held_out(tmp_path)) for pot in (earlier, DeepPot(tmp_path / "model.dp")))
    jax.tree.map(assert_close, *results)
