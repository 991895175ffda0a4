"""A tiny training job, shared by the tests so that they also share its compilation."""

import contextlib
import copy
import functools
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import h5py
import jax
import numpy as np

from jaxops.deepmd import DeepPot
from tests.checkout import ROOT
from tests.deepmd.data_files import random_arrays, write_npy

TYPES = (1, 0, 1, 1, 0)
STEPS = 12
INPUT = {
    "model": {
        "type_map": ["O", "H"],
        "descriptor": {
            "type": "se_e2_a",
            "sel": [8, 8],
            "rcut": 3.0,
            "neuron": [3],
            "axis_neuron": 2,
            "type_one_side": True,
        },
        "fitting_net": {"neuron": [4]},
    },
    "learning_rate": {"start_lr": 0.01, "stop_lr": 0.001, "decay_steps": 2},
    "loss": {"start_pref_v": 2, "limit_pref_v": 3, "start_pref_ae": 4, "limit_pref_ae": 5},
    "training": {
        "training_data": {"systems": ["données d'eau"], "batch_size": 2},
        "validation_data": {"systems": ["held out"], "batch_size": 3},
        "numb_steps": STEPS,
        "disp_freq": 3,
        "save_freq": 4,
        "max_ckpt_keep": 2,
        "seed": 7,
    },
}

(_ENTRY_POINT,) = entry_points(group="console_scripts", name="jaxops-dp")

# Runs the command, which sends itself a signal when it first opens or renames a file of some name,
# or at "ready" as soon as it handles that signal.
_SIGNALLED_COMMAND = f"""
import os, signal, sys
from {_ENTRY_POINT.module} import {_ENTRY_POINT.attr} as main
pending, name = [int(sys.argv[1])], sys.argv[2]
def watch(event, arguments):
    if event in ("open", "os.rename") and any(pending):
        if any(os.path.basename(str(path)) == name for path in arguments[:2]):
            os.kill(os.getpid(), pending.pop())
def handle(number, handler, install=signal.signal):
    earlier = install(number, handler)
    if number in pending:
        watch("open", ["ready"])
    return earlier
sys.addaudithook(watch)
signal.signal = handle
sys.exit(main(sys.argv[3:]))
"""


def labelled_arrays(nframes, seed=0, natoms=5):
    arrays, random = random_arrays(nframes, natoms, seed), np.random.default_rng(seed + 100)
    arrays["energy"] = random.normal(-500, 1, nframes)
    arrays["virial"] = random.normal(size=(nframes, 9))
    arrays["atom_ener"] = random.normal(-100, 1, (nframes, natoms))
    return arrays


def write_input(folder, **changes):
    """Write input.json. In the name of a change, "__" separates the keys; None removes one."""
    document = copy.deepcopy(INPUT)
    for path, value in changes.items():
        *parents, key = path.split("__")
        section = functools.reduce(dict.__getitem__, parents, document)
        section[key] = value
        if value is None:
            del section[key]
    (folder / "input.json").write_text(json.dumps(document))


def write_job(folder, **changes):
    write_npy(folder / "données d'eau", labelled_arrays(5), labelled_arrays(4, 1), types=TYPES)
    write_npy(folder / "held out", labelled_arrays(3, 2), types=TYPES)
    write_input(folder, **changes)
    return folder


def command(folder, *arguments):
    """Run ``jaxops-dp`` in this process, and return its exit status."""
    with contextlib.chdir(folder):
        return _ENTRY_POINT.load()([str(argument) for argument in arguments])


def train(folder, *arguments, devices=1):
    return command(folder, "train", "input.json", "--devices", devices, *arguments)


def start_process(folder, *arguments, devices=1, signal=0, at="", limit=None):
    """Train in a real process, with `limit` as the options of ulimit."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment.update(
        PYTHONPATH=str(ROOT),
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES=str(devices),
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # As in conftest.py, for the same bits.
    )
    words = [int(signal), at, "train", "input.json", *arguments]
    shell = ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh"] if limit else []
    return subprocess.Popen(
        [*shell, sys.executable, "-c", _SIGNALLED_COMMAND, *map(str, words)],
        cwd=folder,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def cluster_options():
    """The options of two processes on a free loopback port, up to the process's number."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return "--coordinator", address, "--processes", 2, "--process-id"


def finish(*processes):
    """The exit status and the messages of each process."""
    try:
        messages = [process.communicate(timeout=600)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], messages


def after_saving(monkeypatch, step, action):
    """Call ``action()`` when the checkpoint of one step has become the newest."""
    replace, is_due = os.replace, []

    def replace_and_act(source, target):
        replace(source, target)
        if is_due and Path(target).name == "model.ckpt":
            is_due.clear()
            action()
        if Path(target).name == f"model.ckpt-{step}" and "backup" not in Path(target).parent.name:
            is_due.append(True)

    monkeypatch.setattr(os, "replace", replace_and_act)


def saved_step(checkpoint):
    with h5py.File(checkpoint) as file:
        return json.loads(file["json"][()].tobytes())["step"]


def saved(checkpoint, group):
    """All arrays of a checkpoint under a name, such as "params" or "statistics/bias", in a row."""

    def arrays(node):
        return node[()] if isinstance(node, h5py.Dataset) else [*map(arrays, node.values())]

    with h5py.File(checkpoint) as file:
        return flat(arrays(file[group]))


@contextlib.contextmanager
def files_limited_to(size):
    """As `ulimit -f`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def read_curve(path):
    """The columns of a learning curve that has one header."""
    names = path.read_text().splitlines()[0].split()[1:]
    return dict(zip(names, np.loadtxt(path, ndmin=2).T, strict=True))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def tree(folder):
    """The contents of a folder at every depth."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def flat(tree):
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(tree)])


def weights(path):
    return flat(DeepPot(path, exact=True).params)


@functools.cache
def finished_job(write, *arguments):
    """A temporary folder in which the job that `write` puts there has run. It is for fixtures."""
    folder = tempfile.TemporaryDirectory()
    assert train(write(Path(folder.name), *arguments)) == 0
    return folder


def assert_ends_as(reference, folder):
    np.testing.assert_array_equal(weights(folder / "model.dp"), weights(reference / "model.dp"))
    assert (folder / "lcurve.out").read_text() == (reference / "lcurve.out").read_text()
