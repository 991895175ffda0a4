"""Predicates and the grad mode."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.paddle.agreement import assert_same


@pytest.mark.parametrize("shape", [(), (2,), (0,), (2, 0)])
def test_is_empty_and_its_opposite(ours, theirs, shape):
    x = np.ones(shape)
    assert_same(ours, theirs, lambda library: library.is_empty(library.tensor(x)))
    assert ours.has_data(x).tolist() == [not theirs.is_empty(theirs.tensor(x))]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
)
def test_is_floating_point(ours, theirs, dtype):
    our, their = (x.is_floating_point(x.tensor([1.0]).astype(dtype)) for x in (ours, theirs))
    assert our is their


def test_is_initialized(ours, theirs):
    our, their = ours.tensor([1.0]), theirs.tensor([1.0])
    assert ours.is_initialized(our) is theirs.is_initialized(their) is True
    our.delete()
    their._clear()
    assert ours.is_initialized(our) is theirs.is_initialized(their) is False


def test_the_mode_through_blocks_exceptions_calls_and_threads(ours, theirs):
    def modes(library):
        now = library.is_grad_enabled
        yield now()
        with library.no_grad():
            yield now()
            with library.enable_grad():
                yield now()
                with library.set_grad_enabled(False):
                    yield now()
                yield now()
            yield library.enable_grad()(now)()
            with ThreadPoolExecutor(1) as pool:
                yield pool.submit(now).result()
            yield now()
        with contextlib.suppress(KeyError), library.no_grad():
            raise KeyError
        yield now()
        yield library.no_grad()(now)()
        for mode in (False, True):
            library.set_grad_enabled(mode)
            yield now()

    assert list(modes(ours)) == list(modes(theirs))


def test_the_mode_decides_which_results_carry_gradients(ours, theirs):
    def gradient(library):
        def f(x):
            with library.no_grad():
                frozen = library.tanh(x)
                with library.enable_grad():
                    live = library.sigmoid(x)
            return frozen * live * x

        return library.D(f)(library.tensor([0.3, -1.2]))

    assert_same(ours, theirs, gradient, 1e-14)
