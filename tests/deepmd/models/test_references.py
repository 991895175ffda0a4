"""DPA-1, parameters and the short-range table, against deepmd-kit's models and their outputs."""

import json
import pickle
import shutil

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from tests.deepmd.potentials import assert_close, edit, rewritten, stored_tree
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
    rewritten(models / f"{name}.dp", tmp_path / "copy.dp")
    check(DeepPot(tmp_path / "copy.dp", exact=True), reference, 1e-9)


@pytest.mark.parametrize("name", ["atten_v2", "params", "srtab", "srtab_se_a"])
@pytest.mark.slow
def test_the_table_of_the_embedding_serves(models, name, caplog):
    pot = DeepPot(models / f"{name}.dp")
    check(pot, reference := dict(np.load(models / f"{name}_eval.npz")), 1e-6)
    frames = [reference[key] for key in ("coord", "box", "atype")]
    given = {key: reference[key] for key in ("fparam", "aparam") if key in reference}
    exact = DeepPot(models / f"{name}.dp", exact=True)
    assert (pot.eval(*frames, True, **given)[1] != exact.eval(*frames, True, **given)[1]).any()
    assert "direct embedding" not in caplog.text


@pytest.mark.slow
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
    files = tmp_path / "model.dp", rewritten(models / f"{name}.dp", tmp_path / "theirs.dp")
    ours, theirs = (dict(jax.tree.leaves_with_path(stored_tree(x)["model"])) for x in files)
    assert ours.keys() == theirs.keys()
    for path, values in theirs.items():
        assert np.shape(ours[path]) == np.shape(values)
        if isinstance(values, np.ndarray) and path[-1].key not in ("w", "b", "idt"):
            assert_close(ours[path], values)


def test_a_dropped_table_is_asked_for_checked_named_and_then_kept(models, tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    model, beside = folder / "model.dp", folder / "srtab_table.txt"
    shutil.copyfile(models / "srtab_se_a.dp", model)
    edit(model, "@variables", {})
    edit(model, "@variables.min_nbor_dist", np.array(0.6))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"srtab_table\.txt.* dropped that table"):
        DeepPot(model)
    table = np.loadtxt(models / "srtab_table.txt")
    for other, message in [
        (table[:, :4], "needs two or more of 7"),
        (table[:30], "must reach sw_rmax"),
        (table[40:], "the data had a pair at"),
    ]:
        np.savetxt(beside, other)
        with pytest.raises(InputError, match=f"srtab_table.txt.*{message}"):
            DeepPot(model)
    np.savetxt(beside, table)
    np.savetxt("srtab_table.txt", table * [1, 2, 2, 2, 2, 2, 2])
    with pytest.raises(InputError, match=r"model/srtab_table\.txt and .* differ"):
        DeepPot(model)
    (tmp_path / "srtab_table.txt").unlink()
    with pytest.warns(UserWarning, match=r"read from .*model/srtab_table\.txt"):
        content = pickle.dumps(DeepPot(model, exact=True))
    beside.unlink()
    check(pickle.loads(content), dict(np.load(models / "srtab_se_a_eval.npz")), 1e-9)
