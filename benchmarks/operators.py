"""Print jaxops's speed relative to stock JAX and, where installed, NumPy, PyTorch and Paddle."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxops
from benchmarks import derivatives, timing
from benchmarks.timing import blocking

ONLY = flags.DEFINE_string("only", "", "Run the rows whose name and dtype match this pattern.")
POWERS = flags.DEFINE_list("powers", "10,16,22", "The sizes, as powers of two.")

torch, paddle = timing.installed("torch"), timing.installed("paddle")
PEERS = ("stock JAX", "`HIGHEST`", "NumPy", "PyTorch", "Paddle")
# Beyond this order, the eager libraries' graphs of whole arrays exhaust memory.
HIGHEST_EAGER_ORDER = 4


def tanh_calls(order, dtype, size):
    x = np.random.default_rng(0).normal(0, 2, size).astype(dtype)
    calls = {
        "jaxops": blocking(derivatives.in_jax(jaxops.tanh, order), x),
        "stock JAX": blocking(derivatives.in_jax(jnp.tanh, order), x),
    }
    accurate = functools.partial(jax.lax.tanh, accuracy=jax.lax.AccuracyMode.HIGHEST)
    calls["`HIGHEST`"] = blocking(derivatives.in_jax(accurate, order), x)
    if order == 0:
        calls["NumPy"] = lambda: np.tanh(x)
    if torch and order <= HIGHEST_EAGER_ORDER:
        calls["PyTorch"] = functools.partial(
            derivatives.in_torch, torch, torch.tanh, order, torch.from_numpy(x)
        )
    if paddle and order <= HIGHEST_EAGER_ORDER:
        calls["Paddle"] = functools.partial(
            derivatives.in_paddle, paddle, paddle.tanh, order, paddle.to_tensor(x)
        )
    return calls


def mod_calls(dtype, size):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 1000, size), rng.uniform(1, 10, size) * rng.choice([-1, 1], size)
    x, y = x.astype(dtype), y.astype(dtype)
    calls = {
        "jaxops": blocking(jax.jit(jaxops.mod), x, y),
        "stock JAX": blocking(jax.jit(jnp.mod), x, y),
        "NumPy": lambda: np.mod(x, y),
    }
    if torch:
        calls["PyTorch"] = functools.partial(torch.remainder, *map(torch.from_numpy, (x, y)))
    if paddle:
        calls["Paddle"] = functools.partial(paddle.remainder, *map(paddle.to_tensor, (x, y)))
    return calls


def sampler_calls(ours, stock, dtype, size):
    key = jax.random.key(0)
    return {
        "jaxops": blocking(jax.jit(lambda key: ours(key, (size,), dtype=dtype)), key),
        "stock JAX": blocking(jax.jit(lambda key: stock(key, shape=(size,), dtype=dtype)), key),
    }


def plain_calls(ours, stock, in_numpy, in_eager, dtype, size):
    """PyTorch and Paddle share the name ``in_eager``."""
    calls = sampler_calls(ours, stock, dtype, size)
    calls["NumPy"] = functools.partial(getattr(np.random.default_rng(0), in_numpy), size, dtype)
    if torch:
        calls["PyTorch"] = functools.partial(
            getattr(torch, in_eager), size, dtype=getattr(torch, dtype)
        )
    if paddle:
        calls["Paddle"] = functools.partial(getattr(paddle, in_eager), [size], dtype)
    return calls


gaussian_calls = functools.partial(
    plain_calls, jaxops.gaussian_random, jax.random.normal, "standard_normal", "randn"
)
uniform_calls = functools.partial(
    plain_calls, jaxops.uniform_random, jax.random.uniform, "random", "rand"
)


def truncated_calls(a, b, dtype, size):
    calls = sampler_calls(
        functools.partial(jaxops.truncated_gaussian_random, a=a, b=b),
        functools.partial(jax.random.truncated_normal, lower=a, upper=b),
        dtype,
        size,
    )
    if torch and a < 0:  # The eager libraries collapse in the tails.
        calls["PyTorch"] = lambda: torch.nn.init.trunc_normal_(
            torch.empty(size, dtype=getattr(torch, dtype)), a=a, b=b
        )
    if paddle and a < 0:
        calls["Paddle"] = lambda: paddle._C_ops.truncated_gaussian_random(
            [size], 0.0, 1.0, 0, a, b, getattr(paddle, dtype), paddle.CPUPlace()
        )
    return calls


def masking_calls(name, stock, dtype, size):
    key, x = jax.random.key(0), np.random.default_rng(0).random(size, dtype)
    calls = {
        "jaxops": blocking(jax.jit(getattr(jaxops, name)), key, x),
        "stock JAX": blocking(jax.jit(stock), key, x),
    }
    if torch:
        function = torch.bernoulli if name == "bernoulli" else torch.nn.functional.dropout
        calls["PyTorch"] = functools.partial(function, torch.from_numpy(x))
    if paddle:
        function = paddle.bernoulli if name == "bernoulli" else paddle.nn.functional.dropout
        calls["Paddle"] = functools.partial(function, paddle.to_tensor(x))
    return calls


def stock_bernoulli(key, x):
    return jax.random.bernoulli(key, x).astype(x.dtype)


def stock_dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x / 0.5, 0)


def eager_calls():
    x, key = jnp.linspace(1, 2, 16), jax.random.key(0)
    yield "tanh", lambda: jaxops.tanh(x), lambda: jnp.tanh(x)
    yield "mod", lambda: jaxops.mod(x, 3.0), lambda: jnp.mod(x, 3.0)
    yield (
        "gaussian",
        lambda: jaxops.gaussian_random(key, (16,)),
        lambda: jax.random.normal(key, (16,)),
    )
    yield (
        "truncated",
        lambda: jaxops.truncated_gaussian_random(key, (16,)),
        lambda: jax.random.truncated_normal(key, -2.0, 2.0, (16,)),
    )


FLOATS = ("float32", "float64")
ROWS = [
    *((f"tanh, order {n}", functools.partial(tanh_calls, n), FLOATS) for n in (0, 1, 2, 3, 4, 8)),
    ("mod", mod_calls, (*FLOATS, "int32", "int64")),
    ("gaussian", gaussian_calls, FLOATS),
    ("truncated to ±2", functools.partial(truncated_calls, -2.0, 2.0), FLOATS),
    ("truncated to [5, 6]", functools.partial(truncated_calls, 5.0, 6.0), FLOATS),
    ("uniform", uniform_calls, FLOATS),
    ("bernoulli", functools.partial(masking_calls, "bernoulli", stock_bernoulli), FLOATS),
    ("dropout", functools.partial(masking_calls, "dropout", stock_dropout), FLOATS),
]


def report(name, dtype, size, calls):
    seconds = timing.seconds_per_call(calls)
    ratios = (timing.ratio(seconds, peer) for peer in PEERS)
    timing.print_row(name, dtype, size, timing.duration(seconds["jaxops"]), *ratios)


def main(_):
    timing.keep_freed_memory()
    print(f"{timing.describe_machine(jax, np, torch, paddle)}; {jax.default_backend()}\n")
    timing.print_header("operator", "dtype", "elements", "jaxops", *(f"× {p}" for p in PEERS))
    for name, calls, dtypes in ROWS:
        for dtype, power in itertools.product(dtypes, map(int, POWERS.value)):
            if re.search(ONLY.value, f"{name} {dtype}"):
                with jax.enable_x64(dtype.endswith("64")):
                    report(name, dtype, f"2^{power}", calls(dtype, 2**power))
    for name, ours, stock in eager_calls():
        if re.search(ONLY.value, f"eager {name}"):
            calls = {"jaxops": blocking(ours), "stock JAX": blocking(stock)}
            report(f"eager {name}", "float32", 16, calls)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
