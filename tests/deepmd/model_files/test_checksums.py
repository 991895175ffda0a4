"""A flipped bit in a file written here gives the same model, or an error that names the file."""

import re

import h5py
import numpy as np
import pytest
import yaml

from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd._files.checkpoint import Checkpoint, read_checkpoint, save_checkpoint
from jaxops.deepmd._files.containers import read_model, write_model
from jaxops.deepmd._training.origin import read_model_or_checkpoint
from tests.deepmd.model_by_hand import random_model, with_parts
from tests.deepmd.potentials import edit
from tests.deepmd.training_runs import flat

NAMES = ["model.dp", "model.yaml", "model.ckpt"]


@pytest.fixture(scope="module")
def model():
    return random_model(sel=(2,), neuron=(3,), fitting=(3,))


def write(model, path):
    if path.suffix == ".ckpt":
        save_checkpoint(Checkpoint(0, model, model.params, model.params, None, {}), path, keep=1)
    else:
        write_model(model, path)
    return path.read_bytes()


def everything_in(path):
    held = read_checkpoint(path) if path.suffix == ".ckpt" else read_model(path)
    model, rest = getattr(held, "model", held), []
    if held is not model:
        rest = [held.step, held.settings, flat((held.first_moment, held.second_moment)).tolist()]
    arrays = flat((model.params, model.statistics)).tolist()
    return model.architecture, arrays, model.min_nbor_dist, model.model_def_script, rest


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


def count_refusals(path, bits):
    """Flip each bit in turn. What is not refused must be whole."""
    content, original, refusals = path.read_bytes(), everything_in(path), 0
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        try:
            assert everything_in(path) == original, f"bit {bit}"
        except InputError as error:
            assert str(path) in str(error)
            refusals += 1
    path.write_bytes(content)
    return refusals


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_of_flipped_bits(model, tmp_path, name):
    content, random = write(model, path := tmp_path / name), np.random.default_rng(0)
    assert count_refusals(path, random.integers(8 * len(content), size=150)) > 100
    checksum = content.index(b"jaxops sha256") - 2
    count_refusals(path, 8 * checksum + random.integers(8 * 80, size=60))


@pytest.mark.parametrize("name", ["model.dp", "model.yaml"])
def test_a_flipped_version_does_not_turn_the_check_off(model, tmp_path, name):
    content = write(model, path := tmp_path / name)
    digit = re.search(rb'jaxops_format"?: (2)', content).start(1)
    assert count_refusals(path, range(8 * digit, 8 * digit + 8)) == 8


@pytest.mark.parametrize("name", ["model.dp", "model.ckpt"])
def test_hdf5_never_sees_a_damaged_file(model, tmp_path, monkeypatch, name):
    """Some flipped bits make it hang or crash."""
    path = tmp_path / name
    path.write_bytes(flipped(write(model, path), 8 * 100))
    monkeypatch.setattr(h5py, "File", lambda *_, **__: pytest.fail("opened"))
    for read in (DeepPot, read_checkpoint, read_model_or_checkpoint):
        with pytest.raises(InputError, match=f"{name}.* damaged.*checksum"):
            read(path)


def test_a_model_edited_with_h5py_opens(model, tmp_path):
    write(model, path := tmp_path / "model.dp")
    edit(path, "model.type_map", ["Si"])
    assert DeepPot(path).get_type_map() == ["Si"]

    write(model, path)
    with h5py.File(path, "r+") as file:  # In place, so that the file does not grow.
        (bias,) = [array for array in file.values() if array.shape == (1, 1)]
        bias[...] = -7.0
    assert read_model(path).bias.tolist() == [-7.0]


def test_an_edited_yaml_model_opens_without_its_first_line(model, tmp_path):
    content = write(model, path := tmp_path / "model.yaml")
    edited = content.replace(b"rcut: 3.5", b"rcut: 3.25")
    path.write_bytes(edited)
    with pytest.raises(InputError, match="delete the line that begins '# jaxops sha256'"):
        DeepPot(path)
    for text in (edited.split(b"\n", 1)[1], yaml.safe_dump(yaml.safe_load(edited)).encode()):
        path.write_bytes(text)
        assert read_model(path).architecture == with_parts(model, {"rcut": 3.25}).architecture
