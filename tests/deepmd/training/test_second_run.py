"""A second training, started while another is running."""

import errno
import fcntl
import functools
import os
import signal
import socket
import time

import pytest

from tests.deepmd.training_runs import (
    after_saving,
    assert_ends_as,
    cluster_options,
    contents,
    finish,
    start_process,
    train,
    write_job,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def during_a_run(uninterrupted, monkeypatch):
    """The result of an action at step 4 of a run, whose files it must not change."""

    def run(folder, action):
        def once():
            monkeypatch.undo()
            before = contents(folder)
            result = action()
            # JAX may abort the second process of a refused job, which then leaves its lock file.
            for lock in folder.glob(".process-1-*.lock"):
                lock.unlink()
            assert contents(folder) == before
            return result

        once = functools.cache(once)
        after_saving(monkeypatch, 4, once)
        assert train(write_job(folder)) == 0
        assert_ends_as(uninterrupted, folder)
        assert not [*folder.glob("backup-*"), *folder.glob("*.lock")]
        return once()

    return run


@pytest.mark.parametrize("arguments", [[], ["--restart", "model.ckpt"], ["-o", "other.dp"]])
def test_in_the_same_folder_it_is_refused(during_a_run, tmp_path, capsys, arguments):
    assert during_a_run(tmp_path, lambda: train(tmp_path, *arguments)) == 1
    assert "error: another training is running and writes model." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "arguments", "role"),
    [
        ({"training__save_ckpt": "../first/model.ckpt"}, [], "training.save_ckpt"),
        ({"training__disp_file": "link"}, [], "training.disp_file"),
        ({}, ["-o", "../first/model.dp"], "--output"),
    ],
)
def test_from_another_folder_it_is_refused_for_any_shared_file(
    during_a_run, tmp_path, capsys, changes, arguments, role
):
    second = write_job(tmp_path / "second", **changes)
    (second / "link").symlink_to(tmp_path / "first/lcurve.out")
    assert during_a_run(tmp_path / "first", lambda: train(second, *arguments)) == 1
    assert f"({role}); stop it" in capsys.readouterr().err
    assert not list(second.glob("*.lock"))


def test_with_files_of_its_own_it_may_share_the_folder(uninterrupted, tmp_path, monkeypatch):
    first = tmp_path / "first"
    names = {"training__save_ckpt": "../first/b.ckpt", "training__disp_file": "../first/b.out"}
    second = write_job(tmp_path / "second", **names)
    once = functools.cache(lambda: monkeypatch.undo() or train(second, "-o", "../first/b.dp"))
    after_saving(monkeypatch, 4, once)
    assert (train(write_job(first)), once()) == (0, 0)
    assert_ends_as(uninterrupted, first)
    assert (first / "b.out").read_text() == (first / "lcurve.out").read_text()


def test_as_a_cluster_job_it_is_refused_and_all_its_processes_end(during_a_run, tmp_path):
    def cluster_job():
        options = cluster_options()
        return finish(*(start_process(tmp_path / "job", *options, index) for index in (0, 1)))

    statuses, messages = during_a_run(tmp_path / "job", cluster_job)
    assert statuses[0] == 1 and statuses[1] != 0, messages
    assert "error: another training is running and writes model.dp" in messages[0]


def test_a_repeated_cluster_command_is_refused_and_ctrl_c_ends_the_wait_for_others(tmp_path):
    options = cluster_options()
    host, port = options[1].split(":")
    first = start_process(write_job(tmp_path), *options, 0)
    try:
        while first.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex((host, int(port))) == 0:
                    break
            time.sleep(0.1)
        (status,), (message,) = finish(start_process(tmp_path, *options, 0))
        assert status == 1 and f"running in this folder as process 0 of port {port}" in message
        assert first.poll() is None
    finally:
        first.send_signal(signal.SIGINT)
        statuses, _ = finish(first)
    assert statuses == [-signal.SIGINT]


def test_a_file_system_without_locks_gets_a_warning_and_trains(
    uninterrupted, tmp_path, monkeypatch, capsys
):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert train(write_job(tmp_path)) == 0
    assert "warning: cannot lock .model.ckpt.lock (No locks available)" in capsys.readouterr().err
    assert_ends_as(uninterrupted, tmp_path)
