from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxops.deepmd._config.document import parse_input
from jaxops.deepmd._data import batches, find_systems, load_data
from jaxops.deepmd._errors import InputError
from tests.deepmd.data_files import (
    mixed_file,
    random_arrays,
    write_counted,
    write_hdf5,
    write_npy,
    write_raw,
)

MODEL = {"descriptor": {"sel": [4, 4]}, "fitting_net": {}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Systems of 3, 5 and 40 atoms, whose frames are numbered from 0, 100 and 200."""
    root = tmp_path_factory.mktemp("systems")
    write_counted(root / "a", [5, 1, 4], natoms=3)
    write_counted(root / "b", [6], natoms=5, first=100)
    write_counted(root / "c", [4], natoms=40, first=200)
    return root


def load(training, **sections):
    document = {"model": MODEL, "learning_rate": {"start_lr": 1e-3}, **sections}
    return load_data(parse_input({**document, "training": {"numb_steps": 1, **training}}))


def stream(path, seed=1, **options):
    return load({"seed": seed, "training_data": {"systems": str(path), **options}}).training


def energies(batches):
    return [batch.energy.astype(int).tolist() for batch in batches]


def numbers(walk, count, first=0):
    return energies(map(walk.read, walk.draw(first, count)))


def test_a_system_walks_its_sets_and_reshuffles(root):
    walk = stream(root / "a", batch_size=2)
    epochs = [numbers(walk, 5, 5 * epoch) for epoch in range(10)]
    for first, second, small, third, fourth in epochs:
        assert len({*first, *second} & {0, 1, 2, 3, 4}) == 4  # The remainder is dropped.
        assert small == [5]
        assert sorted(third + fourth) == [6, 7, 8, 9]
    assert {n for epoch in epochs for batch in epoch for n in batch} == set(range(10))


@pytest.mark.parametrize(
    ("rule", "sizes"),
    [
        (2, (2, 2, 2)),
        ([3, 2, 1], (3, 2, 1)),
        ("auto", (11, 7, 1)),
        ("auto:10", (4, 2, 1)),
        ("max:10", (3, 2, 1)),
        ("filter:10", (3, 2)),
    ],
)
def test_batch_rules(root, rule, sizes):
    assert stream(root, batch_size=rule).batch_sizes == sizes


@pytest.mark.parametrize(
    ("options", "expected"),
    [  # In batches of two, the systems hold 5, 3 and 2.
        ({}, [0.5, 0.3, 0.2]),
        ({"auto_prob": "prob_uniform"}, [1 / 3] * 3),
        ({"auto_prob": "prob_sys_size;0:2:4;2:3:1"}, [0.5, 0.3, 0.2]),
        ({"auto_prob": "prob_sys_size;0:1:1;1:3:3"}, [0.25, 0.45, 0.3]),
        ({"auto_prob": "prob_sys_size;1:9:1"}, [0, 0.6, 0.4]),
        ({"sys_probs": [0.1, 0, 0.9], "auto_prob": "prob_uniform"}, [0.1, 0, 0.9]),
        ({"sys_probs": [-1, 0.3, -1]}, [0.5, 0.3, 0.2]),
        ({"sys_probs": [0.9, -1, -1]}, [0.9, 0.06, 0.04]),
    ],
)
def test_probabilities(root, options, expected):
    assert_allclose(stream(root, batch_size=2, **options).probabilities, expected)


def test_systems_are_drawn_as_often_as_asked(root):
    drawn = [batch[0] // 100 for batch in numbers(stream(root, sys_probs=[0.2, 0, 0.8]), 400)]
    assert drawn.count(1) == 0
    assert abs(drawn.count(0) - 80) < 4 * np.sqrt(400 * 0.2 * 0.8)


@pytest.mark.parametrize("size", [2, "mixed:3"])
def test_any_position_gives_the_batches_of_one_long_draw(root, monkeypatch, size):
    monkeypatch.setattr(batches, "_DRAWS_PER_BLOCK", 8)
    whole = numbers(stream(root, batch_size=size), 40)
    resumed = stream(root, batch_size=size)
    for first in (23, 0, 7, 8, 9, 16, 28, 27):
        assert numbers(resumed, 12, first) == whole[first : first + 12]
    assert numbers(stream(root, seed=2, batch_size=size), 40) != whole


@pytest.mark.parametrize("size", [2, "mixed:3"])
def test_frames_are_numbered_through_the_systems_and_their_sets(root, size):
    walk = stream(root, batch_size=size)
    in_order = np.array([*range(10), *range(100, 106), *range(200, 204)])
    assert [in_order[batch].tolist() for batch in walk.draw(0, 30)] == numbers(walk, 30)
    assert walk.where(7) == f"{root}/a/set.002, frame 1"


def test_the_statistics_sample_covers_any_system_and_leaves_the_stream(root):
    options = {"batch_size": 1, "sys_probs": [0.5, 0, 0.5]}
    sampled = stream(root, **options)
    assert sorted(energies(sampled.sample(1, 12))) == sorted([[n] for n in range(100, 106)] * 2)
    list(sampled.sample(0, 7))
    assert numbers(sampled, 20) == numbers(stream(root, **options), 20)


def test_the_sample_reads_a_lone_frame_once(tmp_path):
    lone = stream(write_npy(tmp_path, with_copies([3], 7)), batch_size=2)
    first, *others = lone.sample(0, 10)
    assert first.energy.tolist() == [7, 7]
    assert [frames is first for frames in others] == [True] * 9


def test_version_1_holds_out_the_last_set(root):
    data = load({"systems": [str(root / "a"), str(root / "b")], "batch_size": 1, "numb_test": 4})
    trained, tested = numbers(data.training, 80), numbers(data.validation, 40)
    lone_set = set(range(100, 106))
    assert {n for batch in trained for n in batch} == set(range(6)) | lone_set
    assert {n for batch in tested for n in batch} == {6, 7, 8, 9} | lone_set
    assert {len(batch) for batch in tested} == {4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": [1, 1]}, "batch_size has 2 entries.* 3 systems"),
        ({"batch_size": "filter:2"}, "drops every system; the smallest has 3"),
        ({"sys_probs": [1]}, "sys_probs has 1 entries"),
        ({"sys_probs": [0.5, 0.2, 0.1]}, "adds up to 0.8"),
        ({"sys_probs": [0.7, 0.7, -1]}, "adds up to 1.4"),
        ({"auto_prob": "prob_sys_size;3:5:1"}, "range 3:5.* 0 to 2"),
    ],
)
def test_options_that_do_not_fit_the_systems(root, options, message):
    with pytest.raises(InputError, match=f"training.training_data: .*{message}"):
        stream(root, **options)


def test_missing_labels(root):
    training = {"training_data": {"systems": str(root)}}
    assert load(training, loss={"limit_pref_v": 1}).training.read(np.array([0])).virial is None
    off = {f"{end}_pref_{term}": 0 for end in ("start", "limit") for term in "ef"}
    with pytest.raises(InputError, match="the loss needs virial labels"):
        load(training, loss={**off, "limit_pref_v": 1})


def test_the_batches_of_release_0_1_0_stay(root):
    released = [[101, 100], [202, 200], [4, 1], [203, 201], [0, 3], [5], [202, 201], [6, 8]]
    assert numbers(stream(root, batch_size=2), 8) == released


def with_copies(copies, first=0):
    arrays = random_arrays(len(copies))
    return arrays | {"energy": arrays["energy"] + first, "numb_copy": np.array(copies)}


def tally(walk, count, first=0):
    return Counter(n for batch in numbers(walk, count, first) for n in batch)


@pytest.mark.parametrize("write", [write_npy, write_raw, write_hdf5])
def test_a_frame_with_nine_of_twelve_copies_makes_three_quarters_of_the_draws(tmp_path, write):
    walk = stream(write(tmp_path / "s", with_copies([9, 1, 1, 1])), batch_size=2)
    for first in (0, 6, 12):
        assert tally(walk, 6, first) == {0: 9, 1: 1, 2: 1, 3: 1}
    assert Counter(np.ravel(energies(walk.sample(0, 6)))) == {0: 9, 1: 1, 2: 1, 3: 1}


def test_copies_weigh_sets_and_validation_but_not_systems(tmp_path):
    sets = with_copies([6]), with_copies([0, 0], 1), with_copies([2, 0], 3)
    write_npy(tmp_path / "a", *sets)
    write_counted(tmp_path / "b", [5])
    section = {"systems": str(tmp_path / "a"), "batch_size": 1}
    data = load({"training_data": section, "validation_data": section})
    assert tally(data.training, 16) == tally(data.validation, 16) == {0: 12, 3: 4}
    both = stream(tmp_path, batch_size=1)
    assert both.batch_counts.tolist() == [5, 5] and both.probabilities.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("copies", "size"), [([50, 1], 8), ([4, 1], 5), ([1, 0], 1)])
def test_a_batch_is_limited_by_the_copies_and_not_by_the_stored_frames(tmp_path, copies, size):
    walk = stream(write_npy(tmp_path, with_copies(copies)), batch_size=8)
    assert {len(batch) for batch in numbers(walk, 12)} == {size}


def test_copies_too_many_to_list_are_drawn_in_proportion(tmp_path):
    walk = stream(write_npy(tmp_path, with_copies([3 * 10**13, 0, 10**13, 0])), batch_size=4)
    drawn = numbers(walk, 200)
    counts = Counter(np.ravel(drawn))
    assert set(counts) == {0, 2} and abs(counts[0] - 600) < 4 * np.sqrt(800 * 0.75 * 0.25)
    assert numbers(walk, 50, 150) == drawn[150:]


def test_a_system_without_any_copy_is_refused(tmp_path):
    with pytest.raises(InputError, match="no frame to draw: numb_copy is 0 for every one"):
        stream(write_npy(tmp_path, with_copies([0, 0])))


def test_one_warning_names_all_files_that_only_deepmd_kit_reads(tmp_path):
    extras = {stem: np.ones(4) for stem in ("fparam", "spin", "notes")}
    write_npy(tmp_path / "a", *[random_arrays() | extras] * 3)
    write_hdf5(tmp_path / "b", random_arrays() | {"hessian": np.ones(4)})
    sections = {"training_data": tmp_path / "a", "validation_data": tmp_path / "b"}
    with pytest.warns(UserWarning) as caught:
        load({key: {"systems": str(path)} for key, path in sections.items()})
    (warning,) = caught
    files = "fparam.npy, hessian.npy, spin.npy"
    assert f"over {files} in {tmp_path}/a/set.000 and 3 more" in str(warning.message)


def test_a_file_is_one_entry_of_the_lists_in_an_input(tmp_path):
    mixed_file(tmp_path / "a.xyz")
    systems = [str(tmp_path / "a.xyz"), str(write_npy(tmp_path / "b", random_arrays()))]

    def walk(**section):
        return load({"training_data": {"systems": systems, **section}}).training

    drawn = walk(batch_size=[1, 2], sys_probs=[0.7, 0.3])
    assert drawn.batch_sizes == (1, 1, 1, 1, 2)
    assert_allclose(drawn.probabilities, [0.3, 0.2, 0.1, 0.1, 0.3])
    drawn = walk(batch_size=1, auto_prob="prob_uniform")
    assert_allclose(drawn.probabilities, np.array([3, 2, 1, 1, 7]) / 14)
    with pytest.raises(InputError, match=r"each of the 2 systems found \(.*a.xyz, .*b\)"):
        walk(batch_size=[1] * 5)
    assert find_systems(systems[0])[0].type_map == ("H", "O")
    assert find_systems(systems)[0].type_map == ("O", "H")


def test_no_file_drops_out_of_a_numbered_range(tmp_path):
    (tmp_path / "a.xyz").write_text("1\nenergy=1 weight=0\nH 0 0 0\n")
    systems = [str(tmp_path / "a.xyz"), str(write_npy(tmp_path / "b", random_arrays()))]
    with pytest.raises(InputError, match=r"a\.xyz: no frame can be used, since the weight is 0"):
        load({"training_data": {"systems": systems, "auto_prob": "prob_sys_size;0:1:1"}})


def test_validation_takes_the_label_keys_of_training(tmp_path):
    (tmp_path / "a.xyz").write_text("2\nenergy=9 REF_energy=-1.5\nH 0 0 0\nO 1 0 0\n")
    section, keys = {"systems": str(tmp_path / "a.xyz")}, {"energy": ["E", "ref_energy"]}
    data = load({"training_data": section | {"label_keys": keys}, "validation_data": section})
    assert [walk.read(np.array([0])).energy[0] for walk in (data.training, data.validation)] == [
        -1.5
    ] * 2
    with pytest.raises(InputError, match=r"training_data\.label_keys.*dipole"):
        load({"training_data": section | {"label_keys": {"dipole": "mu"}}})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("weight=2", [2, 2, 2]),
        ("Config_Weight=2 config_energy_weight=3 config_forces_weight=0.25", [6, 0.5, 2]),
        ("config_stress_weight=5 config_virials_weight=0", [1, 1, 5]),
        ("energy_weight=4 config_virials_weight=3", [4, 1, 3]),
    ],
)
def test_a_mixed_batch_has_the_weights_of_each_frame(tmp_path, keys, expected):
    cell = 'Lattice="5 0 0 0 5 0 0 0 5" stress="1 1 1 0 0 0"'
    (tmp_path / "a.xyz").write_text(f"2\n{cell} energy=1 {keys}\nH 0 0 0\nO 1 0 0\n")
    systems = [str(tmp_path / "a.xyz"), str(write_npy(tmp_path / "b", random_arrays()))]
    section = {"systems": systems, "batch_size": "mixed:2"}
    walk = load({"training_data": section}, loss={"limit_pref_v": 1}).training
    assert walk.read(np.array([0, 1])).weight.tolist() == [expected, [1, 1, 1]]
