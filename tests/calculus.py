"""Nested derivatives, for the tests."""

import jax


def nested_grad(function, order):
    for _ in range(order):
        function = jax.grad(function)
    return function


def derivatives(function, x, orders):
    """Each order's derivative at every element of ``x``, from one compilation."""
    return jax.jit(jax.vmap(lambda x: [nested_grad(function, n)(x) for n in orders]))(x)
