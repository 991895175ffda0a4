"""What JAX 0.10.2 would reduce wrongly on the CPU is right, for every operator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxops
from jaxops._sums import NEEDS_FENCES
from tests.primitives.test_every_primitive import RECORDS

RNG = np.random.default_rng(0)
# A fence is a select. The search takes the largest of some maxima, which involves no product.
_HARMLESS = "stablehlo.select|@_where|stablehlo.maximum"


def test_seven_axes():
    x, v = RNG.normal(size=(2, 3, 1, 2, 20, 4, 8, 8)).astype(np.float32)
    y = special.softmax(x.astype(float), 3)
    got = jax.jit(lambda x, v: jax.vjp(lambda x: jaxops.softmax(x, 3), x)[1](v)[0])(x, v)
    np.testing.assert_allclose(got, y * (v - (y * v).sum(3, keepdims=True)), atol=1e-6)


def test_the_gradient_of_an_operand_that_nested_maps_share():
    net, in_deriv = RNG.normal(size=(3, 1, 1, 16, 16, 4)), RNG.normal(size=(1, 16, 16, 4, 3))
    nlist, v = RNG.integers(16, size=(1, 16, 16)), RNG.normal(size=(3, 1, 1, 16, 3))

    def gradient(net, in_deriv, v):
        forces = jax.vmap(jax.vmap(jaxops.prod_force_se_a, (0, None, None)), (0, None, None))
        return jax.vjp(lambda in_deriv: forces(net, in_deriv, nlist), in_deriv)[1](v)[0]

    pulls = v[:, 0, 0][:, nlist[0]] - v[:, 0, 0, :, None]
    expected = np.einsum("bnkc,bnkx->nkcx", net[:, 0, 0], pulls)
    np.testing.assert_allclose(jax.jit(gradient)(net, in_deriv, v)[0], expected, atol=1e-5)


def test_a_long_sum_under_a_map_of_one():
    x, v = np.zeros((1, 10**6), np.float32), np.full((1, 10**6), 0.3, np.float32)
    slope = jax.jit(jax.vmap(lambda x, v: jax.jvp(jaxops.logsumexp, (x,), (v,))[1]))(x, v)
    np.testing.assert_allclose(slope, 0.3, rtol=1e-6)


def test_rows_that_come_from_a_tiny_matrix():
    matrix, points = RNG.normal(size=(3, 3)), RNG.normal(size=(40_001, 3))
    slopes = jax.vmap(lambda x: jax.jvp(jaxops.logsumexp, (x,), (matrix @ x,))[1])
    expected = (special.softmax(points, 1) * (points @ matrix.T)).sum(1)
    np.testing.assert_allclose(jax.jit(slopes)(points), expected, atol=1e-5)


def bare_reductions(program):
    """The reductions of floats whose operand has not passed a fence."""
    for function in program.split("func.func"):
        makers = dict(re.findall(r"(%\w+) = (?:func\.)?(?:call )?(\S+)", function))
        pattern = r"\.reduce\((%[\w#]+) .* dimensions = \[(.*)\] : \(tensor<(\S*)xf\d+>"
        for operand, axes, shape in re.findall(pattern, function):
            adds_terms = any(shape.split("x")[int(axis)] != "1" for axis in axes.split(","))
            if adds_terms and not re.match(_HARMLESS, makers.get(operand, "")):
                yield f"{shape} over {axes}, from {makers.get(operand)}"


@pytest.mark.skipif(not NEEDS_FENCES, reason="this JAX sums rightly")
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_no_reduction_is_bare_in_two_derivatives(record):
    """Comparing values would show a fault only by luck."""
    subject = record.subject()

    def value(*moving):
        leaves = dict(enumerate(subject.leaves)) | dict(zip(subject.moving, moving, strict=True))
        results = jax.tree.leaves(subject.call(*leaves.values()))
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]

    def pulled_back(function):
        def both(*moving):
            results, pull_back = jax.vjp(function, *moving)
            return results, pull_back(results)

        return both

    # The examples are small, but a map adds an axis as long as one likes.
    stacks = [
        jax.ShapeDtypeStruct((4096, *np.shape(subject.leaves[i])), "f") for i in subject.moving
    ]
    if stacks:
        program = jax.jit(jax.vmap(jax.vmap(pulled_back(pulled_back(value)))))
        stacks = [x.update(shape=(1, *x.shape)) for x in stacks]
        assert not "; ".join(bare_reductions(program.lower(*stacks).as_text()))
