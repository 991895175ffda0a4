"""Assertions that one expression gives the same in both libraries."""

import numpy as np

from tests.paddle.libraries import HIGHEST_ORDER


def assert_same(ours, theirs, expression, tolerance=0.0):
    """Values, shapes, dtypes and LoDs of ``expression(library)``, a tensor or a list of them."""
    results = [expression(library) for library in (ours, theirs)]
    listed = [result if isinstance(result, list | tuple) else [result] for result in results]
    for our, their in zip(*listed, strict=True):
        np.testing.assert_allclose(
            ours.numpy(our), theirs.numpy(their), rtol=tolerance, atol=tolerance, strict=True
        )
        assert ours.lod(our) == theirs.lod(their)


def assert_same_gradients(ours, theirs, function, operands, order, tolerance=1e-12):
    """``function(library, *operands)`` agrees up to ``order``, which is where Paddle stops.

    It runs inside an exponential, because Paddle cannot differentiate a constant gradient.
    """

    def inside(library):
        return lambda *xs: library.exp(library.data(function(library, *xs)) * 0.125)

    expected = theirs.gradients(inside(theirs), operands, HIGHEST_ORDER)
    assert len(expected) - 1 == order, "the highest order that Paddle gives"
    for n, pair in enumerate(
        zip(ours.gradients(inside(ours), operands, order), expected, strict=True)
    ):
        for our, their in zip(*pair, strict=True):
            np.testing.assert_allclose(
                our, their, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=f"order {n}"
            )
