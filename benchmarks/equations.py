"""Print the cost of `differential` and `ntk`, and of solving the plate of the notebook."""

import itertools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax.flatten_util import ravel_pytree

import jaxops
from benchmarks import timing

ONLY = flags.DEFINE_string("only", "", "Run the parts whose name matches this pattern.")
RANDOM = np.random.default_rng(0)
NOTEBOOK = Path(__file__).resolve().parent.parent / "notebooks/fourth_order_equation.ipynb"


def new_layers(inputs, width, depth=4):
    sizes = itertools.pairwise([inputs, *[width] * depth, 1])
    return [(np.float32(RANDOM.normal(0, m**-0.5, (m, n))), np.zeros(n, "f")) for m, n in sizes]


def net(x, layers):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return (x @ layers[-1][0] + layers[-1][1])[..., 0]


def step(residual, batched=False):
    each = residual if batched else jax.vmap(residual, (0, None))
    return jax.jit(jax.value_and_grad(lambda layers, x: jnp.mean(each(x, layers) ** 2)))


def agreeing(programs, *arguments):
    """The programs, compiled and checked against the first."""
    compiled = {name: f.lower(*arguments).compile() for name, f in programs.items()}
    ours, *others = (ravel_pytree(f(*arguments))[0] for f in compiled.values())
    for theirs in others:
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
    return compiled


def report(name, programs, *arguments):
    compiled = agreeing(programs, *arguments)
    seconds = timing.seconds_per_call(
        {k: timing.blocking(f, *arguments) for k, f in compiled.items()}
    )
    for label, f in compiled.items():
        # XLA counts a loop's body once.
        work = "–" if " while(" in f.as_text() else f"{f.cost_analysis()['flops'] / 1e9:.3f}"
        memory = f"{f.memory_analysis().temp_size_in_bytes / 2**20:.0f}"
        timing.print_row(name, label, timing.duration(seconds[label]), work, memory)


def black_scholes(size=30):
    correlation = np.float32(np.linalg.cholesky(0.04 * (0.7 * np.eye(size) + 0.3)))

    def equation(u, z, layers):
        prices = np.s_[1:]
        diffusion = u.laplacian(prices, along=z[prices, None] * correlation)
        return u.d(0) + 0.5 * diffusion + 0.05 * (z[prices] @ u.grad(prices) - u.value)

    def by_hessian(z, layers):
        (value, slope), sigma = jax.value_and_grad(net)(z, layers), z[1:, None] * correlation
        hessian = jax.hessian(lambda x: net(jnp.append(z[:1], x), layers))(z[1:])
        return (
            slope[0] + 0.5 * jnp.sum(sigma @ sigma.T * hessian) + 0.05 * (z[1:] @ slope[1:] - value)
        )

    programs = {
        "jaxops": step(jaxops.differential(equation)(net)),
        "`jax.hessian`": step(by_hessian),
    }
    points = np.float32(RANDOM.uniform(0.5, 1.5, (256, size + 1)))
    report("Black–Scholes, 30-D, 4×128, 256", programs, new_layers(size + 1, 128), points)


def allen_cahn():
    def equation(u, z, layers):
        return u.d(0) - 1e-4 * u.d(1, 1) + 5 * u**3 - 5 * u

    def by_partials(z, layers):
        u, u_t, u_xx = jaxops.partials(net, (0, 0), (1, 0), (0, 2))(z, layers)
        return u_t - 1e-4 * u_xx + 5 * u**3 - 5 * u

    programs = {
        "jaxops": step(jaxops.differential(equation)(net)),
        "with `batch_ndim=1`": step(jaxops.differential(equation, 1)(net), batched=True),
        "separate `partials`": step(by_partials),
    }
    points = np.float32(RANDOM.uniform(-1, 1, (4096, 2)))
    report("Allen–Cahn, 4×256, 4096", programs, new_layers(2, 256), points)


def kernel():
    def residual(layers, x):
        return jaxops.laplacian(net)(x, layers) - jnp.sin(np.pi * x).prod()

    def jacobians(layers, points):
        leaves = jax.tree.leaves(jax.vmap(jax.grad(residual), (None, 0))(layers, points))
        return [x.reshape(len(points), -1) for x in leaves]

    arguments = new_layers(2, 256), np.float32(RANDOM.uniform(-1, 1, (1024, 2)))
    for name, diagonal, product in [
        ("its diagonal", True, lambda j: (j * j).sum(axis=1)),
        ("Poisson's kernel, 4×256, 1024", False, lambda j: j @ j.T),
    ][::-1]:
        plain = jax.jit(lambda *given, product=product: sum(map(product, jacobians(*given))))
        report(
            name,
            {"jaxops": jax.jit(jaxops.ntk(residual, diagonal)), "`vmap(grad)`": plain},
            *arguments,
        )


def plate(goal=1.5e-3, limit=120):
    """The notebook's own functions, for three seeds."""
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    names = {}
    exec("\n".join(["".join(x["source"]) for x in cells if x["cell_type"] == "code"][:-1]), names)
    print()
    timing.print_header("the plate", "seed", f"s to {goal}", "s in all", "least error")
    for seed, name in itertools.product(
        range(3), ("stock JAX, Adam", "jaxops, Levenberg–Marquardt")
    ):
        jax.clear_caches()
        errors = itertools.islice(names["METHODS"][name](seed), 600)
        seconds, errors = names["follow"](errors, limit)
        reached = next((f"{t:.1f}" for t, e in zip(seconds, errors, strict=True) if e <= goal), "–")
        timing.print_row(name, seed, reached, f"{seconds[-1]:.0f}", f"{min(errors):.1e}")


def main(_):
    timing.keep_freed_memory()
    print(f"{timing.describe_machine(jax)}; {jax.default_backend()}\n")
    timing.print_header("problem, net, points", "method", "time", "GFLOP", "temporary MiB")
    for part in (black_scholes, allen_cahn, kernel, plate):
        if re.search(ONLY.value, part.__name__):
            part()


if __name__ == "__main__":
    logging.set_verbosity(logging.ERROR)
    app.run(main)
