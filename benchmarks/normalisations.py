"""Print the accuracy and speed of the normalisations and losses beside stock JAX, in float32."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
from absl import app, flags, logging

import jaxops
from benchmarks import timing
from jaxops.testing import check_accuracy

ONLY = flags.DEFINE_string("only", "", "Run the operators whose name matches this pattern.")
SIZE = flags.DEFINE_integer("size", 2**20, "The number of elements in a timed array.")
LENGTHS = 10, 1024

LOGITS = [[0.3, -1.2, 0.8], [12, 0, -1], [20, 0, -3], [0, -30, -31], [-20, 0, 1], [1000, 999, 998]]
VECTORS = [[0.3, -1.2, 0.8], [1000, 1000.0625, 1000.25], [300, 0.4, -0.7], [3e30, 4e30, -1e30]]

exp, log = np.frompyfunc(mpmath.exp, 1, 1), np.frompyfunc(mpmath.log, 1, 1)


def exact_logsumexp(x):
    return log(exp(x).sum())


def exact_layer_norm(x, weight):
    centered = x - x.mean()
    return centered / ((centered**2).mean() + 1e-5) ** 0.5 * weight + weight


def nothing(x):
    return ()


def first_class(x):
    return (np.zeros(len(x), np.int32),)


def one_hot(x):
    return (np.eye(1, x.shape[1], dtype=np.float32).repeat(len(x), 0),)


def per_feature(x):
    return (np.linspace(0.5, 1.5, x.shape[1], dtype=np.float32)[None],)


# jaxops, stock JAX, mpmath, the points at which errors are measured, and the other operands.
ROWS = {
    "softmax": (jaxops.softmax, jax.nn.softmax, lambda x: exp(x) / exp(x).sum(), LOGITS, nothing),
    "log_softmax": (
        jaxops.log_softmax,
        jax.nn.log_softmax,
        lambda x: x - exact_logsumexp(x),
        LOGITS,
        nothing,
    ),
    "logsumexp": (
        functools.partial(jaxops.logsumexp, axis=-1),
        functools.partial(jax.nn.logsumexp, axis=-1),
        exact_logsumexp,
        LOGITS,
        nothing,
    ),
    "logaddexp": (
        jaxops.logaddexp,
        jnp.logaddexp,
        lambda x, y: log(exp(x) + exp(y)),
        LOGITS,
        one_hot,
    ),
    "cross_entropy": (
        jaxops.cross_entropy,
        lambda x, label: optax.softmax_cross_entropy_with_integer_labels(x, label).mean(),
        lambda x, label: exact_logsumexp(x) - x[label],
        LOGITS,
        first_class,
    ),
    "cross_entropy, soft": (
        functools.partial(jaxops.cross_entropy, soft_label=True),
        lambda x, label: optax.softmax_cross_entropy(x, label).mean(),
        lambda x, label: (label * (exact_logsumexp(x) - x)).sum(),
        LOGITS,
        one_hot,
    ),
    "binary_cross_entropy_with_logits": (
        jaxops.binary_cross_entropy_with_logits,
        lambda x, label: optax.sigmoid_binary_cross_entropy(x, label).mean(),
        lambda x, label: (log(1 + exp(x)) - label * x).mean(),
        LOGITS,
        one_hot,
    ),
    "layer_norm": (
        lambda x, weight: jaxops.layer_norm(x, x.shape[-1], weight.ravel(), weight.ravel()),
        lambda x, weight: jax.nn.standardize(x) * weight + weight,
        exact_layer_norm,
        VECTORS,
        per_feature,
    ),
    "norm": (
        functools.partial(jaxops.norm, axis=-1),
        functools.partial(jnp.linalg.norm, axis=-1),
        mpmath.norm,
        VECTORS,
        nothing,
    ),
}


def worst_error(function, exact, points, others):
    """Over the orders 0 to 4."""
    points = np.float32(points)
    worst = check_accuracy(function, exact, points, *others(points), bound=math.inf).max()
    return f"{worst:.1f}" if worst < 10 else f"{worst:.0f}" if worst < 1e4 else f"{worst:.0e}"


def with_gradient(function):
    """The result and its pull-back, as a training step needs them."""

    def both(cotangent, x, *others):
        result, pull_back = jax.vjp(lambda x: function(x, *others), x)
        return result, pull_back(cotangent)

    return both


def speeds(functions, others, length):
    x = np.random.default_rng(0).normal(0, 2, (SIZE.value // length, length)).astype(np.float32)
    operands = jax.device_put([x, *others(x)])
    cotangent = jnp.ones_like(jax.eval_shape(functions["jaxops"], *operands))
    for transform, arguments in [(lambda f: f, operands), (with_gradient, [cotangent, *operands])]:
        calls = {
            key: functools.partial(jax.jit(transform(f)), *arguments)
            for key, f in functions.items()
        }
        blocking = {key: lambda f=f: jax.block_until_ready(f()) for key, f in calls.items()}
        yield timing.ratio(timing.seconds_per_call(blocking), "stock")


def main(_):
    timing.keep_freed_memory()
    print(f"{timing.describe_machine(jax, optax)}; {jax.default_backend()}\n")
    ratios = [f"× stock, rows of {n}, order {order}" for n in LENGTHS for order in (0, 1)]
    timing.print_header("operator", "error", "stock error", *ratios)
    for name, (ours, stock, exact, points, others) in ROWS.items():
        if re.search(ONLY.value, name):
            functions = {"jaxops": ours, "stock": stock}
            timing.print_row(
                name,
                *(worst_error(f, exact, points, others) for f in functions.values()),
                *(ratio for length in LENGTHS for ratio in speeds(functions, others, length)),
            )


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
