import functools
from types import SimpleNamespace

import numpy as np
import pytest

from tests.deepmd.data.reading import model
from tests.deepmd.model_by_hand import write_model
from tests.deepmd.training_runs import command


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    write_model(model(), path := tmp_path_factory.mktemp("model") / "model.dp")
    return path


@pytest.fixture
def run_test(model_file, tmp_path, capsys):
    """Save a text, run ``jaxops-dp test`` on it, require a status, and return the messages."""

    def run(status, text, name="data.xyz", *options):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode())
        arguments = ("test", "--exact", "-m", model_file, "-d", "found", "-s", name, *options)
        outcome, log = command(tmp_path, *arguments), "".join(capsys.readouterr())
        assert outcome == status, log
        return log

    return run


@pytest.fixture
def refusal(run_test):
    return functools.partial(run_test, 1)


@pytest.fixture
def read(run_test, tmp_path):
    """The labels that ``jaxops-dp test`` finds, its predicted energies and its messages."""

    def table(name):
        return np.loadtxt(tmp_path / f"found.{name}.out", ndmin=2)

    def run(*arguments):
        found = SimpleNamespace(log=run_test(0, *arguments), force=table("f")[:, :3])
        found.energy, found.predicted = table("e").T
        found.virial = table("v")[:, :9].reshape(-1, 3, 3)
        if (tmp_path / "found.s.out").exists():
            found.stress = table("s")[:, :9].reshape(-1, 3, 3)
        return found

    return run
