"""DPA-1, parameters and the short-range table, against deepmd-kit's models and their outputs."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd._files.containers import from_bytes, read_model, to_bytes
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import train

NAMES = ["atten_v2", "atten_v2_layers", "dpa1_concat", "params", "srtab", "srtab_se_a"]
OUTPUTS = ["energy", "force", "virial", "atom_energy", "atom_virial"]


@pytest.fixture
def models(shared):
    return shared / "deepmd/models"


def check(pot, reference, tolerance):
    for prefix in ("", "nopbc_"):
        own = {
            key.removeprefix(prefix): x for key, x in reference.items() if key.startswith(prefix)
        }
        parameters = {name: own[name] for name in ("fparam", "aparam") if name in own}
        if prefix:
            parameters.pop("fparam", None)  # Those outputs come from the default.
        frames = own["coord"], None if prefix else own["box"], own["atype"]
        for name, result in zip(OUTPUTS, pot.eval(*frames, True, **parameters), strict=True):
            assert_close(result, own[name].reshape(result.shape), tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_the_outputs_agree_also_after_writing(models, tmp_path, name):
    reference = dict(np.load(models / f"{name}_eval.npz"))
    check(DeepPot(models / f"{name}.dp", exact=True), reference, 1e-9)
    (tmp_path / "copy.dp").write_bytes(to_bytes(read_model(models / f"{name}.dp")))
    check(DeepPot(tmp_path / "copy.dp", exact=True), reference, 1e-9)


@pytest.mark.parametrize("name", ["atten_v2", "params", "srtab", "srtab_se_a"])
def test_the_table_of_the_embedding_serves(models, name, caplog):
    pot = DeepPot(models / f"{name}.dp")
    check(pot, dict(np.load(models / f"{name}_eval.npz")), 1e-6)
    assert pot._evaluator.table is not None
    assert "direct embedding" not in caplog.text


@pytest.mark.parametrize("name", ["atten_v2_layers", "params", "srtab"])
def test_the_energy_function_and_its_hessian(x64, models, name):
    """The Hessian along one direction, against differences of `eval`'s forces."""
    reference, pot = (
        np.load(models / f"{name}_eval.npz"),
        DeepPot(models / f"{name}.dp", exact=True),
    )
    atype = reference["atype"]
    coord, box = reference["coord"][1].reshape(-1, 3), reference["box"][1]
    given = {key: reference[key][1] for key in ("fparam", "aparam") if key in reference}
    energy = pot.energy_function(coord, box, atype, **given)
    direction = np.random.default_rng(0).normal(size=coord.shape)

    @jax.jit
    def derivatives(x):
        return jax.jvp(jax.value_and_grad(lambda x: energy(pot.params, x, box)), [x], [direction])

    (value, gradient), (_, curvature) = derivatives(coord)
    assert_close(value, reference["energy"][1].item())
    assert_close(-gradient, reference["force"][1].reshape(-1, 3))
    moved = coord + 1e-5 * np.array([-2, -1, 1, 2])[:, None, None] * direction
    forces = pot.eval(moved, box, atype, atomic=True, **given)[1]
    expected = -np.tensordot([1, -8, 8, -1], forces, 1) / 12e-5
    assert_close(curvature, expected, 1e-7 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["atten_v2", "dpa1_concat", "params", "srtab"])
def test_a_new_model_has_the_same_statistics_and_shapes(models, tmp_path, name):
    config = json.loads((models / f"{name}.json").read_text())
    data = config["training"]["training_data"]
    data["systems"] = [str(models / data["systems"][0])]
    config["training"] |= {"numb_steps": 0, "disp_training": False}
    if name == "params":  # For se_a a frame counts as often as it is drawn.
        config["model"]["data_stat_nbatch"] = len(np.load(models / "params_data/set.000/box.npy"))
    shutil.copy(models / "srtab_table.txt", tmp_path)
    (tmp_path / "input.json").write_text(json.dumps(config))
    assert train(tmp_path) == 0
    ours, theirs = read_model(tmp_path / "model.dp"), read_model(models / f"{name}.dp")
    assert ours.statistics.keys() == theirs.statistics.keys()
    for key, values in theirs.statistics.items():
        assert_close(ours.statistics[key], values)
    assert jax.tree.map(np.shape, ours.params) == jax.tree.map(np.shape, theirs.params)


def test_a_dropped_table_is_asked_for_and_then_kept(models, tmp_path):
    shutil.copy(models / "srtab_se_a.dp", tmp_path)
    with pytest.raises(InputError, match=r"srtab_table\.txt.* dropped that table"):
        DeepPot(tmp_path / "srtab_se_a.dp")
    assert from_bytes(to_bytes(read_model(models / "srtab_se_a.dp"))).architecture.short_range
