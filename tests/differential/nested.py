"""The operators by nested reverse mode, which shares no code with the one-pass ones."""

import jax
import numpy as np

import jaxops
from tests.compiling import quick_jit

# Mixed, pure and summed terms, one of them not homogeneous.
TERMS = [(0, 0), (1, 0), (2, 1), {(0, 3): 2.0, (2, 0): -1.0, (0, 2): 0.5}]
POINT = np.array([0.37, -0.61])


def nested(f, terms):
    """`jaxops.partials` from the tensors of all derivatives."""
    sums = [term if isinstance(term, dict) else {term: 1.0} for term in terms]

    def tensors(x, order):
        if order == 0:
            return f(x), []

        def below(x):
            top, lower = tensors(x, order - 1)
            return top, [*lower, top]

        return jax.jacrev(below, has_aux=True)(x)

    def function(x):
        top, lower = tensors(x, max(sum(index) for term in sums for index in term))
        by_order = [*lower, top]
        return tuple(
            sum(
                c * by_order[sum(index)][..., *np.repeat(np.arange(len(index)), index)]
                for index, c in term.items()
            )
            for term in sums
        )

    return function


def assert_agrees(f, terms=TERMS, x=POINT, reference=None, tolerance=1e-10):
    both = jaxops.partials(f, *terms), nested(reference or f, terms)
    got, expected = quick_jit(lambda x: [function(x) for function in both])(x)
    assert_trees_close(got, expected, tolerance)


def assert_trees_close(got, expected, tolerance=1e-10):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.isfinite(theirs).all()
        scale = np.abs(theirs).max(initial=1e-3)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
