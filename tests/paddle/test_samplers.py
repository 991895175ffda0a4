"""The streams differ, so draws are compared as distributions. Both sides are seeded."""

import numpy as np
import pytest
from scipy import stats

from tests.paddle.agreement import assert_same

SIZE = 50_000
SIGNIFICANCE = 1e-4


@pytest.mark.parametrize(
    ("name", "parameters", "dtype"),
    [
        ("gaussian_random", (), "float32"),
        ("gaussian_random", (1.0, 3.0), "float64"),
        ("gaussian_random", (), "complex64"),
        ("truncated_gaussian_random", (), "float32"),
        ("truncated_gaussian_random", (1.0, 3.0), "float32"),
        ("truncated_gaussian_random", (0.0, 1.0, 1.5, np.inf), "float64"),
        ("uniform_random", (), "float32"),
        ("uniform_random", (-3.0, 5.0), "float64"),
        ("uniform_random", (1.0, 2.0), "complex64"),
    ],
)
def test_distributions(ours, theirs, name, parameters, dtype):
    our, their = (
        x.numpy(getattr(x, name)([SIZE], *parameters, dtype=dtype)) for x in (ours, theirs)
    )
    assert (our.shape, our.dtype) == (their.shape, their.dtype)
    for part in (np.real, np.imag):
        assert stats.ks_2samp(part(our), part(their), method="asymp").pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gaussian_random", (1.5, 0.0)),
        ("truncated_gaussian_random", (1.5, 0.0)),
        ("truncated_gaussian_random", (0.0, 1.0, 0.5, 0.5)),
        ("uniform_random", (1.5, 1.5)),
    ],
)
def test_distributions_of_one_point(ours, theirs, name, parameters):
    assert_same(ours, theirs, lambda x: getattr(x, name)([SIZE], *parameters, dtype="float32"))


@pytest.mark.parametrize(
    "shape",
    [
        lambda _: [],
        lambda _: (0, 3),
        lambda library: [2, library.tensor(3)],
        lambda library: library.tensor([2, 3], np.int32),
    ],
)
def test_forms_of_shape(ours, theirs, shape):
    assert_same(ours, theirs, lambda x: x.gaussian_random(shape(x), std=0.0, dtype="float32"))


def assert_same_rate(our, their):
    table = [[np.count_nonzero(x), np.count_nonzero(x == 0)] for x in (our, their)]
    assert stats.fisher_exact(table).pvalue > SIGNIFICANCE


def test_bernoulli(ours, theirs):
    p = np.tile(np.float32([[0], [0.01], [0.3], [1]]), SIZE)
    our, their = (x.numpy(x.bernoulli(x.tensor(p))) for x in (ours, theirs))
    np.testing.assert_array_equal(np.unique(our), np.unique(their), strict=True)
    for rows in zip(our, their, strict=True):
        assert_same_rate(*rows)


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("axis", [None, 0, [0, 2]], ids=str)
def test_dropout_while_training(ours, theirs, mode, axis):
    def run(library):
        """The value and the gradient, each with the axes along which it varies."""
        x = library.tensor(np.full((4000, 2, 3), 3.0))

        def f(x):
            return library.dropout(x, 0.25, axis, mode=mode)

        results = library.numpy(f(x)), library.numpy(library.D(f)(x))
        return [(y, [np.ptp(y, axis).any() for axis in range(3)]) for y in results]

    for (our, our_axes), (their, their_axes) in zip(run(ours), run(theirs), strict=True):
        assert our_axes == their_axes
        np.testing.assert_allclose(np.unique(our), np.unique(their), rtol=1e-7)
        assert_same_rate(our[:, 0, 0], their[:, 0, 0])


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize(("p", "training"), [(0.25, False), (0.0, True), (1.0, True)])
def test_dropout_without_chance(ours, theirs, mode, p, training):
    def results(library):
        x = library.tensor([[1.0, -2.0, np.inf]])
        return library.dropout(x, p, training=training, mode=mode)

    assert_same(ours, theirs, results)


def test_both_refuse_a_probability_above_one(ours, theirs):
    for library in (ours, theirs):
        with pytest.raises((ValueError, IndexError), match=r"1\.5"):
            library.bernoulli(library.tensor([1.5]))
        with pytest.raises(ValueError, match=r"\bp\b"):
            library.dropout(library.tensor([1.0]), 1.5)
