"""Physics-informed problems, and each way in JAX to take their derivatives."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet

import jaxops


class Problem(NamedTuple):
    """`terms` are as for `jaxops.partials`, and `residual(x, *their values)` is to vanish."""

    name: str
    dimensions: int
    depth: int
    width: int
    points: int
    terms: tuple
    residual: Callable

    def weights_and_points(self):
        random = np.random.default_rng(0)
        sizes = [self.dimensions, *[self.width] * self.depth, 1]
        layers = [
            (random.normal(0, m**-0.5, (m, n)).astype("f"), random.normal(0, 0.1, n).astype("f"))
            for m, n in itertools.pairwise(sizes)
        ]
        return layers, random.uniform(-1, 1, (self.points, self.dimensions)).astype("f")

    def step(self, method, activation):
        """The residual's loss and its gradient in the weights."""

        def loss(layers, points):
            def net(x):
                for w, b in layers[:-1]:
                    x = activation(x @ w + b)
                return (x @ layers[-1][0] + layers[-1][1])[0]

            residuals = jax.vmap(lambda x: self.residual(x, *method(net, x, self.terms)))(points)
            return jnp.mean(residuals**2)

        return jax.jit(jax.value_and_grad(loss))


def _laplacian(dimensions):
    return {tuple(2 * row): 1.0 for row in np.eye(dimensions, dtype=int)}


def _forced(x, u):
    return u - jnp.sin(np.pi * x).prod()


BIHARMONIC = {(4, 0): 1.0, (2, 2): 2.0, (0, 4): 1.0}
PROBLEMS = [
    Problem("Biharmonic, 2-D", 2, 3, 32, 512, (BIHARMONIC,), _forced),
    Problem(
        "Kuramoto–Sivashinsky",
        *(2, 4, 64, 1024),
        tuple({index: 1.0} for index in [(0, 0), (1, 0), (0, 1), (0, 2), (0, 4)]),
        lambda x, u, u_t, u_x, u_xx, u_xxxx: u_t + u * u_x + u_xx + u_xxxx,
    ),
    Problem("Sixth order, 1-D", 1, 3, 32, 512, ({(6,): 1.0},), _forced),
    Problem("Poisson, 2-D", 2, 4, 64, 1024, (_laplacian(2),), _forced),
    Problem("Laplacian, 50-D", 50, 4, 128, 256, (_laplacian(50),), _forced),
]


def one_pass(f, x, terms):
    return jaxops.partials(f, *terms)(x)


def _variables(index):
    return [variable for variable, order in enumerate(index) for _ in range(order)]


def _by_monomial(differentiate):
    """A method from ``differentiate(f, direction)``. Many dimensions are mapped, not unrolled."""

    def method(f, x, terms):
        axes = np.eye(len(x), dtype=x.dtype)

        def monomial(directions):
            return functools.reduce(differentiate, directions, f)(x)

        if len(x) > 2:
            return [jax.vmap(lambda axis: monomial([axis, axis]))(axes).sum()]
        return [
            sum(c * monomial(axes[_variables(index)]) for index, c in term.items())
            for term in terms
        ]

    return method


nested_grad = _by_monomial(lambda f, axis: lambda x: jax.grad(f)(x) @ axis)
nested_jvp = _by_monomial(lambda f, axis: lambda x: jax.jvp(f, (x,), (axis,))[1])


def by_hessian(f, x, terms):
    @functools.cache
    def tensor(order):
        function = jax.grad(f) if order % 2 else f
        for _ in range(order // 2):
            function = jax.hessian(function)
        return function(x)

    return [
        sum(c * tensor(sum(index))[tuple(_variables(index))] for index, c in term.items())
        if len(x) <= 2
        else jnp.trace(tensor(2))
        for term in terms
    ]


def by_jet(f, x, terms):
    def along(direction, order):
        value, series = jet.jet(f, (x,), ([direction] + [jnp.zeros_like(x)] * (order - 1),))
        return [value, *series]

    axes = np.eye(len(x), dtype=x.dtype)
    if len(x) > 2:
        return [jax.vmap(lambda axis: along(axis, 2)[2])(axes).sum()]
    if terms == (BIHARMONIC,):  # Three directions 60° apart give it.
        turns = [np.float32([math.cos(a), math.sin(a)]) for a in np.arange(3) * np.pi / 3]
        return [8 / 9 * sum(along(direction, 4)[4] for direction in turns)]
    highest = np.max([index for term in terms for index in term], axis=0)
    series = list(map(along, axes, highest))
    return [
        sum(c * series[np.argmax(index)][max(index)] for index, c in term.items()) for term in terms
    ]


def by_folx(f, x, terms):
    """folx has the Laplacian alone, so it takes powers of that, in the variables that matter."""
    import folx

    def laplacian(f):
        return lambda x: folx.forward_laplacian(f)(x).laplacian

    if len(terms) == 1:
        power = sum(next(iter(terms[0]))) // 2
        return [functools.reduce(lambda g, _: laplacian(g), range(power), f)(x)]

    def of_space(y):
        return f(jnp.concatenate([x[:1], y]))

    second = folx.forward_laplacian(of_space)(x[1:])
    u_t = jax.jvp(f, (x,), (np.float32([1, 0]),))[1]
    fourth = laplacian(laplacian(of_space))(x[1:])
    return [second.x, u_t, second.jacobian.dense_array[0], second.laplacian, fourth]


PEERS = {
    "nested `grad`": nested_grad,
    "nested `jvp`": nested_jvp,
    "`jax.hessian`": by_hessian,
    "`jet`": by_jet,
    "folx": by_folx,
}
