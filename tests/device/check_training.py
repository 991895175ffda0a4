"""A short DeePMD training and its model's forces, for `make test-device`."""

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from tests.deepmd import training_runs
from tests.deepmd.model_by_hand import by_hand, random_frame
from tests.deepmd.potentials import trained_by_hand

PRECISIONS = {"float32": 1e-4} | ({} if jax.default_backend() == "tpu" else {"float64": 1e-9})


@pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS.items())
def test_training_lowers_the_loss_and_forces_equal_numpys(precision, tolerance, tmp_path):
    training_runs.write_job(
        tmp_path,
        model__descriptor__precision=precision,
        model__fitting_net__precision=precision,
        training__validation_data={"systems": ["données d'eau"], "batch_size": 4, "numb_btch": 2},
        training__numb_steps=300,
        training__disp_freq=300,
        training__save_freq=300,
    )
    assert training_runs.train(tmp_path) == 0
    first, last = training_runs.read_curve(tmp_path / "lcurve.out")["rmse_f_val"]
    assert last < first

    coord, box, atype = random_frame(natoms=6, ntypes=2)
    expected = by_hand(trained_by_hand(tmp_path), coord, box, atype)[1]
    force = DeepPot(tmp_path / "model.dp", exact=True).eval(coord[None], box[None], atype)[1]
    np.testing.assert_allclose(force[0], expected, atol=tolerance * np.abs(expected).max())
