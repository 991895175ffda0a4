"""Model files: deepmd-kit's layout, the round trip, and every way that a file can be wrong."""

import errno
import json
import os
import re
import warnings

import h5py
import jax
import numpy as np
import pytest
import yaml

from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd._files.containers import read_model, write_model
from tests.compiling import warnings_are_errors
from tests.deepmd.model_by_hand import random_model
from tests.deepmd.potentials import edit

pytestmark = warnings_are_errors


@pytest.fixture(scope="module")
def model():
    return random_model(sel=(3, 4), exclude_types=((0, 1),), atom_ener=(None, -3.0))


@pytest.fixture
def saved(model, tmp_path):
    write_model(model, tmp_path / "modèle 1.dp")
    return tmp_path / "modèle 1.dp"


def assert_same(one, other):
    assert one.architecture == other.architecture
    assert one.min_nbor_dist == other.min_nbor_dist
    # The bias of a type that atom_ener pins is converted on the way, and so rounded.
    rounding = 1e-15 * (1 in one.architecture.pinned_types)
    np.testing.assert_allclose(one.bias, other.bias, rtol=rounding)
    arrays = ((m.params, m.statistics["davg"], m.statistics["dstd"]) for m in (one, other))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), *arrays)


def stored_tree(path):
    """The file's tree, with each array in place of its name."""
    with h5py.File(path) as file:

        def load(entry):
            return file[entry][()].tolist() if str(entry).startswith("/variable_") else entry

        return jax.tree.map(load, json.loads(file.attrs["json"]))


@pytest.mark.parametrize("name", ["one_side", "two_side", "resnet_dt", "seed_smth58"])
def test_a_rewritten_model_has_deepmd_kits_keys_and_values(shared, tmp_path, name):
    original = shared / "deepmd/models" / f"{name}.dp"
    write_model(read_model(original), tmp_path / "copy.dp")
    ours, theirs = stored_tree(tmp_path / "copy.dp"), stored_tree(original)
    assert ours["model"] == theirs["model"]
    assert ours["jaxops_min_nbor_dist"] == theirs["@variables"]["min_nbor_dist"]
    assert "@variables" not in ours  # It would stop `dp compress`.
    assert ours["model_def_script"].keys() == theirs["model_def_script"].keys()
    assert ours["jaxops_format"] == 2


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("suffix", [".dp", ".yaml", ".yml"])
def test_round_trip(tmp_path, suffix, dtype):
    # Unquoted, YAML would read nobelium as false and these others as a number and a mapping.
    model = random_model(type_map=("No", "1e3", "é: #"), dtype=dtype, activation="gelu")
    write_model(model, tmp_path / f"model{suffix}")
    assert_same(read_model(tmp_path / f"model{suffix}"), model)
    assert [path.name for path in tmp_path.iterdir()] == [f"model{suffix}"]


def test_yaml_as_windows_saves_it(model, tmp_path):
    write_model(model, tmp_path / "model.yaml")
    text = "\n" + (tmp_path / "model.yaml").read_text() + "\n\n"
    (tmp_path / "MODEL.YAML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(read_model(tmp_path / "MODEL.YAML"), model)


def test_an_excluded_net_and_a_layers_bias_may_be_absent(saved):
    edit(saved, "model.descriptor.embeddings.networks.1", None)
    edit(saved, "model.fitting.nets.networks.0.layers.2.@variables.b", None)
    params = read_model(saved).params
    assert not params["embedding"][0]["w"][1].any()
    assert params["fitting"][0][2]["b"].tolist() == [0]


def test_the_tables_of_a_compressed_model_are_passed_over(model, saved):
    edit(saved, "model.descriptor.@version", 3)
    edit(saved, "model.descriptor.compress", {"@variables": {"compress_data": ["/variable_0000"]}})
    assert_same(read_model(saved), model)


LAYER = "model.fitting.nets.networks.1.layers.0"


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ("jaxops_format", 3, "format version 3.*upgrade"),
        ("model.@version", 3, "model has @version 3"),
        ("model.fitting.@version", 5, "fitting has @version 5"),
        (f"{LAYER}.@version", 3, "layer 0 of fitting net 1 has @version 3"),
        ("model.type", "linear", "model type 'linear'"),
        ("model.spin", {"use_spin": [True]}, "spin"),
        ("model.descriptor.type", "dpa2", "descriptor type 'dpa2'"),
        ("model.fitting.type", "dipole", "fitting type 'dipole'"),
        ("model.fitting.numb_fparam", 1, "atom_ener.* not supported together with numb_fparam"),
        ("model.fitting.tot_ener_zero", True, "tot_ener_zero"),
        ("model.pair_exclude_types", [[0, 2]], "pair_exclude_types"),
        ("model.atom_exclude_types", [2], "atom_exclude_types"),
        ("model.fitting.exclude_types", [0], "exclude_types"),
        ("model.descriptor.env_protection", -0.1, "env_protection"),
        ("model.descriptor.env_mat.use_exp_switch", True, "use_exp_switch"),
        ("model_def_script.use_srtab", "table.txt", "use_srtab"),
        ("model_def_script.bridging_method", "ZBL", "bridging_method"),
        (f"{LAYER}.activation_function", "mish", "activation 'mish'"),
        (f"{LAYER}.activation_function", "relu", "same layers"),
        (f"{LAYER}.@variables.b", np.full(6, np.nan), "b in layer 0 of fitting net 1 holds NaN"),
        (f"{LAYER}.@variables.b", np.ones(5), r"shape \(5,\), but \(6,\)"),
        (f"{LAYER}.@variables.w", "/nowhere", "damaged.*nowhere"),
        ("model.descriptor.@variables.dstd", np.zeros((2, 7, 4)), "dstd.*positive"),
        ("model.descriptor.sel", [3, 5], "davg.*shape"),
        ("model.descriptor.sel", "auto", "damaged"),
        ("model.descriptor.rcut_smth", 4.0, "rcut_smth = 4.0"),
        ("model.descriptor.axis_neuron", 3, "do not lead from 12"),
        ("model.descriptor.exclude_types", [[0, 2]], "exclude_types"),
        ("model.descriptor.embeddings.networks.0", None, "types 0 and 0 is missing"),
        ("model.type_map", ["O"], "type_map.*does not match"),
        ("model.type_map", ["O", False], "type_map.*must hold names"),
        ("model.fitting", None, "damaged"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused_by_name(saved, where, value, message):
    edit(saved, where, value)
    with pytest.raises(InputError, match=f"modèle 1.dp: .*{message}"):
        DeepPot(saved)


@pytest.mark.parametrize("suffix", [".dp", ".yaml"])
def test_a_truncated_file_is_refused(model, tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    write_model(model, path)
    content = path.read_bytes()
    for size in np.linspace(0, len(content) - 80, 20).astype(int):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=rf"model\{suffix}: .*(cut short|empty)"):
            read_model(path)


def test_nested_yaml_aliases_are_refused_without_being_expanded(tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(30)]
    text = "\n".join(["a0: &a0 [1]", *levels, "model: *a30", "software: deepmd-kit"])
    (tmp_path / "model.yaml").write_text(text)
    with pytest.raises(InputError, match=r"model\.yaml: the YAML aliases expand"):
        DeepPot(tmp_path / "model.yaml")


def test_other_files_are_recognised(tmp_path):
    h5py.File(tmp_path / "data.dp", "w").close()
    (tmp_path / "text.dp").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "input.yaml").write_text(yaml.safe_dump({"model": {"type_map": ["O"]}}))
    (tmp_path / "folder.dp").mkdir()
    for name, message in [
        ("data.dp", "not a .dp model.*freeze"),
        ("text.dp", "not an HDF5 file"),
        ("input.yaml", "not a model"),
        ("folder.dp", "cannot read"),
        ("absent.dp", "No such file"),
        ("graph.pb", "dp convert-backend MODEL.pb MODEL.dp"),
    ]:
        with pytest.raises(InputError, match=f"{re.escape(name)}: .*{message}"):
            read_model(tmp_path / name)


def test_a_full_disk_leaves_the_earlier_model_whole(model, saved, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match=r"cannot write .*1\.dp: No space left"):
        write_model(random_model(seed=1), saved)
    assert_same(read_model(saved), model)
    assert list(saved.parent.iterdir()) == [saved]


def test_what_could_not_be_read_back_is_not_written(model, saved):
    with pytest.raises(InputError, match=r"must end in \.dp"):
        write_model(model, saved.with_suffix(".pb"))
    with pytest.raises(InputError, match="No such file"):
        write_model(model, saved.parent / "absent" / "model.dp")
    broken = random_model()
    broken.params["fitting"][1][0]["b"][0] = np.inf
    with pytest.raises(InputError, match="NaN or infinity"):
        write_model(broken, saved)
    assert_same(read_model(saved), model)


def test_writing_through_a_link_keeps_the_link(saved):
    link, other = saved.with_name("latest.dp"), random_model(seed=1)
    link.symlink_to(saved)
    write_model(other, link)
    assert link.is_symlink()
    assert_same(read_model(saved), other)


# The descriptor is 8 wide, so a first width of 8 or 16 has a shortcut that TensorFlow lacks.
@pytest.mark.parametrize(("widths", "layer"), [((5, 10), 1), ((8, 8), 0), ((16,), 0)])
def test_widths_that_convert_wrongly_warn_both_ways(tmp_path, widths, layer):
    path = tmp_path / "model.dp"
    with pytest.warns(UserWarning, match=rf"converted to \.pb: fitting layer {layer}"):
        write_model(random_model(fitting=widths), path)
    with warnings.catch_warnings(action="error"):
        read_model(path)
    edit(path, "backend", "TensorFlow")
    with pytest.warns(UserWarning, match="TensorFlow model it came from"):
        read_model(path)
