"""TensorFlow's frozen graphs as people have published them."""

import json
import pickle

import numpy as np
import pytest
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

from jaxops.deepmd import DeepPot, InputError
from tests.deepmd.data_files import write_npy
from tests.deepmd.potentials import assert_close, stored_tree
from tests.deepmd.training_runs import command, train, weights, write_input, write_job


@pytest.fixture
def published(shared):
    return shared / "deepmd/published"


def assert_as_published(pot, published, name, tolerance=1e-9):
    known = np.load(published / f"{name}_eval.npz")
    results = pot.eval(known["coord"], known["box"], known["atype"])
    for key, result in zip(("energy", "force", "virial"), results, strict=True):
        assert_close(result.ravel(), known[key].ravel(), tolerance)


LARGE = [pytest.param(name, marks=pytest.mark.slow) for name in ("Mo", "water", "Cu_old")]


@pytest.mark.parametrize("name", [*LARGE, "dpa1", "dpa1_v2"])
def test_a_graph_gives_deepmd_kits_results_also_once_it_is_stored(published, tmp_path, name):
    assert command(tmp_path, "convert", published / f"{name}.pb", "model.dp") == 0
    assert stored_tree(tmp_path / "model.dp")["jaxops_format"] == 2 + name.startswith("dpa1")
    pot = DeepPot(published / f"{name}.pb", exact=True)
    for each in (pot, pickle.loads(pickle.dumps(pot)), DeepPot(tmp_path / "model.dp", exact=True)):
        assert_as_published(each, published, name)


@pytest.mark.parametrize("name", [*LARGE, "dpa1_v2"])
def test_it_keeps_its_table(published, caplog, name):
    assert_as_published(DeepPot(published / f"{name}.pb"), published, name, 1e-6)
    assert "direct" not in caplog.text


@pytest.mark.slow
def test_training_goes_on_from_a_graph_under_its_rules(published, tmp_path):
    known = np.load(published / "dpa1_eval.npz")
    arrays = {key: known[key].reshape(1, -1) for key in ("coord", "box", "energy", "force")}
    write_npy(tmp_path / "water", arrays, types=known["atype"].ravel())
    keys = {"type": "se_atten", "sel": 120, "neuron": [4, 8], "attn": 8, "ln_eps": None}
    write_input(
        tmp_path,
        model__descriptor=keys,
        model__fitting_net={"neuron": [8, 8]},
        loss={},
        training={"training_data": {"systems": "water"}, "numb_steps": 0, "disp_training": False},
    )
    assert train(tmp_path, "--init-frz-model", published / "dpa1.pb") == 0
    assert_as_published(DeepPot(tmp_path / "model.dp"), published, "dpa1")
    assert train(tmp_path, "--restart", "model.ckpt", "-o", "again.dp") == 0
    assert_as_published(DeepPot(tmp_path / "again.dp"), published, "dpa1")
    assert train(tmp_path, "--finetune", published / "dpa1.pb", "--use-pretrain-script") == 0
    assert_close(weights(tmp_path / "model.dp"), weights(published / "dpa1.pb"), 0)


@pytest.mark.slow
def test_a_cutoff_that_tensorflow_rounded_is_still_the_inputs(published, tmp_path):
    graph = GraphDef.FromString((published / "dpa1_v2.pb").read_bytes())
    [node] = (node for node in graph.node if node.op == "ProdEnvMatAMix")
    node.attr["rcut_r"].f = 5.8
    (tmp_path / "rounded.pb").write_bytes(graph.SerializeToString())
    assert command(tmp_path, "change-bias", "rounded.pb", "-b", 1, 2) == 0
    model = json.loads(make_ndarray(script_of(graph)).item())["model"]
    write_job(
        tmp_path,
        model={
            "descriptor": model["descriptor"] | {"rcut": 5.8},
            "fitting_net": model["fitting_net"],
        },
        training__numb_steps=0,
        training__disp_training=False,
    )
    assert train(tmp_path, "--finetune", "rounded_updated.dp") == 0
    assert DeepPot(tmp_path / "model.dp").get_rcut() == float(np.float32(5.8))


def script_of(graph):
    [node] = (node for node in graph.node if node.name == "train_attr/training_script")
    return node.attr["value"].tensor


def another_operation(nodes, graph):
    nodes["layer_1/Tanh"].op = "Sin"


def another_constant(nodes, graph):
    tensor = nodes["truediv/y"].attr["value"].tensor
    tensor.CopyFrom(make_tensor_proto(make_ndarray(tensor) * (1 + 1e-3)))


def another_weight(nodes, graph):
    graph.node.add().CopyFrom(nodes["layer_0/bias"])
    graph.node[-1].name = "layer_0/gate"
    graph.node.add(name="layer_0/gate/read", op="Identity", input=["layer_0/gate"])


def a_lost_weight(nodes, graph):
    graph.node.remove(nodes["layer_0/bias"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (another_operation, "the node layer_1/Tanh, of the kind Sin, is not supported"),
        (another_constant, "the node o_atom_energy differs by .* from se_atten_v2"),
        (another_weight, "the weight layer_0/gate belongs to no model"),
        (a_lost_weight, "the weight layer_0/bias is missing"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(published, tmp_path, change, message):
    graph = GraphDef.FromString((published / "dpa1_v2.pb").read_bytes())
    change({node.name: node for node in graph.node}, graph)
    (tmp_path / "changed.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(InputError, match=f"changed.pb: {message}"):
        DeepPot(tmp_path / "changed.pb")


@pytest.mark.parametrize(
    ("name", "message"),
    [("CH4_compressed", "compressed, .* use the original"), ("dipole", "this is a dipole model")],
)
def test_other_kinds_of_model_are_refused(published, name, message):
    with pytest.raises(InputError, match=message):
        DeepPot(published / f"{name}.pb")


def test_a_cut_graph_is_refused(published, tmp_path):
    content = (published / "dpa1_v2.pb").read_bytes()
    graph = GraphDef.FromString(content)
    whole_nodes = [GraphDef(node=graph.node[:n]).SerializeToString() for n in (20, 200, 400)]
    for cut in [content[:n] for n in (0, 1, 1000, len(content) // 2, -1)] + whole_nodes:
        (tmp_path / "cut.pb").write_bytes(cut)
        with pytest.raises(InputError, match=r"cut\.pb: .*cut short"):
            DeepPot(tmp_path / "cut.pb")


@pytest.mark.parametrize("name", ["model.pb", "model.pth", "model.PT"])
def test_a_foreign_file_is_refused(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=f"{name}: this is not a .* cut short"):
        DeepPot(tmp_path / name)
