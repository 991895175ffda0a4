"""A file is written whole or not at all, here under a real limit on the size of files."""

import os
import shutil
from pathlib import Path

import pytest

from jaxops.deepmd import InputError
from jaxops.deepmd._runtime.outputs import write_text
from tests.deepmd.training_runs import command, files_limited_to, tree

STORED = Path(__file__).with_name("stored") / "format-1"


def test_a_backup_that_fails_midway_leaves_nothing(tmp_path, capsys):
    for name in ("model.ckpt", "model.dp"):
        shutil.copy(STORED / name, tmp_path)
    before, written = tree(tmp_path), (tmp_path / "model.dp").stat().st_mtime_ns
    with files_limited_to(len(before["model.dp"]) // 2):
        status = command(tmp_path, "freeze", "-o", "model.dp")
    assert status != 0
    assert "cannot keep a copy of model.dp" in capsys.readouterr().err
    assert tree(tmp_path) == before

    assert command(tmp_path, "freeze", "-o", "model.dp") == 0
    assert tree(tmp_path)["backup-1/model.dp"] == before["model.dp"]
    assert (tmp_path / "backup-1/model.dp").stat().st_mtime_ns == written


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("name", ["earlier.out", "new.out"])
def test_text_that_does_not_fit_changes_nothing(tmp_path, name, append):
    (tmp_path / "earlier.out").write_text("0 1.5e+00\n")
    with pytest.raises(InputError, match=f"{name}: File too large"), files_limited_to(15):
        write_text(tmp_path / name, "1 2.5e-01\n2 1.5e-01\n", append)
    assert tree(tmp_path) == {"earlier.out": b"0 1.5e+00\n"}


def test_an_interrupted_file_does_not_appear(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_text(tmp_path / "new.out", "whole", append=False)
    assert tree(tmp_path) == {}


def test_a_pipe_gets_the_text_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "lcurve.out")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_text(pipe, "# step\n", append=False)
        write_text(pipe, "0\n", append=True)
        assert reader.read() == b"# step\n0\n"
    assert pipe.is_fifo()
