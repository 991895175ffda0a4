import codecs
import copy
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.deepmd import InputError
from jaxops.deepmd._config import BatchRule, ProbabilityBlock
from jaxops.deepmd._config.document import parse_input, read_input
from jaxops.deepmd._models.model import Architecture
from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.deepmd._models.schema import Section
from tests.checkout import ROOT
from tools import write_input_page

MINIMAL = {
    "model": {"type_map": ["O", "H"], "descriptor": {"type": "se_e2_a"}, "fitting_net": {}},
    "learning_rate": {"start_lr": 0.001},
    "training": {"training_data": {"systems": "data"}, "numb_steps": 100},
}
ABSENT = object()


def edited(changes):
    document = copy.deepcopy(MINIMAL)
    for path, value in changes.items():
        *parents, key = path.split(".")
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
        if value is ABSENT:
            del section[key]
        else:
            section[key] = value
    return document


def test_defaults_are_deepmd_kits():
    config = parse_input(MINIMAL)
    descriptor, fitting = config.model.descriptor, config.model.fitting
    assert (descriptor.sel, descriptor.sel_ratio) == ((), 1.1)
    assert (descriptor.rcut, descriptor.rcut_smth) == (6.0, 0.5)
    assert (descriptor.neuron, descriptor.axis_neuron) == ((10, 20, 40), 4)
    assert (descriptor.resnet_dt, fitting.resnet_dt) == (False, True)
    assert (fitting.neuron, fitting.rcond) == ((120, 120, 120), None)
    assert (config.learning_rate.stop_lr, config.learning_rate.decay_steps) == (5e-8, 5000)
    assert config.loss.labels == {"energy", "force"}
    assert config.training_data.systems == ("data",)
    assert config.training_data.batch_size == BatchRule("auto", 32)
    assert (config.version, config.validation_data) == (2, None)


def test_version_1(shared):
    config = read_input(shared / "deepmd/configs/water_se_a.json")
    assert (config.version, config.training.numb_steps) == (1, 1_000_000)
    assert (config.model.descriptor.rcut_smth, config.model.fitting.rcond) == (5.8, 1e-3)
    assert config.training_data.systems == config.validation_data.systems == ("../data/",)
    assert (config.training_data.batch_size, config.validation_data.batch_size) == (1, 10)


def test_version_1_has_its_own_defaults_and_needs_sel():
    version_1 = {"training": {"systems": "data", "stop_batch": 5}, "learning_rate": ABSENT}
    rate = parse_input(edited({**version_1, "model.descriptor.sel": [4, 4]})).learning_rate
    assert (rate.start_lr, rate.stop_lr) == (1e-3, 1e-8)
    with pytest.raises(InputError, match=r"model\.descriptor\.sel is missing"):
        parse_input(edited(version_1))


def test_version_2(shared):
    config = read_input(shared / "deepmd/configs/se_e2_a.json")
    assert config.model.descriptor.sel == (46, 92)
    assert config.model.fitting.neuron == (240, 240, 240)
    assert config.validation_data.systems == ("../data/data_3",)
    assert (config.validation_data.numb_btch, config.learning_rate.stop_lr) == (3, 3.51e-8)


@pytest.mark.parametrize("name", ["one_side", "two_side", "resnet_dt", "seed_smth58", "pt_trained"])
def test_deepmd_kits_completed_model_section_means_what_its_input_does(shared, name):
    import h5py

    with h5py.File(shared / f"deepmd/models/{name}.dp") as file:
        completed = json.loads(file.attrs["json"])["model_def_script"]
    model = read_input(shared / f"deepmd/models/{name}.json").model
    assert Architecture.read(completed).as_json() == model.as_json()
    written = model.as_json()
    for part in ("descriptor", "fitting_net"):
        assert written[part].keys() <= completed[part].keys()
    assert Architecture.read(json.loads(json.dumps(written))).as_json() == written


def test_aliases_and_ratios():
    changes = {
        "model.descriptor": {"type": "se_a", "n_axis_neuron": 7, "sel": "auto:1.5"},
        "model.fitting_net": {"n_neuron": [5], "trainable": [False, True], "atom_ener": [None, 2]},
        "learning_rate": {"start_lr": 0.5, "stop_lr_ratio": 0.25, "warmup_ratio": 0.1},
        "training.numb_steps": ABSENT,
        "training.stop_batch": 1e3,
        "training.training_data.auto_prob_style": "prob_sys_size; 2:4:0.7; 0:2:0.3",
        "training.validation_data": {"systems": ["v"], "numb_batch": 2, "sys_weights": [1]},
    }
    config = parse_input(edited(changes))
    assert config.model.descriptor.axis_neuron == 7
    assert config.model.completed(("O", "H"), NeighborCounts((38, 8), 40)).descriptor.sel == (
        60,
        12,
    )
    assert config.model.fitting.trainable == (False, True)
    assert config.model.fitting.atom_ener == (None, 2.0)
    assert (config.learning_rate.stop_lr, config.learning_rate.warmup_steps) == (0.125, 100)
    assert config.training_data.auto_prob == (
        ProbabilityBlock(0, 2, 0.3),
        ProbabilityBlock(2, 4, 0.7),
    )
    assert (config.validation_data.numb_btch, config.validation_data.sys_probs) == (2, (1.0,))


@pytest.mark.parametrize("suffix", ["json", "yaml", "YML"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, suffix, encoding):
    document = edited({"training.training_data.systems": "données 1/水"})
    if suffix == "json":
        text = json.dumps(document, indent="\t", ensure_ascii=False)
    else:
        text = yaml.dump(document, allow_unicode=True)
    path = tmp_path / f"entrée 1.{suffix}"
    path.write_bytes(("\n" + text).replace("\n", "\r\n\r\n").encode(encoding))
    assert read_input(path) == parse_input(document)


def test_yaml_scalars_take_the_type_of_their_key(tmp_path):
    (tmp_path / "in.yaml").write_text(
        """
        _shared: &net {resnet_dt: no, seed: 010}
        model:
          type_map: [No, N, Y]
          descriptor: {<<: *net, resnet_dt: yes, env_protection: 0.0}
          fitting_net: {<<: *net, rcond: ~, use_aparam_as_mask: False}
        learning_rate: {start_lr: 1e-3}
        loss:
        training:
          _comment: one
          _comment: two
          numb_steps: 1_000
          training_data: {systems: [001, 2024-01-02], batch_size: 2}
        """
    )
    config = read_input(tmp_path / "in.yaml")
    assert config.model.type_map == ("No", "N", "Y")
    assert (config.model.descriptor.resnet_dt, config.model.fitting.resnet_dt) == (True, False)
    assert (config.model.fitting.seed, config.model.fitting.rcond) == (10, None)
    assert (config.learning_rate.start_lr, config.training.numb_steps) == (0.001, 1000)
    assert config.training_data.systems == ("001", "2024-01-02")


def nested_aliases(first, pattern):
    """Twelve lines, each of which stands for ten of the one before."""
    values = [first, *(pattern.format(", ".join([f"*a{n}"] * 10)) for n in range(11))]
    return "".join(f"_{n}: &a{n} {value}\n" for n, value in enumerate(values)).encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{\n"model": {},\n"x" 1}', "line 3 column 5"),
        ("a.json", b'{"model": {"rcut": 1, "rcut": 2}}', "rcut is given twice"),
        ("a.json", b'{"_comment": "caf\xe9"}', "not UTF-8"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b"[1]", "must be a section"),
        ("a.json", b"\r\n", "empty"),
        ("a.json", codecs.BOM_UTF8, "not valid JSON"),
        ("a.yaml", b"model: [1\nloss: 2", "not valid YAML.*line 2"),
        ("a.yaml", b"loss: 1\nloss: 2", "line 2 gives loss again"),
        ("a.yaml", b"loss: !!int x", "not valid YAML"),
        ("a.yaml", b"loss: &a [*a]", "nested too deeply"),
        ("a.yaml", nested_aliases("[1]", "[{}]"), "aliases expand to more than 1,000,000 values"),
        ("a.yaml", nested_aliases("{a: 1}", "{{<<: [{}]}}"), "aliases expand"),
        ("a.yaml", "loss:\xa0\n  type: ener".encode(), "Line 1 holds U.00A0 NO-BREAK SPACE"),
        ("a.json", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_input(tmp_path / name)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model.descriptor.rcutt", 6, "did you mean rcut?"),
        ("model.descriptor.RCUT", 6, "did you mean rcut?"),
        ("learning_rat", {}, "did you mean learning_rate?"),
        ("training.batch_size", 1, "it belongs in training.training_data"),
        ("training", {"sytems": "data", "batch_size": 1}, "did you mean systems?"),
        ("training.systems", "data", "cannot be combined"),
        ("training.stop_batch", 7, "values differ"),
        ("training.numb_steps", ABSENT, "is missing"),
        ("training.training_data.systems", ABSENT, "is missing"),
        ("learning_rate.start_lr", ABSENT, "is missing"),
        ("model.fitting_net", ABSENT, "is missing"),
        ("model.descriptor", {"repinit": {}, "type": "dpa2"}, "'dpa2', but DPA-2 is not supported"),
        ("model.descriptor", {"type": "se_atten", "attn_mask": True}, "not supported"),
        ("model.descriptor", {"type": "se_atten", "set_davg_zero": False}, "order of the atoms"),
        ("model.descriptor", {"type": "se_atten_v2", "tebd_input_mode": "strip"}, "unknown key"),
        ("model.descriptor", {"type": "se_atten_v2", "sel": "many"}, "a number of neighbours"),
        ("model.fitting_net", {"type": "dipole"}, "'dipole'"),
        ("model.spin", {"use_spin": [True]}, "not supported"),
        ("model.descriptor.sel", [4], "type_map has 2 types"),
        ("model.descriptor.sel", [0, 0], "its sum"),
        ("model.descriptor.sel", [10**6, 1], "100000"),
        ("model.descriptor.sel", "auto:x", "auto:ratio"),
        ("model.descriptor.rcut_smth", 6.5, "cannot exceed rcut"),
        ("model.descriptor.rcut", float("nan"), "is nan"),
        ("model.descriptor.rcut", "6,5", "is '6,5'"),
        ("model.descriptor.axis_neuron", 41, "cannot exceed"),
        ("model.descriptor.exclude_types", [[0, 2]], "from 0 to 1"),
        ("model.descriptor.exclude_types", [0, 1], "exclude_types[0] is 0, but it must be a list"),
        ("model.descriptor.activation_function", "tahn", "did you mean tanh?"),
        ("model.descriptor.precision", "float16", "float64 or float32"),
        ("model.descriptor.env_protection", -0.01, "not negative"),
        ("model.fitting_net.neuron", [2.5], "whole number"),
        ("model.fitting_net.default_fparam", [1], "numb_fparam is 0"),
        ("model.fitting_net.trainable", [True], "needs 4"),
        ("model.fitting_net.atom_ener", [0, 0, 0], "2 types"),
        ("model.fitting_net.type", "dipole", "dipole is not supported, only ener"),
        ("model", {**MINIMAL["model"], "fitting_net": {"neuron": [16384] * 9}}, "the limit is"),
        ("model.type_map", ["H", "H"], "H more than once"),
        ("model.use_srtab", "table.txt", "needs both"),
        ("model.sw_rmax", 1.5, "there is no table"),
        ("model.sw_rmin", 0, "there is no table"),
        ("model.smin_alpha", 0.2, "there is no table"),
        ("model.descriptor.ntypes", 2, "unknown key"),
        ("model.descriptor.rcut", None, "is null"),
        ("model.descriptor", {"type": "se_e2_r", "axis_neuron": 2}, "se_e2_r does not take it"),
        ("model.pair_exclude_types", [[0, 2]], "from 0 to 1"),
        ("model.atom_exclude_types", [2], "from 0 to 1"),
        ("learning_rate", {"start_lr": 1, "stop_lr": 0.1, "stop_lr_ratio": 0.1}, "keep one"),
        ("learning_rate.stop_lr", 0.1, "cannot exceed"),
        ("learning_rate.warmup_steps", 100, "below training.numb_steps"),
        ("learning_rate.type", "cosine", "not supported, only exp"),
        ("loss.start_pref_gf", 1, "not supported"),
        ("loss.use_huber", True, "not supported"),
        ("loss", {f"{e}_pref_{t}": 0 for e in ("start", "limit") for t in "ef"}, "nothing to"),
        ("optimizer.weight_decay", 0.1, "not supported"),
        ("training.gradient_max_norm", -5, "not negative"),
        ("training.numb_epoch", 2, "keep one"),
        ("training.num_epoch", 0, "above 0"),
        ("training.opt_type", "LKF", "not supported, only adam"),
        ("training.weight_decay", 0.1, "not supported"),
        ("training.stat_file_mode", "read", "there is no training.stat_file"),
        ("training.disp_freq", 0, "from 1"),
        ("training.seed", True, "whole number"),
        ("training.training_data.batch_size", "mixed", "nothing else is supported"),
        ("training.training_data.batch_size", "auto:0", "n above 0"),
        ("training.training_data.auto_prob", "prob_sys_size;0:2:1;1:3:1", "overlap"),
    ],
)
def test_a_fault_names_its_key(path, value, message):
    with pytest.raises(InputError) as error:
        parse_input(edited({path: value}))
    assert path in str(error.value)
    assert message in str(error.value)


@pytest.mark.parametrize("suffix", ["json", "yaml"])
@pytest.mark.parametrize(
    ("path", "typed", "cause"),
    [
        ("training.numb_steps", "1" * 5000, "numb_steps is '111|has 5000 digits"),
        ("training.seed", "-" + "1" * 5000, "seed is '-11|has 5000 digits"),
        ("learning_rate.start_lr", "1" * 5000 + ".0", "start_lr is (inf|'111)"),
        ("model.descriptor.sel", f"[1, {'9' * 5000}]", "sel is .'1', '999|has 5000 digits"),
        ("learning_rate.start_lr", "1e\N{MINUS SIGN}3", "U.2212 MINUS SIGN"),
        ("learning_rate.start_lr", '"1e\N{EN DASH}3"', "start_lr is .*U.2013 EN DASH"),
        ("model.fitting_net.atom_ener", "[0, \N{MINUS SIGN}3.5]", "U.2212 MINUS SIGN"),
        ("model.descriptor.type", "“se_e2_a”", "LEFT DOUBLE QUOTATION MARK"),
    ],
    ids=lambda value: value[:30],
)
def test_a_value_that_cannot_be_read_has_its_cause_named(tmp_path, suffix, path, typed, cause):
    file = tmp_path / f"input.{suffix}"
    file.write_text(json.dumps(edited({path: "@"})).replace('"@"', typed), encoding="utf-8")
    with pytest.raises(InputError, match=cause) as error:
        read_input(file)
    assert len(str(error.value)) < len(str(file)) + 300


@pytest.mark.parametrize(
    ("home", "key", "value"),
    [
        ("learning_rate", "warmup_steps", 10),
        ("learning_rate", "warmup_ratio", 0.25),
        ("learning_rate", "warmup_start_factor", 0.5),
        ("optimizer", "adam_beta2", 0.5),
    ],
)
def test_a_key_that_has_moved_is_still_read_in_training(home, key, value):
    config = parse_input(edited({f"training.{key}": value}))
    assert config == parse_input(edited({f"{home}.{key}": value})) != parse_input(MINIMAL)
    with pytest.raises(InputError, match=f"training.{key} and {home}.{key} are two names"):
        parse_input(edited({f"training.{key}": value, f"{home}.{key}": 0}))


@pytest.mark.parametrize(("kind", "title"), [("se_e3", "se_e3"), ("dpa3", "DPA-3")])
def test_the_model_is_refused_first_and_with_every_other_fault(kind, title):
    changes = {
        "training.enable_ema": True,
        "training.disp_frq": 1,
        "learning_rate.start_lr": -1,
        "loss": {"type": "ener_spin", "start_pref_fm": 1},
        "model.data_stat_nbatch": 0,
        "model.spin": {"use_spin": [True]},
        "model.descriptor": {"repflow": {}, "type": kind},
    }
    with pytest.raises(InputError) as error:
        parse_input(edited(changes))
    count, *lines = (line.strip() for line in str(error.value).splitlines())
    assert count == "there are 7 faults:"
    assert lines[0].startswith(f"model.descriptor.type is '{kind}', but {title} is not supported")
    assert lines[1] == "model.spin is {'use_spin': [True]}, which is not supported"
    assert all(any(line.startswith(path) for line in lines) for path in changes)
    assert "remove" not in str(error.value).lower()


def test_a_version_1_key_is_named_where_it_was_written():
    training = {"systems": "data", "stop_batch": 5, "set_prefix": 3, "numb_test": "5%"}
    with pytest.raises(InputError, match=r"(?s)2 faults.*training\.numb_test is '5%'") as error:
        parse_input(edited({"training": training, "model.descriptor.sel": [4, 4]}))
    assert "training.set_prefix is 3" in str(error.value)


def test_features_that_are_off_and_keys_without_effect_change_nothing():
    changes = {
        "model.fitting_net.numb_fparam": 0,
        "model.spin": None,
        "loss.start_pref_gf": 0.0,
        "loss.loss_func": "MSE",
        "training.tensorboard": True,
        "training._anything": {"at": "all"},
    }
    assert parse_input(edited(changes)) == parse_input(MINIMAL)


PATHS = sorted({f"{x.path}.{key}".lstrip(".") for x in Section.known for key in x.spellings()})
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@settings(max_examples=10)
@given(SCALARS | st.lists(SCALARS | st.lists(SCALARS, max_size=2), max_size=2))
def test_any_value_at_any_key_is_accepted_or_named(value):
    for path in PATHS:
        try:
            parse_input(edited({"training.validation_data.systems": "data", path: value}))
        except InputError as error:
            key = path.rpartition(".")[2]
            names = {key, *(x.spellings().get(key, key) for x in Section.known)}
            assert any(name in str(error) for name in names)


def test_the_manual_has_every_key_and_a_valid_example():
    manual = (ROOT / "docs/deepmd-input.md").read_text(encoding="utf-8")
    assert write_input_page.updated(manual) == manual, "run python -m tools.write_input_page"
    names = {key for x in Section.known for key in x.spellings()} - set(MINIMAL) - {"loss"}
    assert not {name for name in names - {"optimizer"} if f"`{name}`" not in manual}
    example = json.loads(manual.partition("```json")[2].partition("```")[0])
    assert parse_input(example).training.numb_steps == 100_000
