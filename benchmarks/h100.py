"""Compile for an NVIDIA H100 without one. This shows kernels and memory, but runs nothing."""

import functools
import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax.experimental import topologies

from benchmarks import h100_deepmd, timing
from benchmarks.catalog import CASES, NORMALISATIONS
from benchmarks.pinn_problems import PEERS, PROBLEMS, one_pass

ONLY = flags.DEFINE_string("only", "", "Compile the rows whose name matches this pattern.")
NETWORKS = flags.DEFINE_bool("networks", False, "Add the peers' training steps, slowly.")
MOST_NETWORK_KERNELS = 193  # Of the five steps together: 60% of those with a product per channel.
SIZE = 2**22
MEMORY = 84_929_347_584
# The card, in the fields of XLA's GpuTargetConfigProto.
CARD = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 52_428_800,
    "device_memory_size": MEMORY,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 }",
}
# Instructions that launch nothing.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
CALLS = {"while", "conditional", "call"}
# On a real card a long sort by one 32-bit key goes to CUB: two launches for each byte, and set-up.
RADIX_SORT_LAUNCHES = 11


class Cost(NamedTuple):
    kernels: int
    """A loop's body and each branch of a conditional count once."""
    temporary_bytes: int
    launches: int
    """A loop's body counts once for each pass, and a long sort for each of its own."""


@functools.cache
def card():
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA"'
        ' device_description_str: "NVIDIA H100"'
        " dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def cost(jitted, *arguments, passes=None, **keywords):
    """`passes` has the trips of loops whose length is data, by their scope; others take one."""

    def on_card(x):
        is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card()) if is_array else x

    arguments, keywords = jax.tree.map(on_card, (arguments, keywords))
    compiled = jitted.lower(*arguments, **keywords).compile()
    text = compiled.as_text()
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Cost(count_kernels(text), temporary, count_kernels(text, passes or {}))


def count_kernels(hlo, passes=None):
    """With `passes`, count launches."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def trips(line):
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
            return int(known[1])
        return next((n for scope, n in passes.items() if f'{scope}/while"' in line), 1)

    def count(name):
        total = 0
        for line in bodies[name].splitlines():
            opcode = re.search(r"[\])}] ([a-z-]+)\(", line)[1]
            if opcode in CALLS:
                inner = sum(map(count, bodies.keys() & re.findall(r"%[\w.-]+", line)))
                total += inner * (1 if passes is None else trips(line))
            elif opcode not in FREE and not opcode.endswith("-done"):
                is_sort = opcode in ("sort", "fusion", "custom-call") and '/sort"' in line
                length = re.search(r"(\d+)\]", line)
                is_long = is_sort and passes is not None and int(length[1]) > 1024
                total += RADIX_SORT_LAUNCHES if is_long else 1
        return total

    return count("ENTRY")


def mebibytes(size):
    return f"{size / 2**20:,.0f}"


def report_operators():
    """Print the table, and return the operators that take more kernels than they may."""
    columns = "kernels", "stock kernels", "temporary MiB", "stock MiB"
    timing.print_header("operator, orders 0 / 1 / 2", *columns)
    excessive = []
    for case in (case for case in CASES if re.search(ONLY.value, case.name)):
        operands = case.operands(SIZE)
        ours, stock = (
            [
                cost(jax.jit(case.derivative(function, order), keep_unused=True), *operands)
                for order in (case.orders if function else ())
            ]
            for function in (case.ours, case.stock)
        )
        kernels = [[str(each.kernels) for each in costs] for costs in (ours, stock)]
        memory = [[mebibytes(each.temporary_bytes) for each in costs] for costs in (ours, stock)]
        timing.print_row(case.name, *(" / ".join(cells) or "–" for cells in kernels + memory))
        if case.kind != "structured" or case in NORMALISATIONS:
            for order, a, b in zip(case.orders, ours, stock, strict=True):
                # Accuracy takes further passes over a row, which XLA cannot always fuse.
                if a.kernels > (2 * b.kernels + 1 if case in NORMALISATIONS else b.kernels):
                    excessive.append(f"{case.name}, order {order}")
    return excessive


def report_networks():
    peers = {k: v for k, v in PEERS.items() if k.startswith("nested") and NETWORKS.value}
    methods, total = {"jaxops": one_pass} | peers, 0
    timing.print_header("training step: kernels, temporary MiB", *methods)
    for problem in (p for p in PROBLEMS if re.search(ONLY.value, p.name)):
        arguments = problem.weights_and_points()
        costs = [cost(problem.step(method, jnp.tanh), *arguments) for method in methods.values()]
        total += costs[0].kernels
        timing.print_row(
            problem.name, *(f"{c.kernels}, {mebibytes(c.temporary_bytes)}" for c in costs)
        )
    return [f"the networks' steps, {total} in all"] * (total > MOST_NETWORK_KERNELS)


def main(_):
    print(f"Compiled for an H100 by JAX {jax.__version__}\n")
    excessive = report_operators()
    if re.search(ONLY.value, "DeePMD"):
        print()
        excessive += h100_deepmd.report(cost, MEMORY)
    print()
    excessive += report_networks()
    if excessive:
        sys.exit(f"These take too many kernels: {'; '.join(excessive)}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
