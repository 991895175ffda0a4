"""The folders of the two tiny jobs, each run on one device. Tests only read them."""

from pathlib import Path

import pytest

from tests.deepmd.models.jobs import write_job
from tests.deepmd.training_runs import finished_job


@pytest.fixture(scope="module")
def attention_run(_shared_compilations):
    return Path(finished_job(write_job, "attention").name)


@pytest.fixture(scope="module")
def zbl_run(_shared_compilations):
    return Path(finished_job(write_job, "zbl").name)
