"""Files that earlier releases wrote must open for ever, so nothing under stored/ is rewritten.

Each folder holds the tiny job of `training_runs` at step 8 of 12, and the model that it ended with.
expected.json is a frame, and deepmd-kit's results for that model on it. A new format version
gets a new folder. Those named atom-ener hold the end of that job with exclude_types and atom_ener,
which the formats store differently. Those named after a job in `models.jobs` are of that job.
Those named model-3 hold a DPA-1 model that deepmd-kit trained in TensorFlow, after `convert`.
"""

import json
from pathlib import Path

import pytest

from jaxops.deepmd import DeepPot
from tests.deepmd.models import jobs
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import command, train, weights, write_job

STORED = Path(__file__).with_name("stored")
PLAIN = sorted(STORED.glob("format-*[0-9]"))
PINNED = sorted(STORED.glob("format-*-atom-ener"))


def model_of(folder):
    """Format 4 changed only checkpoints, and its jobs end as those of format 3 did."""
    return STORED / folder.name.replace("4", "3") / "model.dp"


def assert_as_expected(model, folder):
    expected = json.loads((folder / "expected.json").read_text())
    frame = [expected[key] for key in ("coord", "box", "atype")]
    parameters = {key: expected.get(key) for key in ("fparam", "aparam")}
    results = DeepPot(model, exact=True).eval(*frame, **parameters)
    for key, result in zip(("energy", "force", "virial"), results, strict=True):
        assert_close(result.squeeze(), expected[key])


@pytest.mark.parametrize("folder", PLAIN, ids=lambda path: path.name)
def test_the_checkpoint_resumes_to_the_stored_model(folder, tmp_path, capsys):
    assert train(write_job(tmp_path), "--restart", folder / "model.ckpt") == 0
    messages = capsys.readouterr().err
    assert "from step 8" in messages and "differ" not in messages
    assert_close(weights(tmp_path / "model.dp"), weights(model_of(folder)), 1e-6)


@pytest.mark.parametrize(
    "model",
    sorted(STORED.glob("*/model.[dy]*")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_the_model_gives_what_deepmd_kit_made_of_it(model):
    assert_as_expected(model, model.parent)


@pytest.mark.parametrize("folder", PINNED, ids=lambda path: path.name)
def test_a_checkpoint_keeps_the_energies_that_it_was_trained_to_give(folder, tmp_path):
    changes = {
        "model__descriptor__exclude_types": [[0, 1]],
        "model__fitting_net__atom_ener": [-3.0, -1.0],
        "training__disp_training": False,
    }
    assert command(tmp_path, "freeze", "-c", folder / "model.ckpt", "-o", "frozen.dp") == 0
    assert train(write_job(tmp_path, **changes), "--restart", folder / "model.ckpt") == 0
    for name in ("frozen.dp", "model.dp"):
        assert_as_expected(tmp_path / name, folder)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("name", jobs.JOBS)
@pytest.mark.slow
def test_a_checkpoint_of_dpa1_resumes_to_the_stored_model(name, version, tmp_path):
    folder = STORED / f"format-{version}-{name}"
    assert train(jobs.write_job(tmp_path, name), "--restart", folder / "model.ckpt") == 0
    assert_close(weights(tmp_path / "model.dp"), weights(model_of(folder)), 1e-6)
