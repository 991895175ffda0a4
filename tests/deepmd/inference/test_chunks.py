"""Large frames go in chunks, whose size suits the device and changes no result."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from jaxops.deepmd._engine import chunks
from jaxops.deepmd._inference import threads
from jaxops.deepmd._models.model import Architecture
from tests.compiling import full_compilation, quick_compilation
from tests.deepmd.model_by_hand import atom_energies_by_hand, by_hand, random_frame, random_model
from tests.deepmd.potentials import assert_close, load, supercell

H100 = 60 * 2**30  # JAX takes three quarters of the card.
COORD, BOX, ATYPE = random_frame(natoms=6, ntypes=2)


class Stopped(Exception):
    """Ends a call before its program runs."""


def small_model(**settings):
    return random_model(sel=(8, 8), neuron=(3,), fitting=(4,), type_one_side=True, **settings)


def record_layouts(pot):
    """A list that gains the passes, and the atoms in each, of every compiled call."""
    layouts, predict = [], pot._evaluator._predict

    def recording(*arguments, **keywords):
        tiling = keywords["tiling"]
        layouts.append((tiling.chunks, tiling.tiles * tiling.size))
        return predict(*arguments, **keywords)

    pot._evaluator._predict = recording
    return layouts


@pytest.mark.parametrize(
    ("platform", "stats", "memory"),
    [("gpu", {"bytes_limit": H100}, H100), ("tpu", None, None), ("cpu", {"bytes_limit": 1}, None)],
)
def test_the_device_is_asked_for_its_memory(monkeypatch, platform, stats, memory):
    device = SimpleNamespace(platform=platform, memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    assert chunks.device_memory() == memory
    with jax.default_device(jax.devices("cpu")[1]):
        assert chunks.device_memory() is None


@pytest.mark.parametrize(
    ("memory", "passes", "most_bytes"),
    [(None, range(300, 1000), 2**29), (H100, range(20), H100 / 8)],
)
@full_compilation()
def test_98304_atoms_fit_the_device(shared, monkeypatch, memory, passes, most_bytes):
    """XLA's own account of the program that `eval` would run, which is compiled but not run."""
    reference = np.load(shared / "deepmd/models/water_full_eval.npz")
    frame = reference["coord"][0], reference["box"][0].reshape(3, 3), reference["atype"]
    monkeypatch.setattr(chunks, "device_memory", lambda: memory)
    monkeypatch.setattr(threads, "_MAX_THREADS", 1)  # `measure` changes a global setting.
    pot = DeepPot(shared / "deepmd/models/water_full.dp", exact=True)
    jitted = pot._evaluator._predict.jitted

    @quick_compilation()
    def measure(*arguments, **keywords):
        raise Stopped(jitted.lower(*arguments, **keywords).compile().memory_analysis())

    pot._evaluator._predict = measure
    layouts = record_layouts(pot)
    with pytest.raises(Stopped) as stopped:
        pot.eval(*supercell(*frame, 8))
    assert layouts[0][0] in passes
    assert 0 < stopped.value.args[0].temp_size_in_bytes < most_bytes


def test_an_accelerator_takes_many_frames_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "device_memory", lambda: H100)
    layouts = record_layouts(pot := load(small_model(), tmp_path))
    force = pot.eval(np.tile(COORD, (256, 1, 1)), BOX, ATYPE)[1]
    [(passes, atoms)] = layouts
    assert passes == 1 and atoms < 2 * 256 * 6
    assert_close(force, np.tile(by_hand(small_model(), COORD, BOX, ATYPE)[1], (256, 1, 1)))


def test_earlier_compositions_add_no_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "device_memory", lambda: 2**28)
    monkeypatch.setattr(threads, "_MAX_THREADS", 1)  # One call for each.
    pot = load(random_model(sel=(4,) * 12, type_map=(), type_one_side=True), tmp_path)

    def stop(*_, **__):
        raise Stopped

    pot._evaluator._predict = stop
    layouts, (coord, box, atype) = record_layouts(pot), supercell(COORD, BOX, ATYPE, 4)
    for kind in range(12):
        with pytest.raises(Stopped):
            pot.eval(coord, box, np.full_like(atype, kind))
    assert layouts == 12 * layouts[:1]


@pytest.fixture(scope="module")
def crystal():
    """A float32 model, a cell and its results.

    Every cell of a crystal adds the same, which is the worst case for a running sum. These
    distances are exact in float32, so that only the sums are under test.
    """
    model = small_model(dtype="float32")
    model.bias[:] = 0
    cell = np.array([[0.0, 0, 0], [1.5, 0.25, 0.5]]), 4 * np.eye(3), np.array([0, 1])
    return model, cell, by_hand(model, *cell)


def assert_no_drift(actual, expected):
    assert_close(actual, expected, 2e-6 * np.abs(expected).max())


@full_compilation()
def test_float32_gradients_do_not_drift_over_thousands_of_chunks(crystal, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "device_memory", lambda: 2**23)
    model, cell, (energies, force, virial) = crystal
    pot, cells, (coord, box, atype) = load(model, tmp_path), 16**3, supercell(*cell, 16)
    both = jax.jit(jax.value_and_grad(pot.energy_function(coord, box, atype), (0, 2)))
    energy, (by_weight, by_box) = jax.device_get(both(pot.params, coord, box))
    assert energy.dtype == np.float32
    assert_no_drift(energy / cells, energies.sum())
    assert_no_drift((np.tile(force, (cells, 1)).T @ coord - by_box.T @ box).ravel() / cells, virial)

    moved = jax.tree.map(lambda w: w.astype(complex), model.params)
    moved["fitting"][0][-1]["w"][0] += 1e-30j
    slope = atom_energies_by_hand(replace(model, params=moved), *cell).sum().imag / 1e-30
    assert_no_drift(by_weight["fitting"][0][-1]["w"][0, 0] / cells, slope)


@full_compilation()
def test_float32_totals_do_not_drift_without_float64(crystal, tmp_path, monkeypatch):
    """As on a TPU, and in training."""
    model, cell, (energies, _, virial) = crystal
    monkeypatch.setattr(Architecture, "can_use_float64", False)
    results = load(model, tmp_path).eval(*supercell(*cell, 32))
    assert_no_drift(results[0].item() / 32**3, energies.sum())
    assert_no_drift(results[2][0] / 32**3, virial)
