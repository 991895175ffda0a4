import gzip
import os
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxops.deepmd._data import find_systems, system_groups
from jaxops.deepmd._data.frames import ALL_LABELS
from jaxops.deepmd._errors import InputError
from tests.deepmd.data_files import mixed_file, random_arrays, write_hdf5, write_npy, write_raw


def read_all(path, type_map=None):
    systems = find_systems(path, type_map, labels=ALL_LABELS)
    return [frames for system in systems for frames in system.chunks()]


def assert_holds(frames, arrays, rows=slice(None)):
    for stem, values in arrays.items():
        assert_array_equal(getattr(frames, stem).ravel(), values[rows].ravel(), strict=True)


@pytest.mark.parametrize(
    ("location", "sources"),
    [
        ("raw", "a"),
        ("npy", "a"),
        ("system.hdf5", "a"),
        ("multi.hdf5", "ab"),
        ("multi.hdf5#/H4O0C2", "b"),
        ("multi.hdf5#H3O2C1/", "a"),
        ("mixed", "ab"),
        ("nopbc", "c"),
    ],
)
def test_each_format_gives_dpdatas_source_arrays(shared, location, sources):
    expected = np.load(shared / "deepmd/formats/expected.npz")
    type_map = ["C", "N", "H", "O"]
    chunks = read_all(f"{shared}/deepmd/formats/{location}", type_map)
    for field in ("coord", "box", "energy", "force", "virial"):
        if f"{sources[0]}_{field}" not in expected:
            assert all(getattr(frames, field) is None for frames in chunks)
            continue
        found = np.concatenate([getattr(frames, field) for frames in chunks])
        assert found.dtype == np.float64
        assert_allclose(found, np.concatenate([expected[f"{s}_{field}"] for s in sources]), 1e-15)
    elements = [
        expected["type_map"][expected[f"{s}_atype"]]
        for s in sources
        for _ in expected[f"{s}_energy"]
    ]
    assert_array_equal(np.array(type_map)[np.concatenate([f.atype for f in chunks])], elements)


@pytest.mark.parametrize(
    "write",
    [
        write_npy,
        write_raw,
        write_hdf5,
        lambda path, arrays: write_hdf5(path, arrays, compression="gzip"),
        lambda path, arrays: write_hdf5(path, arrays, dtype=">f8"),
        lambda path, arrays: write_npy(path, {k: np.asfortranarray(v) for k, v in arrays.items()}),
    ],
)
def test_frames_come_in_the_order_asked_for(tmp_path, write):
    arrays = random_arrays(6)
    (system,) = find_systems(write(tmp_path / "données #1", arrays))
    for index in ([4, 0, 3], [2, 1], [5], [2, 0, 2, 0]):
        assert_holds(system.read(0, np.array(index)), arrays, index)


@pytest.mark.parametrize("write", [write_npy, write_hdf5])
def test_a_lone_frame_needs_no_frame_axis(tmp_path, write):
    arrays = random_arrays(1)
    shapes = {"coord": (3, 3), "box": (3, 3), "energy": (), "force": (9,)}
    (frames,) = read_all(
        write(tmp_path / "s", {k: v.reshape(shapes[k]) for k, v in arrays.items()})
    )
    assert frames.coord.shape == (1, 3, 3)
    assert_holds(frames, arrays)


@pytest.mark.parametrize("write", [write_npy, write_raw, write_hdf5])
@pytest.mark.parametrize(
    "shapes",
    [
        {"force": (-1, 3), "atom_ener": (-1, 1), "virial": (-1, 3), "energy": (1, -1)},
        {"force": -1, "atom_ener": -1, "virial": -1},
        {"coord": (-1, 3), "box": (-1, 3)},
        {"force": (1, -1), "atom_ener": (1, -1), "virial": (1, -1), "box": (1, -1)},
    ],
)
def test_flat_arrays(tmp_path, write, shapes):
    arrays = random_arrays(4, natoms=5) | {"virial": np.arange(36.0).reshape(4, 9)}
    stored = arrays | {"atom_ener": np.arange(20.0).reshape(4, 5)}
    flat = {stem: stored[stem].reshape(shape) for stem, shape in shapes.items()}
    (system,) = find_systems(write(tmp_path / "s", stored | flat, types=[0] * 5))
    frames = system.read(0, np.array([3, 0, 2]))
    assert system.nframes == 4
    assert_holds(frames, arrays | {"atom_energy": stored["atom_ener"]}, [3, 0, 2])


@pytest.mark.parametrize(
    "names",
    [*("['O', 'H']", '[\n  "O",\n  "H"\n]', "['O' 'H']", "type_map = ('O','H')", "'O', 'H'")],
)
def test_types_typed_as_python_lists(tmp_path, names):
    (write_npy(tmp_path, random_arrays(1)) / "type_map.raw").write_text(names)
    (tmp_path / "type.raw").write_text("[0, 1, 1]\n")
    assert find_systems(tmp_path)[0].type_map == ("O", "H")
    assert read_all(tmp_path, ["H", "O"])[0].atype.tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("separator", [",", " "])
def test_pandas_headers_on_every_file_never_pass_for_a_frame(tmp_path, separator):
    (write_raw(tmp_path, {}) / "nopbc").touch()
    for stem in ("coord", "energy", "force"):
        table = random_arrays()[stem].reshape(4, -1)
        header = separator.join(map(str, range(table.shape[1])))
        np.savetxt(tmp_path / f"{stem}.raw", table, "%.8f", separator, header=header, comments="")
    with pytest.raises(InputError, match=r"coord\.raw, line 1: .* pandas' header"):
        read_all(tmp_path)


def test_numbers_typed_by_hand_are_neither_a_header_nor_cut_short(tmp_path):
    write_raw(tmp_path, random_arrays(3))
    (tmp_path / "energy.raw").write_text("0\n1.25\n2.5")
    (tmp_path / "force.raw").write_text("0 1 2 3 4 5 6 7 8\n" * 3)
    (tmp_path / "numb_copy.raw").write_text(f"1.{'0' * 5000}\n1\n1")
    (frames,) = read_all(tmp_path)
    assert frames.energy.tolist() == [0, 1.25, 2.5]
    assert frames.force[0].ravel().tolist() == list(range(9))


@pytest.mark.parametrize("stem", ["energy", "force"])
@pytest.mark.parametrize("form", ["%.18e", "%.8f"])
def test_text_cut_anywhere_in_its_last_number_is_refused(tmp_path, stem, form):
    path = write_raw(tmp_path, random_arrays()) / f"{stem}.raw"
    np.savetxt(path, random_arrays()[stem], form)
    text = path.read_text().rstrip()
    for lost in range(1, len(text.split()[-1])):
        path.write_text(text[:-lost])
        with pytest.raises(InputError, match=f"{stem}.raw, line 4: the file seems cut short"):
            read_all(tmp_path)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff\n" + text.replace("\n", "\n \n,,\n"),
        lambda text: "# énergies, in eV\n" + text.replace("\n", " # ok\n"),
        lambda text: text.replace(" ", ",").rstrip(),
        lambda text: text.replace(" ", "; ").replace("\n", ";\n"),
        lambda text: "  " + text.replace(" ", "\t").replace("e", "D"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").replace("O", "o"),
    ],
)
def test_text_as_people_save_it(tmp_path, resave):
    arrays = random_arrays()
    for path in write_raw(tmp_path, arrays).iterdir():
        path.write_bytes(resave(path.read_text()).encode())
    (frames,) = read_all(tmp_path, ["H", "O"])
    assert_holds(frames, arrays)
    assert_array_equal(frames.atype, [[1, 0, 0]] * 4)


def test_chunks_respect_sets_and_the_limit(tmp_path, monkeypatch):
    without_forces = random_arrays(3)
    del without_forces["force"]
    write_npy(tmp_path, random_arrays(3), random_arrays(0), without_forces)
    monkeypatch.setattr("jaxops.deepmd._data.frames._ATOMS_PER_CHUNK", 6)
    (system,) = find_systems(tmp_path)
    chunks = list(system.chunks(limit=4))
    assert [frames.energy.tolist() for frames in chunks] == [[0, 1], [2], [0]]
    assert [frames.force is None for frames in chunks] == [False, False, True]
    assert chunks[1].where(0) == f"{tmp_path}/set.000, frame 2"


def test_search_is_recursive_in_name_order_and_survives_links(tmp_path):
    for name in ("all/b", "all/a/deep", "all/a", "all/.backup/a", "elsewhere"):
        write_npy(tmp_path / name, random_arrays(1))
    (tmp_path / "all/c").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "all/a/up").symlink_to(tmp_path / "all")
    with pytest.warns(UserWarning, match="listed 2 times"):
        found = find_systems([tmp_path / "elsewhere", tmp_path / "all"])
    names = [str(Path(system.name).relative_to(tmp_path)) for system in found]
    assert names == ["elsewhere", "all/a", "all/a/deep", "all/b", "all/c"]


def test_nopbc_in_hdf5_overrides_the_box(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", random_arrays(), group="open")
    with h5py.File(path, "a") as file:
        file["open/nopbc"] = True
    assert read_all(path)[0].box is None


def test_hdf5_links_into_other_files_and_to_nothing(tmp_path):
    arrays = random_arrays()
    write_hdf5(tmp_path / "other.h5", arrays, group="water")
    path = write_hdf5(tmp_path / "a.h5", {k: arrays[k] for k in ("coord", "box")}, group="own")
    with h5py.File(path, "a") as file:
        file["linked"] = h5py.ExternalLink("other.h5", "/water")
        for name in ("set.000/energy.npy", "set.000/force.npy"):
            file[f"own/{name}"] = h5py.ExternalLink("other.h5", f"/water/{name}")
        file["gone"] = h5py.SoftLink("/nowhere")
    linked, own = read_all(path)
    assert_holds(linked, arrays)
    assert_holds(own, arrays)
    with h5py.File(path, "a") as file:
        file["own/set.000/virial.npy"] = h5py.SoftLink("/nowhere")
    with pytest.raises(InputError, match=r"virial\.npy: it is a broken link"):
        read_all(path)


def test_padding_atoms_are_cleared(tmp_path):
    arrays = random_arrays(2) | {"real_atom_types": np.array([[1, 0, -1], [0, 0, 1]])}
    arrays["atom_ener"] = np.ones((2, 3))
    arrays["coord"][0, 6:] = np.nan
    (frames,) = read_all(write_npy(tmp_path, arrays, types=(0, 0, 0)), ["H", "O"])
    assert_array_equal(frames.atype, [[0, 1, -1], [1, 1, 0]])
    assert_array_equal(frames.atom_energy, [[1, 1, 0], [1, 1, 1]])
    assert not frames.coord[0, 2].any() and not frames.force[0, 2].any()


@pytest.mark.parametrize("write", [write_npy, write_raw, write_hdf5])
@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("nframes", [1, 3])
def test_atom_weights_may_be_repeated_for_each_component(tmp_path, write, repeats, nframes):
    weights = np.arange(3.0 * nframes).reshape(nframes, 3)
    arrays = random_arrays(nframes) | {"atom_pref": weights.repeat(repeats, axis=1)}
    (system,) = find_systems(write(tmp_path / "s", arrays), labels={"atom_pref"})
    assert "atom_pref" in system.labels
    assert_array_equal(
        system.read(0, np.arange(nframes)[::-1]).atom_pref, weights[::-1], strict=True
    )


@pytest.mark.parametrize("write", [write_npy, write_raw, write_hdf5])
@pytest.mark.parametrize("count", [1, 2])
def test_the_parameters_of_all_frames_may_share_a_row(tmp_path, write, count):
    aparam = np.arange(12.0 * count).reshape(4, 3, count)
    rows = {"aparam": aparam.reshape(1, -1), "fparam": aparam[:, 0].reshape(1, -1)}
    (system,) = find_systems(write(tmp_path / "s", random_arrays() | rows), labels=rows)
    assert_holds(
        system.read(0, np.array([2, 1])), {"aparam": aparam, "fparam": aparam[:, 0]}, [2, 1]
    )


def test_type_maps(tmp_path):
    def system(name, **types):
        return write_npy(tmp_path / name, random_arrays(1), **types)

    unnamed = system("unnamed", names=None)
    water = system("water", names=("O", "H", "Xe"))
    swapped = system("swapped", names=("H", "O"))
    assert read_all(unnamed, ["H", "O"])[0].atype.tolist() == [[0, 1, 1]]
    assert read_all(water, ["H", "O"])[0].atype.tolist() == [[1, 0, 0]]  # No atom is Xe.
    assert find_systems([unnamed, water])[0].type_map == ("O", "H", "Xe")
    assert find_systems(unnamed, ntypes=3)[0].type_map == ("Type_0", "Type_1", "Type_2")
    with pytest.raises(InputError, match=r"swapped numbers its types.*give a type_map"):
        find_systems([water, swapped])
    with pytest.raises(InputError, match=r"water/type.raw: atom 1 is H .* \['O', 'C'\]"):
        find_systems(water, ["O", "C"])
    with pytest.raises(InputError, match=r"unnamed/type.raw: atom 1 has type 1"):
        find_systems(unnamed, ["O"])


def with_value(stem, position, value):
    values = random_arrays()[stem]
    values[position] = value
    return {stem: values}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_value("coord", (2, 4), np.nan), "coord.npy, frame 2, atom 1: nan"),
        (with_value("force", (3, [0, 8]), np.inf), "force.npy, frame 3, atoms 0, 2: inf"),
        (with_value("energy", 1, np.nan), "energy.npy, frame 1: nan"),
        ({"coord": np.ones((4, 12))}, r"coord.npy: its shape is \(4, 12\).* 9 for the 3 atoms"),
        ({"force": np.ones((9, 4))}, r"force.npy: its shape is \(9, 4\)"),
        ({"force": None, "forces": np.ones((4, 9))}, "forces.npy: rename it to force.npy"),
        ({"energy": None, "energies": np.ones(4)}, "energies.npy: rename it to energy.npy"),
        ({"atom_energy": np.ones((4, 3))}, "atom_energy.npy: rename it to atom_ener.npy"),
        ({"real_atom_type": np.ones((4, 3))}, "rename it to real_atom_types.npy"),
        ({"virial": np.ones((4, 6))}, r"virial.npy: its shape is \(4, 6\)"),
        ({"energy": np.ones(3)}, "energy.npy has 3 frames, but .*coord.npy has 4"),
        ({"energy": np.array(list("abcd"))}, "energy.npy: holds <U1 values"),
        ({"energy": np.array([None] * 4)}, "energy.npy: holds object values"),
        ({"atom_pref": -np.eye(4, 3, -1)}, "atom_pref.npy, frame 1, atom 0: -1.0 is not .* from 0"),
        ({"atom_pref": np.eye(4, 9)}, r"atom 0: \[1. 0. 0.\], but an atom has one weight"),
        ({"force": np.ones((11, 3))}, r"force.npy: its shape is \(11, 3\)"),
        ({"force": np.ones((3, 12))}, r"force.npy: its shape is \(3, 12\)"),
        ({"force": np.ones((15, 3))}, "force.npy has 5 frames, but"),
        ({"numb_copy": [1, -1, 1, 1]}, "numb_copy.npy, frame 1: -1 is not a whole number from 0"),
        ({"numb_copy": [1, 1, 0.5, 1]}, "numb_copy.npy, frame 2: 0.5 is not a whole"),
        ({"numb_copy": [np.nan, 1, 1, 1]}, "numb_copy.npy, frame 0: nan is not a whole"),
        ({"numb_copy": [2**62] * 4}, r"numb_copy.npy: it adds up to .* limit of 1e\+15"),
        ({"numb_copy": [1, 1]}, "numb_copy.npy has 2 frames"),
        ({"box": None}, "box.npy is missing.*nopbc"),
        ({"real_atom_types": np.full((4, 3), 2)}, "types.npy, frame 0: atom 0 has type 2"),
        ({"real_atom_types": np.full((4, 3), -1)}, "frame 0: every atom is padding"),
    ],
)
def test_faulty_arrays(tmp_path, changes, message):
    arrays = {k: v for k, v in (random_arrays() | changes).items() if v is not None}
    with pytest.raises(InputError, match=f"set.000/.*{message}"):
        read_all(write_npy(tmp_path, arrays))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("energy.raw", "Energies\n1\n2\n3\n4", "energy.raw, line 1: 'Energies' is not a number"),
        ("energy.raw", "1\n2\n\n3 4\n5", "energy.raw, line 4: 2 numbers, but line 1 has 1"),
        ("energy.raw", "1,5\n2,5\n3,5\n4,5", "decimals take a point"),
        ("energy.raw", "1\n2,5\n3\n4", "decimals take a point"),
        ("energy.raw", "", "energy.raw has 0 frames"),
        ("energy.raw", f"1\n{'7' * 5000}\n3\n4", "frame 1: inf is not a finite number"),
        ("energy.raw", "1\n-1D999\n3\n4", "frame 1: -inf is not a finite number"),
        ("energy.raw", "1\n\N{MINUS SIGN}2\n3\n4", "line 2: .* Numbers must be ASCII"),
        ("energy.raw", "1\n2\n3\n4\n\x1a", "line 5: .* is not a number"),
        ("energy.raw", "1\n-inf\n3\n4", "frame 1: -inf is not a finite number"),
        ("energy.raw", "1\n#DIV/0!\n3\n4", "line 2: '#DIV/0!' is not a number"),
        ("energy.raw", "0\n1.5\n2.5\n3.5\n4.5", "has 5 frames.*if line 1 is pandas' column"),
        (
            "energy.raw",
            ",0\n0,1.5\n1,2.5\n2,3.5\n3,4.5",
            "line 2: 2 numbers.* no cell may be empty",
        ),
        ("force.raw", "1,,1,1,1,1,1,1,1\n" * 4, "no cell may be empty"),
        ("type_map.raw", "0\nO\nH", "type_map.raw: it starts with 0, as pandas' header"),
        ("type_map.raw", "{'O': 0, 'H': 1}", "type_map.raw: it starts with {, as a Python dict"),
        ("type_map.raw", "{'O', 'H'}", "type_map.raw: it starts with {, as a Python dict or set"),
        ("type.raw", "0\n0\n1\n1", "4 atoms in type.raw .if that starts with pandas' header"),
        ("type.raw", "7" * 5000, "type.raw: atom 0 has type inf"),
        ("type.raw", "O H H", "type.raw: 'O' is not a number"),
        ("type.raw", "0 -1 1", "type.raw: atom 1 has type -1"),
        ("type.raw", "0 0.5 1", "type.raw: atom 1 has type 0.5"),
        ("type.raw", "1 2 2", "type.raw: atom 1 has type 2, but type_map.raw names"),
        ("type.raw", "\n", "type.raw: the file is empty"),
        ("type_map.raw", "", "type_map.raw: the file is empty"),
        ("type_map.raw", "O H H", "a name for each of the 3 atoms"),
        ("type.raw", "0 1", "for the 2 atoms in type.raw$"),
        ("no_pbc", "", "rename it to nopbc"),
        ("nopbc.txt", "", "rename it to nopbc"),
        ("VIRIAL.RAW", "", "rename it to virial.raw"),
    ],
    ids=lambda text: text[:30],
)
def test_faulty_text(tmp_path, file, text, message):
    (write_raw(tmp_path, random_arrays()) / file).write_text(text)
    with pytest.raises(InputError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize(
    "name", ["type_map.txt", "type_map", "typemap.raw", "Type-Map.raw", "set.000/type_map.raw"]
)
def test_a_misnamed_or_misplaced_type_map_never_gives_other_elements(tmp_path, name):
    (write_npy(tmp_path, random_arrays()) / "type_map.raw").rename(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: (rename it to type_map.raw|move it up)"):
        read_all(tmp_path, ["H", "O"])


@pytest.mark.filterwarnings("error")
def test_files_that_were_set_aside_on_purpose_are_let_be(tmp_path):
    write_npy(tmp_path, random_arrays())
    for name in ("virial.npy.bak", "_virial.npy", "virial_old.npy", "virial.png", "virial.txt"):
        (tmp_path / "set.000" / name).touch()
    for name in ("set.001.tar.gz", "nopbc.off", "types.txt", "settings"):
        (tmp_path / name).touch()
    (frames,) = read_all(tmp_path)
    assert frames.virial is None and frames.box is not None


def test_a_misnamed_type_file_counts_only_beside_frames(tmp_path):
    write_npy(tmp_path / "system", random_arrays())
    (tmp_path / "types.raw").write_text("0 1 1")
    assert len(read_all(tmp_path)) == 1
    (tmp_path / "system/type.raw").rename(tmp_path / "system/types.raw")
    (tmp_path / "system/set.000").rename(tmp_path / "system/set_000")
    with pytest.raises(InputError, match=r"system/types\.raw: rename it to type\.raw"):
        read_all(tmp_path)


def test_each_atom_may_have_its_own_index_under_a_shared_name(tmp_path):
    write_npy(tmp_path, random_arrays(), types=(0, 1, 2), names=("O", "H", "H"))
    (frames,) = read_all(tmp_path, ["H", "O"])
    assert frames.atype[0].tolist() == [1, 0, 0]


def test_whatever_looks_like_data_and_is_passed_over_is_named(tmp_path, caplog):
    for name in ("a", "b"):
        write_npy(tmp_path / name, *[random_arrays()] * 3, names=None)
    (tmp_path / "a/set.001").rename(tmp_path / "a/set_001")
    (tmp_path / "a/set.003").symlink_to(tmp_path / "unmounted")
    (tmp_path / "b/type.raw").unlink()
    with pytest.warns(UserWarning) as caught, caplog.at_level("INFO", "jaxops.deepmd"):
        find_systems(tmp_path, ["O", "H"])
    names = [str(warning.message).partition(" is passed over")[0] for warning in caught]
    assert names == [str(tmp_path / name) for name in ("a/set.003", "a/set_001", "b")]
    assert caplog.messages == [f"no type_map.raw in {tmp_path / 'a'}; taking 0=O, 1=H"]


@pytest.mark.parametrize("file", ["virial.raw", "virial.npy", "set.000/virial.raw"])
def test_a_label_in_the_wrong_place_is_named(tmp_path, file):
    (write_npy(tmp_path, random_arrays()) / file).touch()
    (tmp_path / "force.raw").touch()  # What the set was made from.
    with pytest.warns(UserWarning, match=f"{file} is passed over: .* needs virial.npy") as caught:
        find_systems(tmp_path)
    assert len(caught) == 1


def test_a_system_that_is_listed_twice_is_named(tmp_path):
    water = write_npy(tmp_path / "all/water", random_arrays())
    (tmp_path / "link").symlink_to(water)
    archive = write_hdf5(tmp_path / "a.h5", random_arrays(), group="a")
    write_hdf5(archive, random_arrays(), group="b")
    for paths, message in (
        ([tmp_path / "all", water], "all/water is listed 2 times"),
        ([water, tmp_path / "link"], "all/water = .*link is listed 2 times"),
        ([archive, f"{archive}#b"], "a.h5#/b is listed 2 times, so it counts that often$"),
    ):
        with pytest.warns(UserWarning, match=message) as caught:
            find_systems(paths)
        assert len(caught) == 1


def test_lmdb_is_named(tmp_path):
    (tmp_path / "water.lmdb").mkdir()
    for name in ("water.lmdb/data.mdb", "water.lmdb/lock.mdb", "ice.lmdb"):
        (tmp_path / name).write_bytes(bytes(64))
    for name in ("water.lmdb", "water.lmdb/data.mdb", "ice.lmdb"):
        with pytest.raises(InputError, match=f"{name}: it is an LMDB data set.*dpdata"):
            find_systems(tmp_path / name)
    write_npy(tmp_path / "steam", random_arrays())
    with pytest.warns(UserWarning, match="is passed over: it is an LMDB") as caught:
        assert len(find_systems(tmp_path)) == 1
    assert len(caught) == 2


def test_components_before_atoms_are_refused(tmp_path):
    arrays = random_arrays(natoms=5) | {"force": np.ones((4, 3, 5))}
    with pytest.raises(InputError, match=r"force.npy: its shape is \(4, 3, 5\), .* swap"):
        read_all(write_npy(tmp_path, arrays, types=[0] * 5))


@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_truncated_files(tmp_path, kept):
    folder = write_npy(tmp_path / "s", random_arrays())
    (opened_earlier,) = find_systems(folder)
    archive = write_hdf5(tmp_path / "s.h5", random_arrays())
    for location, file in ((folder, folder / "set.000/force.npy"), (archive, archive)):
        os.truncate(file, int(kept * file.stat().st_size))
        with pytest.raises(InputError, match=file.name):
            read_all(location)
    with pytest.raises(InputError, match=r"force\.npy"):
        list(opened_earlier.chunks())


def test_locations_without_data(tmp_path):
    write_hdf5(tmp_path / "a.h5", random_arrays(), group="water")
    write_npy(tmp_path / "types_only")
    write_npy(tmp_path / "no_frames", random_arrays(0))
    (tmp_path / "empty").mkdir()
    for location, message in {
        "absent": "no such folder",
        "empty": "no system found",
        "types_only": r"no set\.\* and no coord.raw",
        "types_only/type.raw": "name the folder",
        "no_frames": "no frames",
        "a.h5#/ice": r"no group /ice.*\['water'\]",
    }.items():
        with pytest.raises(InputError, match=message):
            find_systems(f"{tmp_path}/{location}")


@pytest.mark.parametrize("write", [write_npy, write_raw, write_hdf5])
def test_data_stays_on_disk_and_no_file_stays_open(tmp_path, write):
    arrays = random_arrays(400, 100)
    path = write(tmp_path / "s", arrays, types=[0] * 100)
    tracemalloc.start()
    try:
        (system,) = find_systems(path)
        frames = system.read(0, np.array([399, 7]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_holds(frames, arrays, [399, 7])
    assert peak < arrays["coord"].nbytes / 4
    assert not any(link.resolve().is_relative_to(tmp_path) for link in Path("/dev/fd").iterdir())


@pytest.mark.parametrize("name", ["a@1.extxyz", "OUTCAR.xyz.gz", "mysql.traj", "a.db"])
def test_frames_of_any_kind_share_a_file_and_keep_their_order(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    plain = tmp_path / ("plain.xyz" if "xyz" in name else f"plain.{name.partition('.')[2]}")
    images = mixed_file(plain)
    content = plain.read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    systems = find_systems(name, ["H", "O"])
    assert [system.name.removeprefix(name) for system in systems] == [
        *(" (3 atoms)", " (2 atoms)", " (3 atoms, no cell)", " (3 atoms, no force)")
    ]
    assert systems[1].read(0, np.array([1, 0])).where(0) == f"{name} (2 atoms), frame 4"
    (group,) = system_groups(systems)
    assert [frames.index.tolist() for frames in group.chunks(3)] == [[0], [1], [2]]
    for number, (frames, atoms) in enumerate(zip(group.chunks(), images, strict=True)):
        assert frames.energy.tolist() == frames.index.tolist() == [number]
        assert_array_equal(frames.atype[0], atoms.numbers == 8)
        assert_allclose(frames.coord[0], atoms.positions, atol=1e-8)
        assert (frames.box is None, frames.force is None) == (number == 3, number == 5)
    chosen = [f.energy.tolist() for f in group.shuffled_chunks(np.random.RandomState(0), 3)]
    assert sorted(np.concatenate(chosen)) == sorted(np.random.RandomState(0).permutation(7)[:3])


def test_only_lammps_files_state_time_steps(tmp_path):
    dump = "ITEM: TIMESTEP\n{}\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n" + "0 5\n" * 3
    dump += "ITEM: ATOMS type x y z\n1 0 0 0\n"
    for name, text in (("a.dump", dump), ("a.xyz", "1\nTimestep={}\nH 0 0 0\n")):
        (tmp_path / name).write_text(text.format(5000) + text.format(2**40 + 1))
        assert read_all(tmp_path / name)[0].step.tolist() == [5000, 2**40 + 1]
    (tmp_path / "a.xyz").write_text("1\ntimestep=2\nH 0 0 0\n")
    assert read_all(tmp_path / "a.xyz")[0].step is None
