"""A committee's models divide the threads that one model would have."""

import os
import threading

import jax
import pytest

from jaxops.deepmd._inference.threads import side_by_side, thread_count


@pytest.mark.parametrize(("models", "share"), [(1, 4), (2, 2), (4, 1), (8, 1)])
def test_nested_calls_keep_their_order_on_four_threads(monkeypatch, models, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    four_at_once, threads = threading.Barrier(4, timeout=60), set()

    def chunk(number):
        threads.add(threading.current_thread())
        four_at_once.wait()
        return number

    def model(first):
        return side_by_side(chunk, range(first, first + thread_count()))

    with jax.default_device(jax.devices("cpu")[0]):
        results = side_by_side(model, range(models))
        assert thread_count() == 4
    assert results == [[*range(first, first + share)] for first in range(models)]
    assert len(threads) == 4
