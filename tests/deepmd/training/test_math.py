"""The statistics and the loss, against deepmd-kit's outputs and the definitions."""

import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from jaxops.deepmd import DeepPot
from tests.deepmd.data_files import write_npy
from tests.deepmd.model_by_hand import write_model
from tests.deepmd.potentials import stored_tree, trained_by_hand
from tests.deepmd.training_runs import (
    TYPES,
    flat,
    labelled_arrays,
    read_curve,
    saved,
    train,
    weights,
    write_input,
    write_job,
)


def write_reference_input(shared, folder, **training):
    config = json.loads((shared / "deepmd/models/resnet_dt.json").read_text())
    data = config["training"]["training_data"]
    data["systems"] = [str(shared / "deepmd/models" / path) for path in data["systems"]]
    config["training"] = {"training_data": data, "numb_steps": 0, "seed": 1} | training
    (folder / "input.json").write_text(json.dumps(config))
    return config


def test_statistics_equal_deepmd_kits(shared, tmp_path):
    write_reference_input(shared, tmp_path, disp_training=False)
    assert train(tmp_path) == 0
    model = stored_tree(shared / "deepmd/models/resnet_dt.dp")["model"]
    bias = model["fitting"]["@variables"]["bias_atom_e"]
    for name, theirs in (model["descriptor"]["@variables"] | {"bias": bias}).items():
        measured = saved(tmp_path / "model.ckpt", f"statistics/{name}")
        np.testing.assert_allclose(measured, theirs.ravel(), rtol=1e-10, atol=1e-12)


def untrained_model(folder, **changes):
    write_input(
        folder,
        training__training_data={"systems": "data", "batch_size": 1},
        training__validation_data=None,
        training__numb_steps=0,
        training__disp_training=False,
        **changes,
    )
    assert train(folder) == 0
    return trained_by_hand(folder)


def test_statistics_in_a_small_sheared_cell_keep_the_nearest_neighbours(tmp_path, capsys):
    box = np.array([[2.0, 0, 0], [2.9, 2.2, 0], [0.3, -0.4, -2.4]])
    coord = np.array([[0.1, 0.2, 0.3], [5.0, -1.1, 1.4]])
    write_npy(tmp_path / "data", {"coord": [coord], "box": [box], "energy": [1.0]}, types=(0, 0))
    statistics = untrained_model(tmp_path).statistics

    shifts = np.array(list(itertools.product(range(-7, 8), repeat=3))) @ box
    rows, most = [], 0
    for centre in coord:
        d = (coord[:, None] + shifts - centre).reshape(-1, 3)
        d = d[np.argsort(np.linalg.norm(d, axis=1))][1:]
        most = max(most, np.sum(np.linalg.norm(d, axis=1) < 3))
        r = np.linalg.norm(d[:8], axis=1, keepdims=True)
        u = (r - 0.5) / 2.5
        rows += [(1 - 10 * u**3 + 15 * u**4 - 6 * u**5) * np.hstack([1 / r, d[:8] / r**2])]
    matrix = np.concatenate([*rows, np.zeros((16, 4))])
    np.testing.assert_allclose(statistics["davg"][0, 3], [matrix[:, 0].mean(), 0, 0, 0])
    np.testing.assert_allclose(
        statistics["dstd"][0, 3], [matrix[:, 0].std(), *[matrix[:, 1:].std()] * 3]
    )
    assert (statistics["davg"][1] == 0).all() and (statistics["dstd"][1] == 1 / 3).all()
    assert (
        f"warning: sel = [8, 8] is too small for these atoms, which need sel = [{most}, 8]"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize(("atom_ener", "bias"), [([], [-7, -2]), ([None, -1.0], [-8.5, -1])])
def test_energy_bias_is_the_least_squares_fit(tmp_path, atom_ener, bias):
    for name, types, energy in [("a", (0, 1, 1), -11.0), ("b", (0, 1), -9.0)]:
        arrays = {**labelled_arrays(1, natoms=len(types)), "energy": [energy]}
        write_npy(tmp_path / "data" / name, arrays, types=types)
    model = untrained_model(
        tmp_path, model__fitting_net__atom_ener=atom_ener, model__descriptor__set_davg_zero=True
    )
    np.testing.assert_allclose(model.bias, bias)
    assert not model.statistics["davg"].any()


def test_automatic_sel_and_type_map_come_from_the_data(tmp_path):
    coord = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, 0, 0], [0, -1, 0]]
    arrays = {"coord": [coord], "box": [20 * np.eye(3)], "energy": [0.0]}
    write_npy(tmp_path / "data", arrays, types=(1, 0, 0, 0, 0, 0), names=("F", "P"))
    untrained_model(tmp_path, model__type_map=None, model__descriptor__sel="auto")
    pot = DeepPot(tmp_path / "model.dp")
    assert (pot.get_type_map(), pot.get_sel()) == (["F", "P"], [8, 4])
    assert stored_tree(tmp_path / "model.dp")["jaxops_min_nbor_dist"] == pytest.approx(1)


@pytest.mark.slow
def test_curve_errors_equal_deepmd_kits_last_row(shared, tmp_path):
    source = np.load(shared / "deepmd/formats/expected.npz")
    for name, row in (("held out", 3), ("trained on", 0)):
        arrays = {x: source[f"a_{x}"][[row]] for x in ("coord", "box", "energy", "force", "virial")}
        write_npy(tmp_path / name, arrays, types=source["a_atype"], names=[*source["type_map"]])
    data = {"training_data": {"systems": "trained on"}, "validation_data": {"systems": "held out"}}
    config = write_reference_input(shared, tmp_path, **data)
    config["loss"] = {"start_pref_e": 0.804, "start_pref_f": 200.8, "start_pref_v": 0.82}
    (tmp_path / "input.json").write_text(json.dumps(config))
    assert train(tmp_path, "--init-model", shared / "deepmd/models/resnet_dt.dp", "--exact") == 0
    ours, theirs = map(
        read_curve, (tmp_path / "lcurve.out", shared / "deepmd/models/resnet_dt_lcurve.out")
    )
    assert ours.keys() == theirs.keys()
    for column in ours.keys() - {"step", "lr"}:
        assert ours[column][0] == theirs[column][-1]


@pytest.mark.slow
def test_a_frames_stated_weights_scale_its_terms_of_the_loss(tmp_path):
    arrays, of_frame, of_force = labelled_arrays(2), np.array([1, 5]), np.array([0.25, 3])
    coords, forces = (arrays[name].reshape(2, 5, 3) for name in ("coord", "force"))
    for n in range(2):
        atoms = Atoms("HOHHO", coords[n], cell=arrays["box"][n].reshape(3, 3), pbc=True)
        atoms.calc = SinglePointCalculator(atoms, energy=arrays["energy"][n], forces=forces[n])
        atoms.info = {"config_weight": of_frame[n], "config_forces_weight": of_force[n]}
        atoms.write(tmp_path / "data.xyz", append=True)
    data = {"systems": "data.xyz", "batch_size": 2}
    write_input(tmp_path, loss={}, training={"training_data": data, "numb_steps": 0})
    assert train(tmp_path) == 0
    energy, force, _ = DeepPot(tmp_path / "model.dp", exact=True).eval(coords, arrays["box"], TYPES)
    terms = 0.02 * (energy.ravel() - arrays["energy"]) ** 2 / 5
    terms += 1000 * of_force * ((force - forces) ** 2).mean(axis=(1, 2))
    expected = np.sqrt(np.mean(of_frame * terms))
    assert read_curve(tmp_path / "lcurve.out")["rmse_trn"] == float(f"{expected:.2e}")


@pytest.mark.slow
def test_relative_forces_and_padding_atoms(tmp_path):
    arrays, types = labelled_arrays(2), np.array([[1, 0, -1, 1, -1], [0, -1, 1, 1, 0]])
    write_npy(tmp_path / "data", arrays | {"real_atom_types": types}, types=[0] * 5)
    data = {"systems": "data", "batch_size": 2}
    run = {"training_data": data, "numb_steps": 0}
    write_input(tmp_path, loss={"relative_f": 1.5}, training=run)
    assert train(tmp_path) == 0
    energy, force, _ = DeepPot(tmp_path / "model.dp", exact=True).eval(
        arrays["coord"], arrays["box"], types, mixed_type=True
    )
    label, atoms = arrays["force"].reshape(2, 5, 3), (types >= 0).sum(axis=1)
    of_force = ((force - label) / (np.linalg.norm(label, axis=2)[..., None] + 1.5))[types >= 0] ** 2
    of_energy = (energy.ravel() - arrays["energy"]) ** 2
    loss = 0.02 * np.mean(of_energy / atoms) + 1000 * of_force.mean()
    squares = {"rmse": loss, "rmse_e": np.mean(of_energy / atoms**2), "rmse_f": of_force.mean()}
    curve = read_curve(tmp_path / "lcurve.out")
    for column, square in squares.items():
        assert curve[f"{column}_trn"] == float(f"{np.sqrt(square):.2e}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:sel = ")
def test_validation_mean_is_weighted_by_atoms_and_skips_missing_labels(tmp_path):
    small, large = labelled_arrays(1, 3, natoms=2), labelled_arrays(1, 4, natoms=10)
    small["force"] *= 1000
    del small["energy"], small["virial"], large["virial"]
    for name, arrays in (("small", small), ("large", large)):
        write_npy(tmp_path / name, arrays, types=(TYPES * 2)[: arrays["coord"].size // 3])
    data = {"systems": ["small", "large"], "batch_size": 1, "numb_btch": 7}
    assert train(write_job(tmp_path, training__validation_data=data, training__numb_steps=0)) == 0
    pot, curve = DeepPot(tmp_path / "model.dp", exact=True), read_curve(tmp_path / "lcurve.out")
    _, of_small, _ = pot.eval(small["coord"], small["box"], TYPES[:2])
    energy, of_large, _ = pot.eval(large["coord"], large["box"], TYPES * 2)
    errors = [
        np.sqrt(np.mean((x.ravel() - y["force"]) ** 2))
        for x, y in [(of_small, small), (of_large, large)]
    ]
    means = [np.average(errors, weights=[2 * k, 10 * (7 - k)]) for k in range(1, 7)]
    assert curve["rmse_f_val"] in [float(f"{mean:.2e}") for mean in means]
    assert curve["rmse_e_val"] == float(f"{abs(energy.item() - large['energy'][0]) / 10:.2e}")
    assert np.isnan(curve["rmse_v_val"])


# One compilation serves every test of the weighted forces and of clipping.
WEIGHTED = {
    "loss__start_pref_pf": 600,
    "loss__limit_pref_pf": 7,
    "training__gradient_max_norm": 1e6,
}


def loss_by_definition(model_path, arrays, fraction):
    """The loss of the tiny job, where the learning rate is this fraction of the first.

    Arrays with ``atom_pref`` add the term that `WEIGHTED` switches on.
    """
    energy, force, virial, atom_energy, _ = DeepPot(model_path, exact=True).eval(
        arrays["coord"], arrays["box"], TYPES, atomic=True
    )
    terms = {
        "energy": (energy, 0.02, 1, 5),
        "force": (force, 1000, 1, 1),
        "virial": (virial, 2, 3, 5),
        "atom_ener": (atom_energy, 4, 5, 1),
    }
    weighted = (
        arrays.get("atom_pref", np.zeros(1))[..., None]
        * (force - arrays["force"].reshape(force.shape)) ** 2
    )
    return (7 + (600 - 7) * fraction) * weighted.mean() + sum(
        (limit + (start - limit) * fraction) * np.mean((x.ravel() - arrays[name].ravel()) ** 2) / n
        for name, (x, start, limit, n) in terms.items()
    )


def test_validation_column_is_the_saved_models_loss_on_the_whole_batch(uninterrupted):
    expected = loss_by_definition(uninterrupted / "model.dp", labelled_arrays(3, 2), 0.1)
    curve = read_curve(uninterrupted / "lcurve.out")
    assert curve["step"].tolist() == [0, 3, 6, 9, 12]
    assert curve["rmse_val"][-1] == float(f"{np.sqrt(expected):.2e}")


def shaped_like(tree, row):
    values = iter(row)
    return jax.tree.map(lambda x: np.fromiter(values, float, x.size).reshape(x.shape), tree)


@pytest.mark.parametrize("weight", [None, 1, 1e6], ids=["plain", "weighted", "clipped"])
def test_first_step_is_adam_on_the_gradient_of_the_loss(tmp_path, weight):
    arrays = labelled_arrays(2)
    if weight:
        arrays["atom_pref"] = weight * np.arange(10.0).reshape(2, 5)
    write_npy(tmp_path / "data", arrays, types=TYPES)
    before = untrained_model(tmp_path)
    changes = WEIGHTED if weight else {}
    write_job(tmp_path, training__training_data__systems="data", training__numb_steps=1, **changes)
    assert train(tmp_path, "--init-model", "model.dp", "--output", "after.dp") == 0
    after = {
        x: saved(tmp_path / "model.ckpt", x) for x in ("params", "first_moment", "second_moment")
    }

    random = np.random.default_rng(0)
    direction = jax.tree.map(lambda array: random.normal(size=array.shape), before.params)

    def loss_at(distance, direction):
        moved = jax.tree.map(lambda p, d: p + distance * d, before.params, direction)
        write_model(replace(before, params=moved), tmp_path / "moved.dp")
        return loss_by_definition(tmp_path / "moved.dp", arrays, 1)

    def slope(direction):
        return (loss_at(1e-6, direction) - loss_at(-1e-6, direction)) / 2e-6

    gradient = after["first_moment"] / 0.1
    factor = 1
    if weight == 1e6:
        assert np.linalg.norm(gradient) == pytest.approx(1e6, rel=1e-12)
        # Along the gradient, the slope is its norm before clipping.
        factor = 1e6 / slope(shaped_like(before.params, after["first_moment"] / 1e5))
        assert factor < 0.1
    assert gradient @ flat(direction) == pytest.approx(factor * slope(direction), rel=1e-7)
    np.testing.assert_allclose(after["second_moment"], 0.001 * gradient**2)
    expected = flat(before.params) - 0.01 * gradient / (np.abs(gradient) + 1e-8)
    np.testing.assert_allclose(after["params"], expected, atol=1e-14)


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.slow
def test_weights_come_from_the_file_or_else_from_use_default_pf(
    uninterrupted, tmp_path, capsys, default
):
    write_job(tmp_path, **WEIGHTED, loss__use_default_pf=default)
    arrays = {**labelled_arrays(3, 2), "atom_pref": np.arange(15.0).reshape(3, 5)}
    np.save(tmp_path / "held out/set.000/atom_pref.npy", arrays["atom_pref"])
    assert train(tmp_path) == 0
    assert ("training sets have no atom_pref labels" in capsys.readouterr().err) != default

    curve = read_curve(tmp_path / "lcurve.out")
    quantities = ["rmse", "rmse_e", "rmse_ae", "rmse_f", "rmse_v", "rmse_pf"]
    assert [*curve] == ["step", *(q + side for q in quantities for side in ("_val", "_trn")), "lr"]
    force = DeepPot(tmp_path / "model.dp", exact=True).eval(arrays["coord"], arrays["box"], TYPES)[
        1
    ]
    squares = arrays["atom_pref"][..., None] * (force - arrays["force"].reshape(3, 5, 3)) ** 2
    assert curve["rmse_pf_val"][-1] == float(f"{np.sqrt(squares.mean()):.2e}")
    np.testing.assert_array_equal(curve["rmse_pf_trn"], curve["rmse_f_trn"] if default else np.nan)
    if not default:
        expected = weights(uninterrupted / "model.dp")
        np.testing.assert_allclose(weights(tmp_path / "model.dp"), expected, rtol=0, atol=1e-11)


@pytest.mark.slow
def test_a_gradient_norm_that_overflows_stops_the_run(tmp_path, capsys):
    write_job(tmp_path, **WEIGHTED, loss__start_pref_f=1e200)
    assert train(tmp_path) == 1
    assert "model.ckpt holds step 0" in capsys.readouterr().err


def test_weighted_forces_alone_need_their_weights(tmp_path, capsys):
    off = {f"{end}_pref_{term}": 0 for end in ("start", "limit") for term in "ef"}
    assert train(write_job(tmp_path, loss={**off, "start_pref_pf": 1})) == 1
    assert "error: the loss needs atom_pref with force labels" in capsys.readouterr().err
