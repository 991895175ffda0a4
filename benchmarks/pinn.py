"""Print the cost of a physics-informed network's training step, in one pass and by JAX's ways."""

import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxops
from benchmarks import timing
from benchmarks.pinn_problems import PEERS, PROBLEMS, one_pass

ONLY = flags.DEFINE_string("only", "", "Run the problems whose name matches this pattern.")
SWAP = flags.DEFINE_bool("swap", False, "Time each peer with jaxops.tanh beside jnp.tanh instead.")
ROUNDS = flags.DEFINE_integer("rounds", 31, "How often the competitors take turns.")
BRIEF = flags.DEFINE_bool("brief", False, "Compare with nested jvp alone, and compile only once.")
NESTED_GRAD = next(iter(PEERS))


def prepared(problem, method, activation):
    """A call of the step, the seconds to trace and compile it, and its temporary bytes."""
    arguments = jax.device_put(problem.weights_and_points())
    jax.clear_caches()
    start = time.perf_counter()
    step = problem.step(method, activation).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    return timing.blocking(step, *arguments), seconds, step.memory_analysis().temp_size_in_bytes


def check_agreement(calls):
    ours, *others = (np.concatenate(jax.tree.leaves(call()), axis=None) for call in calls.values())
    for theirs in others:
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def compare(problem):
    methods = {"jaxops": one_pass, **PEERS}
    steps = {name: prepared(problem, method, jnp.tanh) for name, method in methods.items()}
    calls = {name: step[0] for name, step in steps.items()}
    check_agreement(calls)
    seconds = timing.seconds_per_call(calls, ROUNDS.value)
    ours, theirs = (
        min(steps[name], prepared(problem, methods[name], jnp.tanh), key=lambda step: step[1])
        for name in ("jaxops", NESTED_GRAD)
    )
    timing.print_row(
        problem.name,
        f"{problem.depth}×{problem.width}, {problem.points}",
        timing.duration(seconds["jaxops"]),
        *(timing.ratio(seconds, peer) for peer in PEERS),
        f"{ours[1]:.1f} / {theirs[1]:.1f}",
        f"{ours[2] / 2**20:.0f} / {theirs[2] / 2**20:.0f}",
    )


def compare_briefly(problem):
    methods = {"jaxops": one_pass, "peer": PEERS["nested `jvp`"]}
    steps = {name: prepared(problem, method, jnp.tanh) for name, method in methods.items()}
    check_agreement(calls := {name: step[0] for name, step in steps.items()})
    seconds = timing.seconds_per_call(calls, ROUNDS.value)
    cells = timing.duration(seconds["jaxops"]), timing.ratio(seconds, "peer")
    timing.print_row(problem.name, *cells, " / ".join(f"{x[1]:.1f}" for x in steps.values()))


def swap(problem):
    ratios = []
    for method in PEERS.values():
        activations = {"jaxops": jaxops.tanh, "stock": jnp.tanh}
        calls = {name: prepared(problem, method, f)[0] for name, f in activations.items()}
        check_agreement(calls)
        ratios.append(timing.ratio(timing.seconds_per_call(calls, ROUNDS.value), "stock"))
    timing.print_row(problem.name, *ratios)


def main(_):
    timing.keep_freed_memory()
    print(f"{timing.describe_machine(jax, timing.installed('folx'))}; {jax.default_backend()}\n")
    if SWAP.value:
        timing.print_header("problem", *PEERS)
    elif BRIEF.value:
        timing.print_header("problem", "jaxops", "× nested `jvp`", "compiling, s: jaxops / peer")
    else:
        ratios = (f"× {peer}" for peer in PEERS)
        costs = (f"{cost}: jaxops / {NESTED_GRAD}" for cost in ("compiling, s", "MiB"))
        timing.print_header("problem", "net, points", "jaxops", *ratios, *costs)
    jax.jit(jnp.tanh)(0.0)  # The compiler's own start-up belongs to no competitor.
    for problem in PROBLEMS:
        if re.search(ONLY.value, problem.name):
            (swap if SWAP.value else compare_briefly if BRIEF.value else compare)(problem)


if __name__ == "__main__":
    logging.set_verbosity(logging.ERROR)
    app.run(main)
