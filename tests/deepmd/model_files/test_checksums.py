"""A flipped bit in a file written here gives the same model, or an error that names the file."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import yaml

from jaxops.deepmd import DeepPot, InputError, train
from tests.deepmd.model_by_hand import random_model, write_model
from tests.deepmd.potentials import edit, rewritten, stored_tree
from tests.deepmd.test_stored_files import STORED
from tests.deepmd.training_runs import INPUT, command

NAMES = ["model.dp", "model.yaml", "model.ckpt"]


def write(path):
    if path.suffix == ".ckpt":
        shutil.copy(STORED / "format-4/model.ckpt", path)
    else:
        write_model(random_model(sel=(2,), neuron=(3,), fitting=(3,)), path.with_name("source.dp"))
        rewritten(path.with_name("source.dp"), path)
    return path.read_bytes()


def everything_in(path, capsys):
    """All that jaxops writes again when it has read the file, or None if it refuses by name."""
    copy = path.with_name("copy.ckpt" if path.suffix == ".ckpt" else "copy.dp")
    if path.suffix == ".ckpt":
        status = command(path.parent, "change-bias", path, "-b", 1, 2, "-o", copy)
    else:
        status = command(path.parent, "compress", "-i", path, "-o", copy)
    if status:
        assert status == 1 and str(path) in capsys.readouterr().err
        return None
    with h5py.File(copy) as file:
        held = [json.loads(file.attrs.get("json", "{}")) | {"time": None}]
        file.visititems(lambda _, x: held.append(x[()].tobytes()) if hasattr(x, "dtype") else None)
    copy.unlink()
    return held


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


def count_refusals(path, bits, capsys):
    """Flip each bit in turn. What is not refused must be whole."""
    content, original, refusals = path.read_bytes(), everything_in(path, capsys), 0
    assert original
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        found = everything_in(path, capsys)
        assert found in (None, original), f"bit {bit}"
        refusals += found is None
    path.write_bytes(content)
    return refusals


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_of_flipped_bits(tmp_path, capsys, name):
    content, random = write(path := tmp_path / name), np.random.default_rng(0)
    assert count_refusals(path, random.integers(8 * len(content), size=90), capsys) > 60
    checksum = content.index(b"jaxops sha256") - 2
    count_refusals(path, 8 * checksum + random.integers(8 * 80, size=40), capsys)


@pytest.mark.parametrize("name", ["model.dp", "model.yaml"])
def test_a_flipped_version_does_not_turn_the_check_off(tmp_path, capsys, name):
    content = write(path := tmp_path / name)
    digit = re.search(rb'jaxops_format"?: (2)', content).start(1)
    assert count_refusals(path, range(8 * digit, 8 * digit + 8), capsys) == 8


@pytest.mark.parametrize("name", ["model.dp", "model.ckpt"])
def test_hdf5_never_sees_a_damaged_file(tmp_path, monkeypatch, name):
    """Some flipped bits make it hang or crash."""
    path = tmp_path / name
    path.write_bytes(flipped(write(path), 8 * 100))
    monkeypatch.setattr(h5py, "File", lambda *_, **__: pytest.fail("opened"))
    monkeypatch.chdir(tmp_path)
    readers = [
        lambda x, key=key: train(INPUT, "new.dp", **{key: x}) for key in ("restart", "finetune")
    ]
    for read in (DeepPot, *readers):
        with pytest.raises(InputError, match=f"{name}.* damaged.*checksum"):
            read(shutil.copy(path, tmp_path / f"old {name}"))


def test_a_model_edited_with_h5py_opens(tmp_path):
    write(path := tmp_path / "model.dp")
    edit(path, "model.type_map", ["Si"])
    assert DeepPot(path).get_type_map() == ["Si"]

    write(path)
    with h5py.File(path, "r+") as file:  # In place, so that the file does not grow.
        (bias,) = [array for array in file.values() if array.shape == (1, 1)]
        bias[...] = -7.0
    fitting = stored_tree(rewritten(path, tmp_path / "copy.dp"))["model"]["fitting"]
    assert fitting["@variables"]["bias_atom_e"].tolist() == [[-7.0]]


def test_an_edited_yaml_model_opens_without_its_first_line(tmp_path):
    content = write(path := tmp_path / "model.yaml")
    edited = content.replace(b"rcut: 3.5", b"rcut: 3.25")
    path.write_bytes(edited)
    with pytest.raises(InputError, match="delete the line that begins '# jaxops sha256'"):
        DeepPot(path)
    for text in (edited.split(b"\n", 1)[1], yaml.safe_dump(yaml.safe_load(edited)).encode()):
        path.write_bytes(text)
        assert DeepPot(path).get_rcut() == 3.25
