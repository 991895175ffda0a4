"""Model files: deepmd-kit's layout, the round trip, and every way that a file can be wrong."""

import errno
import os
import re
import shutil

import h5py
import jax
import numpy as np
import pytest
import yaml

from jaxops.deepmd import DeepPot, InputError
from tests.deepmd.model_by_hand import random_model, write_model
from tests.deepmd.potentials import assert_close, edit, rewritten, stored_tree
from tests.deepmd.test_stored_files import STORED
from tests.deepmd.training_runs import command, flat


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Tests only read it."""
    model = random_model(sel=(3, 4), exclude_types=((0, 1),), atom_ener=(None, -3.0))
    write_model(model, path := tmp_path_factory.mktemp("models") / "by hand.dp")
    return rewritten(path, path.with_name("model.dp"))


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copy(original, tmp_path / "modèle 1.dp")


def listed(path):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), stored_tree(path))


def assert_same(path, other):
    """The bias of a type that atom_ener pins is converted on the way, and so rounded."""
    trees = [listed(x) for x in (rewritten(path, path.with_name("again.dp")), other)]
    assert_close(
        *(tree["model"]["fitting"]["@variables"].pop("bias_atom_e") for tree in trees), 1e-12
    )
    assert trees[0] | {"time": None} == trees[1] | {"time": None}


@pytest.mark.parametrize("name", ["one_side", "two_side", "resnet_dt", "seed_smth58"])
def test_a_rewritten_model_has_deepmd_kits_keys_and_values(shared, tmp_path, name):
    original = shared / "deepmd/models" / f"{name}.dp"
    ours, theirs = listed(rewritten(original, tmp_path / "copy.dp")), listed(original)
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
    write_model(model, source := tmp_path / "source.dp")
    pot = DeepPot(path := rewritten(source, tmp_path / f"model{suffix}"), exact=True)
    assert {path.name for path in tmp_path.iterdir()} == {"source.dp", f"model{suffix}"}
    assert pot.get_type_map() == ["No", "1e3", "é: #"]
    np.testing.assert_array_equal(flat(pot.params), flat(model.params), strict=True)
    assert_same(path, copy := rewritten(source, tmp_path / "copy.dp"))
    parts = stored_tree(copy)["model"]
    assert_close(parts["fitting"]["@variables"]["bias_atom_e"].ravel(), model.bias, 0)
    for name, array in parts["descriptor"]["@variables"].items():
        assert_close(array, model.statistics[name], 0)


def test_yaml_as_windows_saves_it(original, tmp_path):
    text = "\n" + rewritten(original, tmp_path / "model.yaml").read_text() + "\n\n"
    (tmp_path / "MODEL.YAML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(tmp_path / "MODEL.YAML", original)


def test_an_excluded_net_and_a_layers_bias_may_be_absent(saved):
    edit(saved, "model.descriptor.embeddings.networks.1", None)
    edit(saved, "model.fitting.nets.networks.0.layers.2.@variables.b", None)
    params = DeepPot(saved, exact=True).params
    assert not params["embedding"][0]["w"][1].any()
    assert params["fitting"][0][2]["b"].tolist() == [0]


def test_the_tables_of_a_compressed_model_are_passed_over(original, saved):
    edit(saved, "model.descriptor.@version", 3)
    edit(saved, "model.descriptor.compress", {"@variables": {"compress_data": ["/variable_0000"]}})
    assert_same(saved, original)


LAYER = "model.fitting.nets.networks.1.layers.0"


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ("jaxops_format", 4, "format version 4.*upgrade"),
        ("model.@version", 3, "model has @version 3"),
        ("model.fitting.@version", 5, "fitting has @version 5"),
        (f"{LAYER}.@version", 3, "layer 0 of fitting net 1 has @version 3"),
        ("model.type", "linear", "model type 'linear'"),
        ("model.spin", {"use_spin": [True]}, "spin"),
        ("model.descriptor.type", "dpa2", "DPA-2 is not supported"),
        ("model.fitting.type", "dipole", "dipole is not supported"),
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
        (
            f"{LAYER}.activation_function",
            "relu",
            "activation 'relu', but its net's keys say 'tanh'",
        ),
        (f"{LAYER}.@variables.b", np.full(6, np.nan), "b in layer 0 of fitting net 1 holds NaN"),
        (f"{LAYER}.@variables.b", np.ones(5), r"shape \(5,\), but \(6,\)"),
        (f"{LAYER}.@variables.idt", np.ones(6), "time step True"),
        (f"{LAYER}.@variables.w", "/nowhere", "damaged.*nowhere"),
        ("model.descriptor.@variables.dstd", np.zeros((2, 7, 4)), "dstd.*positive"),
        ("model.descriptor.sel", [3, 5], "davg.*shape"),
        ("model.descriptor.sel", "auto", "sel is"),
        ("model.descriptor.rcut_smth", 4.0, "rcut_smth is 4.0"),
        ("model.descriptor.axis_neuron", 3, r"\(8, 6\), but \(12, 6\)"),
        ("model.descriptor.exclude_types", [[0, 2]], "exclude_types"),
        ("model.descriptor.embeddings.networks.0", None, "embedding net 0 is missing"),
        ("model.type_map", ["O"], "type_map has 1 types"),
        ("model.type_map", ["O", False], "type_map.1. is false, but it must be text"),
        ("model.fitting", None, "damaged"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused_by_name(saved, where, value, message):
    edit(saved, where, value)
    with pytest.raises(InputError, match=f"(?s)modèle 1.dp: .*{message}"):
        DeepPot(saved)


@pytest.mark.parametrize("suffix", [".dp", ".yaml"])
def test_a_truncated_file_is_refused(original, tmp_path, suffix):
    path = rewritten(original, tmp_path / f"model{suffix}")
    content = path.read_bytes()
    for size in np.linspace(0, len(content) - 80, 20).astype(int):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=rf"model\{suffix}: .*(cut short|empty)"):
            DeepPot(path)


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
        ("graph.hlo", "dp convert-backend MODEL.hlo MODEL.dp"),
    ]:
        with pytest.raises(InputError, match=f"{re.escape(name)}: .*{message}"):
            DeepPot(tmp_path / name)


def compress(source, target):
    return command(target.parent, "compress", "-i", source, "-o", target)


@pytest.fixture
def other(tmp_path_factory):
    write_model(random_model(seed=1), path := tmp_path_factory.mktemp("other") / "other.dp")
    return path


def test_a_full_disk_leaves_the_earlier_model_whole(original, saved, other, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert compress(other, saved) == 1
    assert re.search(r"cannot .*1\.dp.*: No space left", capsys.readouterr().err)
    assert saved.read_bytes() == original.read_bytes()
    assert list(saved.parent.iterdir()) == [saved]


def test_what_could_not_be_read_back_is_not_written(original, saved, tmp_path, capsys):
    assert command(tmp_path, "compress", "-i", saved, "-o", "model.txt") == 1
    assert "must end in .dp" in capsys.readouterr().err
    assert command(tmp_path, "compress", "-i", saved, "-o", "absent/model.dp") == 1
    assert "absent" in capsys.readouterr().err
    broken = shutil.copy(STORED / "format-1/model.ckpt", tmp_path)  # That format has no checksum.
    with h5py.File(broken, "r+") as file:
        file["params/fitting/1/0/b"][0] = np.inf
    assert command(tmp_path, "freeze", "-c", broken, "-o", saved) == 1
    assert "NaN or infinity" in capsys.readouterr().err
    assert saved.read_bytes() == original.read_bytes()


def test_writing_through_a_link_keeps_the_link(saved, other):
    (link := saved.with_name("latest.dp")).symlink_to(saved)
    assert compress(other, link) == 0
    assert link.is_symlink()
    assert_close(flat(DeepPot(saved).params), flat(random_model(seed=1).params), 0)


# The descriptor is 8 wide, so a first width of 8 or 16 has a shortcut that TensorFlow lacks.
@pytest.mark.parametrize("widths", [(5, 10), (8, 8), (16,), (6, 6)])
def test_a_model_that_tensorflow_would_misread_is_barred_from_it(tmp_path, capsys, widths):
    """It refuses any env_protection, as the peer tests show."""
    write_model(random_model(fitting=widths), tmp_path / "model.dp")
    tree = stored_tree(copy := rewritten(tmp_path / "model.dp", tmp_path / "copy.dp"))
    is_barred = widths != (6, 6)
    assert ("not to TensorFlow's .pb" in capsys.readouterr().err) == is_barred
    assert tree["model"]["descriptor"]["env_protection"] == 1e-30 * is_barred
    again = stored_tree(rewritten(copy, tmp_path / "again.dp"))
    assert again["model_def_script"]["descriptor"]["env_protection"] == 0
