"""Shortcuts, exclude_types and atom_ener, which deepmd-kit's back ends read in more than one way.

The peer tests check `by_hand`'s account of each back end against deepmd-kit itself.
"""

import pickle
import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from tests.compiling import warnings_are_errors
from tests.deepmd.model_by_hand import (
    atom_energies_by_hand,
    by_hand,
    random_frame,
    random_model,
    with_parts,
    write_model,
)
from tests.deepmd.models.jobs import QUICK
from tests.deepmd.potentials import assert_close, rewritten, stored_tree
from tests.deepmd.training_runs import command, train, write_job

pytestmark = warnings_are_errors

FRAME = random_frame(natoms=8, ntypes=2)
# The model of `training_runs`.
SIZES = {"sel": (8, 8), "neuron": (3,), "fitting": (4,), "type_one_side": True}
SIZES |= {"type_map": ("O", "H"), "rcut": 3.0, "rcut_smth": 0.5}
CHANGES = {"model__descriptor__exclude_types": [[0, 1]], "model__fitting_net__atom_ener": [-3.0]}
# The random bias is far from the data, which only a loss with energies minds.
NO_STEPS = QUICK | {"loss": {"start_pref_e": 0, "limit_pref_e": 0}}


def foreign_file(path, backend):
    """Write values as deepmd-kit would, with a davg that is nowhere zero, and return them."""
    model = with_parts(random_model(**SIZES), {"exclude_types": ((0, 1),)}, {"atom_ener": (-3.0,)})
    write_model(model, path, backend)
    return model


def stored_values(path):
    """The model's values as the file has them, with no rule applied."""
    descriptor, fitting = (stored_tree(path)["model"][name] for name in ("descriptor", "fitting"))
    settings = {"exclude_types": descriptor["exclude_types"], "atom_ener": fitting["atom_ener"]}
    statistics = descriptor["@variables"] | {"bias": fitting["@variables"]["bias_atom_e"].ravel()}
    params = jax.device_get(DeepPot(path, exact=True).params)
    return replace(random_model(**SIZES, **settings), params=params, statistics=statistics)


def written_here(model, folder):
    write_model(model, folder / "by hand.dp")
    return rewritten(folder / "by hand.dp", folder / "model.dp")


def assert_gives(pot, expected, tolerance=1e-9):
    _, force, virial, energies, _ = pot.eval(*FRAME, atomic=True)
    for actual, wanted in zip((energies, force, virial), expected, strict=True):
        assert_close(actual.squeeze(), wanted, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "rule"), [("TensorFlow",) * 2, ("PyTorch",) * 2, ("JAX", "PyTorch")]
)
def test_a_file_is_read_by_the_rules_of_its_back_end(x64, tmp_path, backend, rule):
    values = foreign_file(path := tmp_path / "model.dp", backend)
    expected = by_hand(values, *FRAME, backend=rule)
    other = by_hand(values, *FRAME, backend="TensorFlow" if rule == "PyTorch" else "PyTorch")
    assert abs(other[1] - expected[1]).max() > 1e-3
    pot = DeepPot(path, exact=True)
    assert_gives(pot, expected)
    assert_gives(pickle.loads(pickle.dumps(pot)), expected)
    assert_gives(DeepPot(path), expected, 1e-6)
    assert_close(pot.energy_function(*FRAME)(pot.params, *FRAME[:2]), expected[0].sum())


def test_pytorchs_rule_survives_init_model_a_checkpoint_and_freezing(tmp_path, capsys):
    values = foreign_file(tmp_path / "pt.dp", "PyTorch")
    alone = atom_energies_by_hand(values, np.zeros((1, 3)), None, np.zeros(1, int), 0, "PyTorch")
    values.statistics["bias"][0] += -3.0 - alone.real.item()  # A new run honours its atom_ener.
    expected = by_hand(values, *FRAME, backend="PyTorch")
    write_job(tmp_path, **CHANGES, **NO_STEPS)
    with warnings.catch_warnings(action="always"):
        assert train(tmp_path, "--init-model", "pt.dp") == 0
        assert command(tmp_path, "freeze", "-o", "frozen.yaml") == 0
    assert "not to TensorFlow's .pb" in capsys.readouterr().err
    assert stored_tree(tmp_path / "model.dp")["model"]["descriptor"]["env_protection"]
    for name in ("model.dp", "frozen.yaml"):
        assert_gives(DeepPot(tmp_path / name, exact=True), expected)
    values = stored_values(tmp_path / "model.dp")
    assert_close(atom_energies_by_hand(values, *FRAME, backend="PyTorch").real, expected[0])


@pytest.mark.parametrize("backend", ["TensorFlow", "PyTorch"])
def test_a_model_made_here_means_the_same_in_every_back_end(tmp_path, backend):
    model = random_model(**SIZES, exclude_types=((0, 1),), atom_ener=(-3.0, None))
    values = stored_values(written_here(model, tmp_path))
    coord, _, atype = FRAME  # Without the cell, some atoms have no neighbour of the first type.
    there = atom_energies_by_hand(values, coord, None, atype, backend=backend)
    assert_close(there.real, atom_energies_by_hand(model, coord, None, atype).real)


@pytest.mark.parametrize("scale", [1, 20])
def test_dp_compress_gets_a_table_that_covers_the_empty_slots_or_no_model(tmp_path, scale):
    model = random_model(**SIZES, exclude_types=((0, 1),))
    model.statistics["davg"][:] *= scale
    with warnings.catch_warnings(action="always"):
        descriptor = stored_tree(written_here(model, tmp_path))["model"]["descriptor"]
    stored = descriptor["@variables"]
    empty = (-stored["davg"] / stored["dstd"])[..., 0]
    is_covered = (np.floor(empty[:, 0]) <= empty.min(axis=1)).all()
    assert is_covered == (scale == 1) == (not descriptor["env_protection"])
    assert_close(stored["davg"], model.statistics["davg"], 1e-29)


def test_a_model_from_tensorflow_keeps_that_back_ends_shortcuts(tmp_path):
    """It has none in a first layer, here as wide as the features, or in one that doubles."""
    stored = random_model(**SIZES | {"fitting": (widths := (6, 12, 12))})
    write_model(stored, tmp_path / "tf.dp", "TensorFlow")
    layers = list(stored.architecture.fitting.layers)
    for index in (0, 1):
        layers[index] = replace(layers[index], shortcut=False)
        for net in stored.params["fitting"]:
            del net[index]["idt"]
    expected = by_hand(with_parts(stored, fitting={"layers": layers}), *FRAME)
    assert_gives(pickle.loads(pickle.dumps(DeepPot(tmp_path / "tf.dp", exact=True))), expected)

    write_job(tmp_path, model__fitting_net__neuron=widths, **NO_STEPS)
    assert train(tmp_path, "--init-model", "tf.dp") == 0
    assert train(tmp_path, "--restart", "model.ckpt") == 0
    assert command(tmp_path, "freeze", "-o", "frozen.yaml") == 0
    for name in ("model.dp", "frozen.yaml"):
        assert_gives(DeepPot(tmp_path / name, exact=True), expected)
    assert not stored_tree(tmp_path / "model.dp")["model"]["descriptor"]["env_protection"]


@pytest.mark.slow
def test_a_trained_isolated_atom_has_its_atom_ener_whatever_davg(x64, tmp_path):
    assert train(write_job(tmp_path, model__fitting_net__atom_ener=[-103.0, -101.0])) == 0
    values = stored_values(tmp_path / "model.dp")
    assert values.statistics["davg"][..., 0].all()
    pot, apart = DeepPot(tmp_path / "model.dp"), (np.diag([9.0, 0, 0])[:2], None, np.arange(2))
    assert_close(pot.eval(*apart, atomic=True)[3].ravel(), [-103.0, -101.0], 1e-6)
    assert_close(atom_energies_by_hand(values, *apart, backend="TensorFlow").real, [-103.0, -101.0])
    other_weights = jax.tree.map(lambda w: 1.5 * w, pot.params)
    assert_close(pot.energy_function(*apart)(other_weights, *apart[:2]), -204.0)
