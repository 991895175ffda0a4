"""Counting neighbours, and refusing the geometry that cannot be evaluated."""

import re

import numpy as np
import pytest

from jaxops.deepmd import InputError
from tests.deepmd.data_files import random_arrays, write_npy
from tests.deepmd.model_by_hand import random_model
from tests.deepmd.potentials import load
from tests.deepmd.training_runs import command


def counted(capsys, folder, rcut, *options):
    """The least distance, or None, and the most neighbours."""
    assert command(folder, "neighbor-stat", "-s", ".", "-r", rcut, *options) == 0
    found = re.search(r"dist: ([\d.]*).*\nmax_nbor_size: \[(.*)\]", capsys.readouterr().out)
    return float(found[1]) if found[1] else None, [int(count) for count in found[2].split(",")]


@pytest.mark.slow
def test_water_has_deepmd_kits_neighbour_counts(shared, tmp_path, capsys):
    for name in ("data_0", "data_1", "data_2"):
        (tmp_path / name).symlink_to(shared / "deepmd/water" / name)
    assert counted(capsys, tmp_path, 6)[1] == [38, 72]


@pytest.mark.parametrize("box", [None, 1e6, 60.0])
def test_a_large_lattice(tmp_path, capsys, box):
    arrays = {"coord": 2.0 * np.indices((30, 30, 30)).reshape(3, -1).T.reshape(1, -1)}
    write_npy(tmp_path, arrays | ({"box": [box * np.eye(3)]} if box else {}), types=[0] * 30**3)
    if not box:
        (tmp_path / "nopbc").touch()
    assert counted(capsys, tmp_path, 3) == (2, [6 + 12, 0])


def test_a_pair_exactly_at_the_cutoff_is_none(tmp_path, capsys):
    write_npy(tmp_path, {"coord": [[0, 0, 0, 0, 0, 2.0]], "box": [9 * np.eye(3)]}, types=(0, 0))
    assert counted(capsys, tmp_path, 2) == (None, [0, 0])


@pytest.fixture(scope="module")
def pot(tmp_path_factory):
    pot = load(random_model(), tmp_path_factory.mktemp("model"))
    pot.eval(np.eye(3), None, [0, 1, 2])  # From then on it is the device that finds a fault.
    return pot


@pytest.mark.parametrize(
    ("field", "position", "value", "message"),
    [
        ("coords", 2, [0, np.nan, 0], r", atom 2: the coordinates \[0.0, nan, 0.0\]"),
        ("coords", 0, [1e300, 0, 0], ", atom 0: the coordinates"),
        ("coords", 0, [2e9, 0, 0], ", atom 0: the coordinates"),
        ("coords", 0, [3, 3, 3], r": atoms 0 and 2 coincide \("),
        ("coords", 2, [7 + 1e-6, -3, 2], ": atoms 1 and 2 coincide through the periodic boundary"),
        ("cells", ..., 0, ": the cell .* is singular"),
        ("cells", 2, [5, 5, 0], ": the cell .* is singular"),
        ("cells", 2, [0, 0, np.nan], ": the cell .* must be finite"),
        ("cells", 2, [0, 0, 1e-4], ": the cell .* is too thin.* 32768 periodic images"),
    ],
)
def test_a_fault_names_the_frame_and_the_atoms(pot, field, position, value, message):
    arrays = {
        "coords": np.tile([[1.0], [2.0], [3.0]], (200, 1, 3)),
        "cells": np.tile(5 * np.eye(3), (200, 1, 1)),
    }
    arrays[field][170, position] = value
    with pytest.raises(InputError, match=f"^frame 170{message}"):
        pot.eval(**arrays, atom_types=[0, 1, 1])


@pytest.mark.parametrize(
    ("spacing", "box", "message"),
    [(0, None, "coincide"), (0.01, None, "100000 neighbours"), (0.01, 1, "too small for its")],
)
@pytest.mark.slow
def test_a_heap_of_atoms_is_refused_without_comparing_all_pairs(tmp_path, spacing, box, message):
    coord = spacing * np.indices((50, 50, 50), float).reshape(3, -1).T
    with pytest.raises(InputError, match=message):
        load(random_model(), tmp_path).eval(coord, box and np.eye(3), np.zeros(50**3, int))


def test_a_cutoff_of_60_on_water_is_refused_before_any_counting(shared, capsys):
    assert command(shared / "deepmd/water", "neighbor-stat", "-s", "data_0", "-r", 60) == 1
    assert re.search("rcut is 60 Å, .*data_0 about 90,000 neighbours", capsys.readouterr().err)


@pytest.mark.slow
def test_such_a_cutoff_on_little_data_is_only_a_warning(tmp_path, capsys):
    assert command(write_npy(tmp_path, random_arrays(1)), "neighbor-stat", "-s", ".", "-r", 60) == 0
    out, err = capsys.readouterr()
    assert re.search("warning: rcut is 60 Å, .* about 22,000 neighbours", err)
    counts = re.search(r"max_nbor_size: \[(\d+), (\d+)", out).groups()
    assert sum(map(int, counts)) == pytest.approx(3 / 125 * 904_779, rel=0.02)
