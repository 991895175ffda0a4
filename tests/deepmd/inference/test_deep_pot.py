"""DeepPot against deepmd-kit's outputs and against the energy worked out by hand."""

import contextlib

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from tests.compiling import compilations, full_compilation, warnings_are_errors
from tests.deepmd.model_by_hand import (
    atom_energies_by_hand,
    by_hand,
    net_by_hand,
    random_frame,
    random_model,
    write_model,
)
from tests.deepmd.potentials import assert_close, load, supercell

pytestmark = warnings_are_errors

MODEL_NAMES = ["one_side", "two_side", "resnet_dt", "seed_smth58", "pt_trained", "water_full"]
OUTPUTS = ["energy", "force", "virial", "atom_energy", "atom_virial"]
COORD, BOX, ATYPE = random_frame()


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def pot(model, tmp_path_factory):
    return load(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model):
    return by_hand(model, COORD, BOX, ATYPE)


def assert_matches(results, expected, tolerance=1e-9):
    energies, force, virial = expected
    for actual, wanted in zip(results, ([energies.sum()], force, virial), strict=True):
        assert_close(actual[0], wanted, tolerance)


@pytest.mark.parametrize("prefix", ["", "nopbc_"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_deepmd_kits_models_give_its_results(shared, name, prefix):
    reference = np.load(shared / "deepmd/models" / f"{name}_eval.npz")
    pot = DeepPot(shared / "deepmd/models" / f"{name}.dp", exact=True)
    coord, box, atype = (reference.get(prefix + key) for key in ("coord", "box", "atype"))
    # deepmd-kit rounds its cutoffs to float32, which shows with rcut_smth = 5.8.
    tolerance = 1e-4 if name == "seed_smth58" else 1e-9
    with full_compilation() if name == "water_full" else contextlib.nullcontext():
        results = pot.eval(coord, box, atype, atomic=True)
    for key, result in zip(OUTPUTS, results, strict=True):
        assert_close(result, reference[prefix + key], tolerance)


def test_deepmd_kits_batch_size_argument_is_accepted(model, expected, tmp_path):
    write_model(model, path := tmp_path / "model.dp")
    pot = DeepPot(path, exact=True, auto_batch_size=False)
    assert_matches(pot.eval(COORD, BOX, ATYPE), expected)


def test_getters(pot):
    assert (pot.get_type_map(), pot.get_ntypes(), pot.get_rcut()) == (["C", "H", "O"], 3, 3.5)
    assert (pot.get_sel(), pot.get_dim_fparam(), pot.get_dim_aparam()) == ([10, 11, 12], 0, 0)


def test_results_are_float64_and_jaxs_setting_is_left_alone(pot, expected):
    results = pot.eval(COORD[None], BOX[None], ATYPE)
    assert_matches(results, expected)
    assert all(type(result) is np.ndarray and result.dtype == np.float64 for result in results)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "arguments",
    [
        (COORD.reshape(1, -1), BOX.reshape(1, 9), ATYPE),
        (COORD.ravel(), BOX.ravel(), ATYPE.astype(float)),
        (COORD.tolist(), BOX.tolist(), ATYPE.astype(np.uint8)),
        (np.asfortranarray(COORD), BOX, ["CHO"[kind] for kind in ATYPE]),
        (COORD, BOX, np.array([b"C", b"H", b"O"])[ATYPE]),
    ],
)
def test_every_spelling_of_a_frame(pot, expected, arguments):
    assert_matches(pot.eval(*arguments), expected)


@pytest.mark.parametrize(
    ("coord", "box"),
    [
        pytest.param(COORD, BOX[[1, 0, 2]], id="left-handed"),
        pytest.param(COORD, [[1, 0, 0], [17, 1, 0], [-9, 23, 1]] @ BOX, id="sheared"),
        pytest.param(COORD + np.arange(-18, 18).reshape(12, 3) * 50 @ BOX, BOX, id="far outside"),
    ],
)
def test_any_description_of_the_same_crystal(pot, expected, coord, box):
    assert_matches(pot.eval(coord, box, ATYPE), expected)


def test_mixed_types_padding_and_a_remainder_of_frames(model, pot):
    coord = np.stack([random_frame(seed=seed)[0] for seed in range(3)])
    atype = np.stack([ATYPE, np.where(ATYPE == 1, -1, ATYPE), np.roll(ATYPE, 1)])
    coord[atype < 0] = np.nan
    energy, force, _, energies, _ = pot.eval(coord, BOX, atype, atomic=True, mixed_type=True)
    for frame, real in enumerate(atype >= 0):
        wanted = by_hand(model, coord[frame, real], BOX, atype[frame, real], reach=1)
        assert_close(energies[frame, real, 0], wanted[0])
        assert_close(energy[frame, 0], wanted[0].sum())
        assert_close(force[frame, real], wanted[1])
        assert not force[frame, ~real].any()
    coord[2, 5] = coord[2, 1]
    with pytest.raises(InputError, match="frame 2: atoms 1 and 5 coincide"):
        pot.eval(coord, BOX, atype, atomic=True, mixed_type=True)


def test_no_frames_and_no_real_atoms(pot):
    shapes = [result.shape for result in pot.eval(np.zeros((0, 36)), None, ATYPE, atomic=True)]
    assert shapes == [(0, 1), (0, 12, 3), (0, 9), (0, 12, 1), (0, 12, 9)]
    pot.eval(COORD, BOX, ATYPE)
    assert not any(x.any() for x in pot.eval(COORD, BOX, np.full((1, 12), -1), mixed_type=True))


def test_other_sizes_and_compositions_share_a_compilation(model, pot):
    pot.eval(COORD, BOX, ATYPE)
    frames = [random_frame(natoms, ntypes) for natoms, ntypes in [(1, 1), (5, 1), (9, 2), (16, 3)]]
    with compilations() as compiled:
        energies = [pot.eval(*frame)[0].item() for frame in frames]
    assert not compiled
    assert_close(energies, [atom_energies_by_hand(model, *frame).real.sum() for frame in frames])


def test_too_small_a_sel_warns_and_keeps_the_nearest(model, tmp_path):
    """The cell is also far smaller than the cutoff, so two capacities grow in mid-run."""
    pot = load(model, tmp_path)
    pot.eval(COORD, BOX, ATYPE)
    box = np.array([[2.03, 0, 0], [0.31, 2.17, 0], [0.23, -0.41, 2.29]])
    coord, atype = np.array([[0.1, 0.2, 0.3], [1.2, 1.0, 1.5]]), np.array([0, 2])
    images = np.array(list(np.ndindex(9, 9, 9))) - 4
    distances = np.linalg.norm((coord[:, None] - coord)[:, :, None] + images @ box, axis=-1)
    carbon, oxygen = ((distances > 0) & (distances < 3.5)).sum(axis=-1).max(axis=0)
    with pytest.warns(UserWarning, match=rf"need sel = \[{carbon}, 11, {oxygen}\]") as caught:
        energy = pot.eval(coord, box, atype)[0]
    assert caught[0].filename == __file__
    # An atom's own images come in tied pairs, which an even sel does not part.
    wanted = atom_energies_by_hand(model, coord, box, atype, reach=4).real.sum()
    assert_close(energy.item(), wanted)


@pytest.mark.slow
def test_an_overflow_keeps_the_neighbours_that_deepmd_kit_keeps(shared, tmp_path):
    """The nets are run by hand on its environment matrix."""
    reference = np.load(shared / "deepmd/ops/overflow.npz")
    model = random_model(sel=(3, 5), rcut=5.0, rcut_smth=0.5, type_one_side=True)
    model.statistics.update({name: reference[name].reshape(2, 8, 4) for name in ("davg", "dstd")})
    frames = (reference[key] for key in ("coord", "box", "type"))
    with pytest.warns(UserWarning, match=r"sel = \[3, 5\] is too small"):
        energies = load(model, tmp_path).eval(*frames, atomic=True, mixed_type=True)[3]
    a, matrices, wanted = model.architecture, reference["descrpt"].reshape(-1, 8, 4), []
    for matrix, kind in zip(matrices, reference["type"].flat, strict=True):
        sums = 0
        for other, rows in enumerate(np.split(matrix, [3])):
            net = [{k: v[other] for k, v in w.items()} for w in model.params["embedding"]]
            sums += net_by_hand(a.descriptor.layers, net, rows[:, :1]).T @ rows / 8
        features = (sums @ sums[:2].T).ravel()
        output = net_by_hand(a.fitting.layers, model.params["fitting"][kind], features)
        wanted.append(output[0] + model.bias[kind])
    assert_close(energies.ravel(), wanted)


def test_exclusions_pinned_energies_and_statistics_that_vary_by_slot(tmp_path):
    model = random_model(
        type_one_side=True, exclude_types=((2, 0),), atom_ener=(None, 1.5), activation="silu"
    )
    davg, dstd = model.statistics["davg"], model.statistics["dstd"]
    davg += np.random.default_rng(0).uniform(0, 0.05, davg.shape)
    davg[0, -12:] = davg[2, :10] = 0  # The slots of the excluded pair.
    dstd *= np.random.default_rng(1).uniform(1, 2, dstd.shape)
    results = load(model, tmp_path).eval(COORD, None, ATYPE)
    assert_matches(results, by_hand(model, COORD, None, ATYPE))


@full_compilation()
@pytest.mark.slow
def test_a_large_float32_frame_keeps_its_accuracy_far_from_the_origin(tmp_path):
    """1500 atoms take cell lists and several chunks. In float32 their total would round to 0.03."""
    model = random_model(dtype="float32")
    coord, box, atype = supercell(COORD, BOX, ATYPE, 5)
    energy, force, virial = load(model, tmp_path).eval(coord + 1e5, box, atype)
    energies, wanted_force, wanted_virial = by_hand(model, COORD, BOX, ATYPE, reach=1)
    assert_close(energy.item() / 125, energies.sum(), 1e-5)
    assert_close(force[0], np.tile(wanted_force, (125, 1)), 1e-5 * abs(wanted_force).max())
    assert_close(virial[0] / 125, wanted_virial, 1e-5)


@pytest.mark.slow
def test_a_supercell_repeats_deepmd_kits_results(shared):
    reference = np.load(shared / "deepmd/models/one_side_eval.npz")
    frame = reference["coord"][0], reference["box"][0].reshape(3, 3), reference["atype"]
    pot = DeepPot(shared / "deepmd/models/one_side.dp", exact=True)
    results = dict(zip(OUTPUTS, pot.eval(*supercell(*frame, 2), atomic=True), strict=True))
    for key in ("force", "atom_energy", "atom_virial"):
        assert_close(results[key][0], np.tile(reference[key][0], (8, 1)))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coords": changed(COORD, (7, 1), np.nan)}, "frame 0, atom 7: .*finite"),
        ({"coords": changed(COORD, (7, 1), np.inf)}, "frame 0, atom 7: .*finite"),
        ({"coords": changed(COORD, (7, 1), 1e20)}, "frame 0, atom 7: .*within"),
        ({"coords": changed(COORD, 8, COORD[3])}, "frame 0: atoms 3 and 8 coincide"),
        ({"coords": changed(COORD, 8, COORD[3] + BOX[1] + 1e-5)}, "3 and 8 coincide through"),
        ({"cells": np.zeros(9)}, "singular"),
        ({"cells": changed(BOX, 2, BOX[0] + BOX[1])}, "singular"),
        ({"cells": changed(BOX, (0, 0), np.nan)}, "cell.*finite"),
        ({"cells": changed(BOX, (2, 2), 1e-9) * [[1], [1], [1e-5]]}, "too thin"),
        ({"atom_types": changed(ATYPE, 4, 3)}, "atom 4 has type 3.*0 to 2"),
        ({"atom_types": changed(ATYPE, 4, -1)}, "atom 4 has type -1"),
        ({"atom_types": changed(ATYPE, 4, 2**32)}, "atom 4 has type 4294967296"),
        ({"atom_types": changed(ATYPE * 1.0, 4, 0.5)}, "atom 4 has type 0.5"),
        ({"atom_types": ["H"] * 11 + ["Xe"]}, r"atom 11 has type 'Xe'.*\['C', 'H', 'O'\]"),
        ({"atom_types": None}, "has type None"),
        ({"atom_types": []}, "at least one atom"),
        ({"atom_types": [ATYPE, ATYPE]}, "mixed_type=True"),
        ({"atom_types": [ATYPE, ATYPE], "mixed_type": True}, "1 frames, but atom_types has 2"),
        ({"coords": COORD[:11]}, r"coords has shape \(11, 3\).*12 atoms"),
        ({"coords": COORD.T}, r"coords has shape \(3, 12\)"),
        ({"coords": COORD + 1j}, "real numbers"),
        ({"coords": [[0, 0, 0], [1, 1]]}, "rectangular"),
        ({"cells": [6, 6, 6]}, r"cells has shape \(3,\)"),
        ({"cells": [BOX, BOX]}, "1 frames, but cells has 2"),
        ({"fparam": [1.0]}, "fparam"),
        ({"aparam": [1.0]}, "aparam"),
    ],
)
def test_bad_input_never_gives_a_number(pot, expected, change, message):
    good = {"coords": COORD, "cells": BOX, "atom_types": ATYPE}
    pot.eval(**good)
    with pytest.raises(InputError, match=message):
        pot.eval(**good | change)
    assert_matches(pot.eval(**good), expected)


def test_a_bad_first_call_is_refused_without_compiling(tmp_path):
    pot = load(random_model(rcut=3.25), tmp_path)
    with compilations() as compiled, pytest.raises(InputError, match="singular"):
        pot.eval(COORD, np.zeros(9), ATYPE)
    assert not compiled


def test_an_overflow_in_the_nets_is_an_error(tmp_path):
    model = random_model()
    model.params["fitting"][0][-1]["w"][:] = 1.7e308
    with pytest.raises(InputError, match="frame 0: the energy or a force overflows"):
        load(model, tmp_path).eval(COORD, BOX, ATYPE)
