"""PyTorch's archives, written by hand. `peer/test_their_files.py` has deepmd-kit's own."""

import collections
import io
import os
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from tests.deepmd.model_by_hand import by_hand, random_frame, random_model
from tests.deepmd.potentials import assert_close

MODEL = random_model(sel=(8, 8), neuron=(3,), fitting=(4,), type_one_side=True)
NAMES = {"w": "matrix", "b": "bias", "idt": "idt"}


def state_of(model):
    a, statistics = model.architecture, model.statistics
    state = {"descriptor.sea.mean": statistics["davg"], "descriptor.sea.stddev": statistics["dstd"]}
    state |= {"out_bias": statistics["bias"] - 1, "fitting_net.bias_atom_e": np.ones(a.ntypes)}
    for kind in range(a.ntypes):
        embedding = [{k: x[kind] for k, x in layer.items()} for layer in model.params["embedding"]]
        nets = {"descriptor.sea": embedding, "fitting_net": model.params["fitting"][kind]}
        for part, net in nets.items():
            for index, layer in enumerate(net):
                scope = f"{part}.filter_layers.networks.{kind}.layers.{index}"
                state |= {f"{scope}.{NAMES[name]}": x for name, x in layer.items()}
    return state


def write_checkpoint(path, monkeypatch, state, **others):
    """As torch.save lays it out, with each matrix stored as its transpose."""
    torch = types.ModuleType("torch")
    exec("class DoubleStorage: pass\ndef _rebuild_tensor_v2(): pass", vars(torch))
    monkeypatch.setitem(sys.modules, "torch", torch)
    storages = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, x):
            if isinstance(x, memoryview):
                storages.append(x)
                return "storage", torch.DoubleStorage, str(len(storages)), "cpu", len(x) // 8

        def reducer_override(self, x):
            if not isinstance(x, np.ndarray):
                return NotImplemented
            strides = tuple(step // 8 for step in np.asfortranarray(x).strides)
            return torch._rebuild_tensor_v2, (memoryview(x.tobytes("F")), 0, x.shape, strides)

    keys = {
        "type": "se_e2_a",
        "sel": [8, 8],
        "neuron": [3],
        "axis_neuron": 2,
        "type_one_side": True,
    }
    script = {
        "descriptor": keys | {"rcut": 3.5, "rcut_smth": MODEL.architecture.descriptor.rcut_smth}
    }
    script |= {"type_map": ["C", "H"], "fitting_net": {"neuron": [4]}}
    named = {f"model.Default.atomic_model.{name}": x for name, x in state.items()}
    named = collections.OrderedDict(
        named, _extra_state={"model_params": script | others.pop("keys", {})}
    )
    Pickler(buffer := io.BytesIO(), 2).dump({"model": named, **others})
    monkeypatch.undo()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", buffer.getvalue())
        for number, storage in enumerate(storages, 1):
            archive.writestr(f"model/data/{number}", bytes(storage))
    return path


def test_a_checkpoint_gives_its_model_and_runs_none_of_its_calls(tmp_path, monkeypatch):
    class Callback:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    extras = {"callback": Callback(), "ema": {"model": state_of(MODEL)}}
    extras["keys"] = {"hessian_mode": True, "preset_out_bias": {"energy": [1.0, None]}}
    path = write_checkpoint(tmp_path / "model.pt", monkeypatch, state_of(MODEL), **extras)
    frame = random_frame(natoms=6, ntypes=2)
    energies, force, _ = by_hand(MODEL, *frame)
    results = DeepPot(path, exact=True).eval(*frame)
    assert_close(results[0].item(), energies.sum())
    assert_close(results[1][0], force)
    assert not (tmp_path / "made").exists()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        DeepPot(path)


@pytest.mark.parametrize(
    ("more", "keys", "message"),
    [
        ({"descriptor.sea.gate": np.ones(2)}, {}, "the weight descriptor.sea.gate belongs to no"),
        ({"descriptor.sea.compress_data.0": np.ones(2)}, {}, "use the original"),
        ({"out_bias": None}, {}, "the weight out_bias is missing"),
        ({}, {"descriptor": {"type": "dpa3"}}, "DPA-3 is not supported"),
        ({}, {"model_dict": {}}, "not a single-task model"),
        ({}, {"fitting_net": {"type": "dipole"}}, "dipole is not supported"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, monkeypatch, more, keys, message):
    path = write_checkpoint(tmp_path / "model.pt", monkeypatch, state_of(MODEL) | more, keys=keys)
    with pytest.raises(InputError, match=message):
        DeepPot(path)
