"""A committee's models share the cores, and do not each start threads of their own."""

import os
import threading

import jax

from jaxops.deepmd._inference.threads import side_by_side, thread_count


def test_nested_calls_keep_their_order_within_four_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    all_at_once, threads = threading.Barrier(4, timeout=60), set()

    def chunk(number):
        threads.add(threading.current_thread())
        return number

    def model(first):
        all_at_once.wait()
        return side_by_side(chunk, range(first, first + 3))

    with jax.default_device(jax.devices("cpu")[0]):
        results = side_by_side(model, range(0, 24, 3))
        assert thread_count() == 4
    assert results == [[x, x + 1, x + 2] for x in range(0, 24, 3)]
    assert len(threads) == 4
