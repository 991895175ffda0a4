"""The schedule, the statistics and the loss, against deepmd-kit's outputs and the definitions."""

import contextlib
import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from jaxops.deepmd._training.loss import curve_errors, mean_factors, squared_errors, weighted_mean

from jaxops.deepmd import DeepPot
from jaxops.deepmd._config import LearningRateInput, LossInput
from jaxops.deepmd._config.document import read_input
from jaxops.deepmd._data import LABELS, Frames, load_data
from jaxops.deepmd._files.checkpoint import read_checkpoint
from jaxops.deepmd._files.containers import read_model, write_model
from jaxops.deepmd._training.curve import read_curve
from jaxops.deepmd._training.schedule import learning_rate
from jaxops.deepmd._training.statistics import measured as sample_data
from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import (
    TYPES,
    flat,
    labelled_arrays,
    train,
    weights,
    write_input,
    write_job,
)


def test_learning_rate_follows_deepmd_kits_curve(shared):
    config = read_input(shared / "deepmd/configs/water_3000.json")
    curve = read_curve(shared / "deepmd/models/water_full_lcurve.out")
    rates = [learning_rate(config.learning_rate, 3000, int(step)) for step in curve["step"]]
    assert [float(f"{rate:.1e}") for rate in rates] == curve["lr"].tolist()


@pytest.mark.parametrize(
    ("settings", "total", "step", "expected"),
    [
        ({"decay_steps": 5000}, 200, 7, 0.01 ** (6 / 200)),  # The period becomes 3.
        ({"decay_steps": 5000}, 2000, 199, 0.01 ** (100 / 2000)),
        ({"smooth": True}, 100, 15, 0.01**0.15),
        ({"decay_rate": 0.5}, 100, 35, 0.125),
        ({"decay_rate": 0.5}, 100, 95, 0.01),
        ({"warmup_steps": 20, "warmup_start_factor": 0.2}, 120, 5, 0.4),
        ({"warmup_steps": 20}, 120, 75, 0.1),
        ({"stop_lr": 0.0}, 100, 50, 1e-5),
    ],
)
def test_learning_rate_options(settings, total, step, expected):
    settings = {"start_lr": 1.0, "stop_lr": 0.01, "decay_steps": 10, **settings}
    assert learning_rate(LearningRateInput(**settings), total, step) == pytest.approx(expected)


def test_statistics_equal_deepmd_kits(shared):
    model = read_model(shared / "deepmd/models/resnet_dt.dp")
    with contextlib.chdir(shared / "deepmd/models"):
        config = read_input("resnet_dt.json")
        sums, bias, _ = sample_data(model.architecture, config, load_data(config).training)
    measured = model.architecture.descriptor.statistics(sums) | {"bias": bias}
    assert measured.keys() == model.statistics.keys()
    for name, theirs in model.statistics.items():
        np.testing.assert_allclose(measured[name], theirs, rtol=1e-10, atol=1e-12)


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
    return read_model(folder / "model.dp")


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
    model = untrained_model(tmp_path, model__type_map=None, model__descriptor__sel="auto")
    assert (model.architecture.type_map, model.architecture.descriptor.sel) == (("F", "P"), (8, 4))
    assert model.min_nbor_dist == pytest.approx(1)


def test_curve_errors_equal_deepmd_kits_last_row(shared, x64):
    source = np.load(shared / "deepmd/formats/expected.npz")
    potential = DeepPot(shared / "deepmd/models/resnet_dt.dp", exact=True)
    names = source["type_map"][source["a_atype"]]
    energy, force, virial = potential.eval(source["a_coord"], source["a_box"], names)
    curve = read_curve(shared / "deepmd/models/resnet_dt_lcurve.out")
    for suffix, rows in (("_val", [3]), ("_trn", [0])):
        labels = {label: source[f"a_{label}"][rows] for label in LABELS[:3]}
        predicted = {
            "energy": energy[rows, 0],
            "force": force[rows],
            "virial": virial[rows].reshape(1, 3, 3),
        }
        frames = Frames(source["a_coord"][rows], source["a_atype"][None], **labels)
        for arrays in (predicted, labels):  # A batch's atoms are numbered through its frames.
            arrays["force"] = arrays["force"].reshape(-1, 3)
        natoms = np.array([frames.natoms], float)
        sums = jax.jit(squared_errors, static_argnums=3)(predicted, labels, natoms, None)
        factors = mean_factors(frames, LossInput())
        errors = curve_errors(np.asarray(sums), factors, np.array([0.804, 200.8, 0.82, 0, 0]))
        assert np.isnan(errors.pop("rmse_ae")) and np.isnan(errors.pop("rmse_pf"))
        for column, value in errors.items():
            assert float(f"{value:.2e}") == curve[column + suffix][-1]


def test_relative_forces_and_padding_atoms(x64):
    labels = {"energy": np.zeros(1), "force": np.array([[3.0, 4, 0], [0, 0, 1], [0, 0, 0]])}
    predicted = {
        "energy": np.full(1, 4.0),
        "force": np.array([[3.0, 4, 3], [1, 0, 1], [0, 0, 0]]),
    }
    labels["atom_pref"] = np.array([8.0, 4, 1])
    sums = jax.jit(squared_errors, static_argnums=3)(predicted, labels, np.array([2.0]), 1.0)
    np.testing.assert_allclose(sums, [[8, 0.5, 0, 0, 3], [4, 0.5, 0, 0, 3]])


def test_validation_mean_is_weighted_by_atoms_and_skips_missing_labels():
    batches = [{"a": 1.0, "b": np.nan, "c": np.nan}, {"a": 5.0, "b": 2.0, "c": np.nan}]
    np.testing.assert_equal(weighted_mean(batches, [3, 1]), {"a": 2.0, "b": 2.0, "c": np.nan})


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
    after = read_checkpoint(tmp_path / "model.ckpt")

    random = np.random.default_rng(0)
    direction = jax.tree.map(lambda array: random.normal(size=array.shape), before.params)

    def loss_at(distance, direction):
        moved = jax.tree.map(lambda p, d: p + distance * d, before.params, direction)
        write_model(replace(before, params=moved), tmp_path / "moved.dp")
        return loss_by_definition(tmp_path / "moved.dp", arrays, 1)

    def slope(direction):
        return (loss_at(1e-6, direction) - loss_at(-1e-6, direction)) / 2e-6

    gradient = flat(after.first_moment) / 0.1
    factor = 1
    if weight == 1e6:
        assert np.linalg.norm(gradient) == pytest.approx(1e6, rel=1e-12)
        # Along the gradient, the slope is its norm before clipping.
        factor = 1e6 / slope(jax.tree.map(lambda array: array / 1e5, after.first_moment))
        assert factor < 0.1
    assert gradient @ flat(direction) == pytest.approx(factor * slope(direction), rel=1e-7)
    np.testing.assert_allclose(flat(after.second_moment), 0.001 * gradient**2)
    expected = flat(before.params) - 0.01 * gradient / (np.abs(gradient) + 1e-8)
    np.testing.assert_allclose(flat(after.model.params), expected, atol=1e-14)


@pytest.mark.parametrize("default", [False, True])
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


def test_a_gradient_norm_that_overflows_stops_the_run(tmp_path, capsys):
    write_job(tmp_path, **WEIGHTED, loss__start_pref_f=1e200)
    assert train(tmp_path) == 1
    assert "model.ckpt holds step 0" in capsys.readouterr().err


def test_weighted_forces_alone_need_their_weights(tmp_path, capsys):
    off = {f"{end}_pref_{term}": 0 for end in ("start", "limit") for term in "ef"}
    assert train(write_job(tmp_path, loss={**off, "start_pref_pf": 1})) == 1
    assert "error: the loss needs atom_pref with force labels" in capsys.readouterr().err
