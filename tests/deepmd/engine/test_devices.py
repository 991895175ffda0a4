"""What an accelerator would run, on the CPU: its chunks, its formulas and its calls."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxops import _device
from jaxops.deepmd import DeepPot
from jaxops.deepmd._engine.programs import Programs, programs_for
from jaxops.deepmd._models.model import Architecture
from tests.compiling import full_compilation, quick_compilation
from tests.deepmd.model_by_hand import atom_energies_by_hand, by_hand, random_frame, random_model
from tests.deepmd.potentials import assert_close, load, supercell
from tests.deepmd.training_runs import train, weights, write_job

H100 = 60 * 2**30  # JAX takes three quarters of the card.
COORD, BOX, ATYPE = random_frame(natoms=6, ntypes=2)


@pytest.fixture(scope="module")
def _kept_programs():
    """What was traced for a pretended GPU must not serve other tests."""


class Stopped(Exception):
    """Ends a call before its program runs."""


def small_model(**settings):
    return random_model(sel=(8, 8), neuron=(3,), fitting=(4,), type_one_side=True, **settings)


def pretend_gpu(monkeypatch, memory):
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": memory})
    monkeypatch.setattr(_device, "default_device", lambda: card)
    programs_for.cache_clear()


@pytest.fixture
def calls(monkeypatch):
    """A list that gains the name and the keywords of each call of a model's programs."""
    made, real = Calls(), Programs.jit

    def jit(self, function, *static, **settings):
        jitted = real(self, function, *static, **settings)

        def call(*arguments, **keywords):
            made.append((function.__name__, keywords))
            if made.stops:
                raise Stopped(jitted, arguments, keywords)
            return jitted(*arguments, **keywords)

        return call

    monkeypatch.setattr(Programs, "jit", jit)
    return made


class Calls(list):
    stops = False


@pytest.mark.parametrize(
    ("platform", "stats", "memory"),
    [("gpu", {"bytes_limit": H100}, H100), ("tpu", None, None), ("cpu", {"bytes_limit": 1}, None)],
)
def test_the_device_is_asked_for_its_memory(monkeypatch, platform, stats, memory):
    device = SimpleNamespace(platform=platform, memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    assert _device.accelerator_memory() == memory
    with jax.default_device(jax.devices("cpu")[1]):
        assert _device.accelerator_memory() is None


@pytest.mark.parametrize(
    ("memory", "passes", "most_bytes"),
    [(None, range(300, 1000), 2**29), (H100, range(20), H100 / 8)],
)
@full_compilation()
@pytest.mark.slow
def test_98304_atoms_fit_the_device(shared, monkeypatch, calls, memory, passes, most_bytes):
    """XLA's own account of the program that `eval` would run, which is compiled but not run."""
    reference = np.load(shared / "deepmd/models/water_full_eval.npz")
    frame = reference["coord"][0], reference["box"][0].reshape(3, 3), reference["atype"]
    if memory:
        pretend_gpu(monkeypatch, memory)
    pot, calls.stops = DeepPot(shared / "deepmd/models/water_full.dp", exact=True), True
    for each in (frame, supercell(*frame, 8)):  # The first finds the number of neighbours.
        with pytest.raises(Stopped) as stopped:
            pot.eval(*each)
    jitted, arguments, keywords = stopped.value.args
    assert keywords["plan"].chunks * keywords["plan"].parts in passes
    with quick_compilation(), jax.enable_x64(True):
        compiled = jitted.lower(*arguments, **keywords).compile()
    assert 0 < compiled.memory_analysis().temp_size_in_bytes < most_bytes


@pytest.mark.slow
def test_an_accelerator_takes_many_frames_in_one_call(tmp_path, monkeypatch, calls):
    pretend_gpu(monkeypatch, H100)
    results = load(small_model(), tmp_path).eval(np.tile(COORD, (256, 1, 1)), BOX, ATYPE)
    [(name, keywords)] = calls
    plan = keywords["plan"]
    assert (name, plan.parts, plan.chunks) == ("predict", 1, 1)
    assert plan.tiles * plan.size < 2 * 256 * 6
    _, force, virial = by_hand(small_model(), COORD, BOX, ATYPE)
    assert_close(results[1], np.tile(force, (256, 1, 1)))
    assert_close(results[2], np.tile(virial, (256, 1)))


@pytest.mark.slow
def test_an_accelerator_trains_as_the_cpu_does_in_blocks(
    uninterrupted, tmp_path, monkeypatch, calls
):
    pretend_gpu(monkeypatch, H100)
    assert train(write_job(tmp_path)) == 0
    assert_close(weights(tmp_path / "model.dp"), weights(uninterrupted / "model.dp"), 1e-11)
    assert (tmp_path / "lcurve.out").read_text() == (uninterrupted / "lcurve.out").read_text()
    calls.clear()
    long = dict.fromkeys(("training__numb_steps", "training__save_freq"), 600)
    assert train(write_job(tmp_path / "long", **long, training__disp_training=False)) == 0
    assert 3 < sum(name == "train_block" for name, _ in calls) < 60


@pytest.mark.slow
def test_earlier_compositions_add_no_padding(tmp_path, monkeypatch, calls):
    pretend_gpu(monkeypatch, 2**28)
    pot = load(random_model(sel=(4,) * 12, type_map=(), type_one_side=True), tmp_path)
    (coord, box, atype), calls.stops = supercell(COORD, BOX, ATYPE, 4), True
    for kind in range(12):
        with contextlib.suppress(Stopped):
            pot.eval(coord, box, np.full_like(atype, kind))
    assert calls == 12 * calls[:1]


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
@pytest.mark.slow
def test_float32_gradients_do_not_drift_over_thousands_of_chunks(crystal, tmp_path, monkeypatch):
    pretend_gpu(monkeypatch, 2**23)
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
@pytest.mark.slow
def test_float32_totals_do_not_drift_without_float64(crystal, tmp_path, monkeypatch):
    """As on a TPU, and in training."""
    model, cell, (energies, _, virial) = crystal
    monkeypatch.setattr(Architecture, "can_use_float64", False)
    results = load(model, tmp_path).eval(*supercell(*cell, 32))
    assert_no_drift(results[0].item() / 32**3, energies.sum())
    assert_no_drift(results[2][0] / 32**3, virial)
