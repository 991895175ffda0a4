"""The fused embedding is never silently wrong. The direct path, tested elsewhere, is the judge."""

import dataclasses
import itertools
import logging

import jax
import numpy as np
import pytest
from numpy.polynomial import polynomial

from jaxops.deepmd import DeepPot
from jaxops.deepmd._engine.refiner import Refiner
from jaxops.deepmd._files.checkpoint import read_checkpoint
from jaxops.deepmd._files.containers import read_model, write_model
from jaxops.deepmd._inference import evaluator
from jaxops.deepmd._models.embedding import make_table
from jaxops.deepmd._models.network import Layer
from tests.compiling import full_compilation
from tests.deepmd.model_by_hand import (
    atom_energies_by_hand,
    net_by_hand,
    random_frame,
    random_model,
    with_parts,
)
from tests.deepmd.opened import opened
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import flat, train, weights, write_job

FRAME = random_frame(ntypes=2)


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "jaxops")


def small_model(**settings):
    return opened(random_model(**{"sel": (12, 12), "neuron": (4, 8)} | settings))


def sharpened(model, net, factor):
    def scale(path, array):
        return array * factor if path[0].key == net and path[-1].key == "w" else array

    return dataclasses.replace(model, params=jax.tree.map_with_path(scale, model.params))


def both_paths(model, folder):
    write_model(model, folder / "model.dp")
    return DeepPot(folder / "model.dp"), DeepPot(folder / "model.dp", exact=True)


def assert_agree(fused, direct, frame=FRAME):
    for got, expected in zip(fused.eval(*frame), direct.eval(*frame), strict=True):
        assert_close(got, expected, 1e-6)


def with_pair(distance):
    coord, box, atype = FRAME
    return np.r_[[coord[1] + [distance, 0, 0]], coord[1:]], box, atype


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_no_accurate_piece_is_worse_than_its_estimate(x64, activation):
    """Against the nets by hand, from tables that are useless to those exact to rounding."""
    tabulate, x, errors = jax.jit(make_table, static_argnums=0), np.linspace(-1, 1, 41), []
    for seed, factor, width in itertools.product(range(3), [1, 3, 10], [0.1, 0.3, 1, 3]):
        model = sharpened(small_model(activation=activation, seed=seed), "embedding", factor)
        layers, nets = model.architecture.descriptor.layers, model.params["embedding"]
        table = jax.device_get(tabulate(layers, nets, width * np.arange(-4.0, 5)))
        s = table.edges[:-1, None] + width * (x + 1) / 2
        for index, coefficients in enumerate(np.moveaxis(table.coefficients, 2, 1)):
            net = [{name: array[index] for name, array in layer.items()} for layer in nets]
            exact = net_by_hand(layers, net, s[..., None] + 1e-30j).swapaxes(1, 2)
            error = exact - polynomial.polyval(x + 2e-30j / width, coefficients)
            for part, estimate in zip((error.real, error.imag / 1e-30), table[2:], strict=True):
                errors.append(np.linalg.norm(part, axis=1).max(axis=1))
                # A series that has hardly begun to converge tells only the size of its error.
                slack = np.where(estimate < 1e-4, 1, 5)
                assert (errors[-1] <= slack * estimate + 1e-12 * factor**2).all()
    assert np.min(errors) < 1e-14 and np.max(errors) > 1e-2


@pytest.mark.parametrize(("net", "factor"), [("embedding", 1), ("embedding", 3), ("fitting", 30)])
def test_ordinary_and_sharp_nets_stay_on_the_table(tmp_path, caplog, net, factor):
    assert_agree(*both_paths(sharpened(small_model(), net, factor), tmp_path))
    assert "direct" not in caplog.text


@pytest.mark.parametrize("factor", [10, 1000])
def test_very_sharp_nets(tmp_path, factor):
    assert_agree(*both_paths(sharpened(small_model(), "embedding", factor), tmp_path))


def test_a_spike_between_the_samples_is_not_missed(tmp_path):
    model, (coord, _, atype) = small_model(neuron=(4, 7)), FRAME
    first, second = model.params["embedding"]
    # Two opposed steps 1e-4 apart, placed on the input that atom 1 gives atom 0 at 0.9 Å.
    davg, dstd = (model.statistics[x][atype[0], 12 * atype[1], 0] for x in ("davg", "dstd"))
    first["w"][:, 0, :2] = 1e4
    first["b"][:, :2] = -1e4 * (1 / 0.9 - davg) / dstd + np.array([0.5, -0.5])
    # With no shortcut to show them, the steps cancel everywhere but in the spike.
    second["w"][:, 1] = -second["w"][:, 0]
    pair = np.array([coord[0], coord[0] + [0.9, 0, 0]])
    assert_agree(*both_paths(model, tmp_path), (pair, None, atype[:2]))


@pytest.mark.parametrize("factor", [1e6, 1e9])
def test_the_estimate_covers_a_fitting_unit_that_is_almost_a_step(tmp_path, monkeypatch, factor):
    model, (coord, box, atype) = small_model(), FRAME
    first, second, last = model.params["fitting"][atype[0]]
    first["w"][:, 0] *= factor
    for layer in (second, last):  # Keeps the forces of ordinary size.
        layer["w"][0] /= factor
    probe = dataclasses.replace(
        with_parts(
            random_model(sel=(12, 12), neuron=(4, 8)), fitting={"layers": (Layer(16, 1, "none"),)}
        ),
        params={**model.params, "fitting": [[{"w": first["w"][:, :1], "b": 0}]] * 2},
        statistics=model.statistics | {"bias": np.zeros(2)},
    )
    first["b"][0] = 0.6 - atom_energies_by_hand(probe, coord, box, atype)[0].real  # On the flank.

    def coarse(self, goal, first=Refiner.first):
        low, *_, high = first(self)
        return np.r_[low, np.linspace(high / 2, high, 8)]

    monkeypatch.setattr(Refiner, "first", coarse)
    fused, direct = both_paths(model, tmp_path)
    monkeypatch.setattr(evaluator, "TOLERANCE", 1e-4)
    assert_close(fused.eval(*FRAME)[1], direct.eval(*FRAME)[1], 1e-4)


def test_kinked_activations_fall_back_and_say_so(tmp_path, caplog):
    assert_agree(*both_paths(small_model(activation="relu"), tmp_path))
    assert "direct embedding: relu has kinks" in caplog.text


def assert_no_table_is_tried(model, caplog, reason):
    assert evaluator.Evaluator(model, exact=False).table is None
    assert Refiner(model).first() is None
    # A lower level would not reach a user who has not set logging up.
    warning = logging.WARNING, f"using the direct embedding: {reason}"
    assert [(record.levelno, record.message) for record in caplog.records] == [warning] * 2


def test_a_kinked_fitting_net_falls_back_too(caplog):
    model = small_model()
    fitting = small_model(activation="relu6").architecture.fitting
    architecture = dataclasses.replace(model.architecture, fitting_net=fitting)
    model = dataclasses.replace(model, architecture=architecture)
    assert_no_table_is_tried(model, caplog, "relu6 has kinks")


def test_many_types_do_not_fill_the_memory_with_tables(caplog):
    model = small_model(sel=(1,) * 40, neuron=(100,), type_map=tuple(map(str, range(40))))
    assert_no_table_is_tried(model, caplog, "a table of 1600 nets would be too large")


def test_pairs_closer_than_in_training(tmp_path, caplog):
    fused, direct = both_paths(small_model(), tmp_path)
    assert_agree(fused, direct, with_pair(0.3))
    assert "refined the embedding table" in caplog.text
    for distance in (0.05, 1e-3, 0.9):
        assert_agree(fused, direct, with_pair(distance))


def test_nets_for_each_pair_and_exclusions(tmp_path, caplog):
    assert_agree(*both_paths(small_model(activation="gelu", exclude_types=((0, 0),)), tmp_path))
    assert "direct" not in caplog.text


@pytest.fixture
def water(shared):
    reference = np.load(shared / "deepmd/models/water_full_eval.npz")
    frame = reference["coord"][0], reference["box"][0], reference["atype"]
    return read_model(shared / "deepmd/models/water_full.dp"), frame, reference


@full_compilation()
@pytest.mark.slow
def test_water_matches_deepmd_kit(tmp_path, caplog, water):
    model, frame, reference = water
    fused, _ = both_paths(model, tmp_path)
    for got, name in zip(fused.eval(*frame), ("energy", "force", "virial"), strict=True):
        assert_close(got, reference[name][:1], 1e-6)
    assert not caplog.text


@pytest.mark.slow
def test_water_with_tripled_weights(tmp_path, water):
    model, frame, _ = water
    assert_agree(*both_paths(sharpened(model, "embedding", 3), tmp_path), frame)


@pytest.mark.slow
@full_compilation()
def test_float32_stays_near_the_rounding_of_the_direct_path(tmp_path, caplog, water):
    model, frame, reference = water
    model = dataclasses.replace(
        model,
        architecture=model.architecture.with_dtype("float32"),
        params=jax.tree.map(np.float32, model.params),
    )
    fused, direct = (
        np.abs(potential.eval(*frame)[1] - reference["force"][:1]).max()
        for potential in both_paths(model, tmp_path)
    )
    assert fused < 3 * direct < 1e-4
    assert "direct" not in caplog.text


@pytest.mark.slow
def test_training_follows_the_direct_path(uninterrupted, tmp_path, capsys):
    assert read_checkpoint(uninterrupted / "model.ckpt").edges is not None
    assert train(write_job(tmp_path), "--exact") == 0
    assert read_checkpoint(tmp_path / "model.ckpt").edges is None
    assert_close(weights(tmp_path / "model.dp"), weights(uninterrupted / "model.dp"), 1e-6)

    assert train(tmp_path, "--restart", "model.ckpt-8") == 0
    assert read_checkpoint(tmp_path / "model.ckpt").edges is None
    assert "direct embedding, as the run that wrote the checkpoint" in capsys.readouterr().err


def test_an_inexact_step_is_refined_redone_and_resumed(
    uninterrupted, tmp_path, monkeypatch, capsys
):
    def lopsided(self, first=Refiner.first):
        low, *_, high = first(self)
        return np.r_[low, np.linspace(high - 0.01, high, 8)]

    monkeypatch.setattr(Refiner, "first", lopsided)
    assert train(write_job(tmp_path)) == 0
    assert "step 0: refined the embedding table" in capsys.readouterr().err
    assert_close(weights(tmp_path / "model.dp"), weights(uninterrupted / "model.dp"), 1e-6)

    whole = read_checkpoint(tmp_path / "model.ckpt")
    assert train(tmp_path, "--restart", "model.ckpt-8") == 0
    resumed = read_checkpoint(tmp_path / "model.ckpt")
    np.testing.assert_array_equal(resumed.edges, whole.edges)
    np.testing.assert_array_equal(flat(resumed.model.params), flat(whole.model.params))


@pytest.mark.slow
def test_the_error_is_rechecked_as_the_weights_change(tmp_path, capsys):
    rates = {"learning_rate__start_lr": 1.0, "learning_rate__stop_lr": 0.5}
    assert train(write_job(tmp_path, **rates)) == 0
    messages = capsys.readouterr().err
    assert "refined the embedding table" in messages
    assert "step 0: refined" not in messages
