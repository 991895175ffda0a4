import numpy as np
import pytest

from tests.paddle.agreement import assert_same, assert_same_gradients

OUT, *COTANGENTS = np.random.default_rng(0).uniform(-1, 1, (5, 7))
Z = 2 * OUT + 1j * COTANGENTS[0]


@pytest.mark.parametrize(
    "x", [Z, Z.astype(np.complex64), np.int32([-1, 0, 2]), np.zeros((0, 2)), np.float32(0.5)]
)
def test_tanh_of_other_inputs(ours, theirs, x):
    assert_same(ours, theirs, lambda library: library.tanh(library.tensor(x)), 1e-6)


def test_complex_gradient_is_paddles_conjugated(ours, theirs):
    our, their = (x.numpy(x.D(x.tanh)(x.tensor(Z))) for x in (ours, theirs))
    np.testing.assert_allclose(our.conj(), their, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("tanh_grad", [OUT, COTANGENTS[0]]),
        ("tanh_grad", [Z, Z[::-1].copy()]),
        ("tanh_double_grad", [OUT, *COTANGENTS[:2]]),
        ("tanh_triple_grad", [OUT, *COTANGENTS]),
        ("tanh_triple_grad", [OUT, *COTANGENTS[:3], None]),
        ("tanh_triple_grad", [OUT, *COTANGENTS[:2], None, COTANGENTS[3]]),
    ],
)
def test_gradient_kernels(ours, theirs, name, operands):
    def results(library):
        return getattr(library, name)(*(x if x is None else library.tensor(x) for x in operands))

    assert_same(ours, theirs, results, 1e-14)


def test_derivatives_of_the_gradient_kernels(ours, theirs):
    def single(library, *xs):
        return library.tanh_grad(*xs)

    def double(library, *xs):
        first, second = library.tanh_double_grad(*xs)
        return first + 3 * second

    assert_same_gradients(ours, theirs, single, [OUT, COTANGENTS[0]], order=4)
    assert_same_gradients(ours, theirs, double, [OUT, *COTANGENTS[:2]], order=4)
