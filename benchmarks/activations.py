"""Print the accuracy and speed of each activation and derivative order, in float32."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxops
from benchmarks import derivatives, references, timing
from benchmarks.catalog import STOCK_ACTIVATIONS as STOCK

ONLY = flags.DEFINE_string("only", "", "Run the operators whose name matches this pattern.")
SIZE = 2**22

paddle = timing.installed("paddle")

PARAMS = {"gelu, approximate": {"approximate": True}, "softplus": {"threshold": np.inf}}


def scan_points():
    sizes = np.r_[np.geomspace(1e-12, 0.1, 24), np.linspace(0.137, 41.3, 104)]
    return np.r_[-sizes, sizes].astype(np.float32)


def in_paddle(name, params, order, x):
    """A call that gives Paddle's derivative, or None where Paddle stops."""
    if not paddle:
        return None
    function = getattr(paddle.nn.functional, name, None) or getattr(paddle, name)
    # Paddle takes no infinite threshold, and overflows with one above 88.
    params = {"threshold": 80.0} if name == "softplus" else params
    call = functools.partial(
        derivatives.in_paddle,
        paddle,
        functools.partial(function, **params),
        order,
        paddle.to_tensor(x),
    )
    try:
        return call if call() is not None else None
    except (RuntimeError, ValueError):
        return None


def worst_error(name, params, points, order, values):
    worst = references.scaled_errors(name, order, points, values, **params).max()
    return f"{worst:.1f}" if worst < 10 else f"{worst:.0f}" if worst < 1e4 else f"{worst:.0e}"


def report(row, order, bulk):
    name, params, points = row.partition(",")[0], PARAMS.get(row, {}), scan_points()
    functions = {
        "jaxops": derivatives.in_jax(functools.partial(getattr(jaxops, name), **params), order),
        "stock": derivatives.in_jax(STOCK[row], order),
    }
    # The points to judge lead the timed array, so that one compilation serves both.
    x = jnp.asarray(np.r_[points, bulk[len(points) :]])
    calls = {key: lambda f=f: f(x).block_until_ready() for key, f in functions.items()}
    if call := in_paddle(name, params, order, np.asarray(x)):
        calls["Paddle"] = call
    errors = [
        worst_error(name, params, points, order, np.asarray(calls[key]())[: len(points)])
        if key in calls
        else "–"
        for key in ("jaxops", "stock", "Paddle")
    ]
    seconds = timing.seconds_per_call(calls)
    timing.print_row(row, order, *errors, *(timing.ratio(seconds, p) for p in ("stock", "Paddle")))


def main(_):
    timing.keep_freed_memory()
    print(f"{timing.describe_machine(jax, paddle)}; {jax.default_backend()}\n")
    timing.print_header(
        "operator", "order", "error", "stock error", "Paddle error", "× stock JAX", "× Paddle"
    )
    bulk = np.random.default_rng(0).normal(0, 2, SIZE).astype(np.float32)
    for row in STOCK:
        if re.search(ONLY.value, row):
            for order in range(3 if row in references.PIECEWISE else 5):
                report(row, order, bulk)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
