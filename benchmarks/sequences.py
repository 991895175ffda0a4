"""Time and memory of the sequence operators on skewed lengths, as a Markdown table.

    python benchmarks/sequences.py [--sequences=4096] [--mean_length=64]

Ratios are the other way's cost over jaxops's, so above 1 jaxops wins. The other ways get a head
start: their segment ids, padded batch and mask are made beforehand, while jaxops starts from the
offsets. Memory is what XLA allots to arguments, temporaries and results.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from jaxops import LoDTensor
from jaxops.primitives.sequence import sequence_pool, sequence_softmax

SEQUENCES = flags.DEFINE_integer("sequences", 4096, "Sequences in the batch.", lower_bound=128)
MEAN_LENGTH = flags.DEFINE_integer("mean_length", 64, "Their mean length.", lower_bound=1)
WIDTH = flags.DEFINE_integer("width", 8, "Columns in the wide cases.", lower_bound=1)
REPEATS = flags.DEFINE_integer("repeats", 15, "Timed calls, of which the fastest counts.", 1)

SKEW = 100


def skewed_lengths(rng: np.random.Generator) -> np.ndarray:
    """Geometric lengths, and one that is SKEW times the mean."""
    others = SEQUENCES.value - 1
    shares = rng.exponential(size=others)
    lengths = rng.multinomial((SEQUENCES.value - SKEW) * MEAN_LENGTH.value, shares / shares.sum())
    return np.insert(lengths, others // 2, SKEW * MEAN_LENGTH.value)


def by_offsets(operation: str, x: jax.Array, offsets: jax.Array) -> jax.Array:
    tensor = LoDTensor(x, [offsets])
    if operation == "softmax":
        return sequence_softmax(tensor).data
    return sequence_pool(tensor, operation)


def by_segments(operation: str, x: jax.Array, ids: jax.Array, lengths: jax.Array) -> jax.Array:
    options: dict[str, Any] = {"num_segments": len(lengths), "indices_are_sorted": True}
    if operation == "softmax":
        shift = jax.ops.segment_max(jax.lax.stop_gradient(x), ids, **options)
        weights = jnp.exp(x - shift[ids])
        return weights / jax.ops.segment_sum(weights, ids, **options)[ids]
    if operation == "max":
        return jnp.where(lengths > 0, jax.ops.segment_max(x, ids, **options), 0)
    total = jax.ops.segment_sum(x, ids, **options)
    return total if operation == "sum" else total / jnp.maximum(lengths, 1)


def by_padding(operation: str, x: jax.Array, mask: jax.Array, lengths: jax.Array) -> jax.Array:
    if operation == "softmax":
        return jax.nn.softmax(x, axis=1, where=mask)
    if operation == "max":
        return jnp.where(lengths > 0, jnp.where(mask, x, -jnp.inf).max(1), 0)
    total = jnp.where(mask, x, 0).sum(1)
    return total if operation == "sum" else total / jnp.maximum(lengths, 1)


def measure(
    function: Callable[..., jax.Array], operation: str, gradient: bool, arguments: tuple[Any, ...]
) -> tuple[float, int, np.ndarray]:
    """Seconds, bytes, and the result."""

    def value(*arrays: jax.Array) -> jax.Array:
        return function(operation, *arrays)

    timed = jax.grad(lambda *arrays: jnp.square(value(*arrays)).sum()) if gradient else value
    compiled = jax.jit(timed).lower(*arguments).compile()
    result, seconds = np.asarray(compiled(*arguments)), []
    for _ in range(REPEATS.value):
        start = time.perf_counter()
        compiled(*arguments).block_until_ready()
        seconds.append(time.perf_counter() - start)
    stats = compiled.memory_analysis()
    size = stats.argument_size_in_bytes + stats.temp_size_in_bytes + stats.output_size_in_bytes
    return min(seconds), size, result


def table_rows(lengths: np.ndarray, width: int, rng: np.random.Generator) -> Iterator[str]:
    x = rng.normal(size=(lengths.sum(), width)).astype(np.float32)
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((*mask.shape, width), np.float32)
    padded[mask] = x
    ids = np.repeat(np.arange(len(lengths)), lengths)
    ways = {
        by_offsets: jax.device_put((x, np.cumulative_sum(lengths, include_initial=True))),
        by_segments: jax.device_put((x, ids, lengths[:, None])),
        by_padding: jax.device_put((padded, mask[..., None], lengths[:, None])),
    }
    for operation in ["sum", "average", "max"] + ["softmax"] * (width == 1):
        for gradient in (False, True):
            (seconds, size, ours), *others = (
                measure(function, operation, gradient, arguments)
                for function, arguments in ways.items()
            )
            ratios = []
            for other_seconds, other_size, result in others:
                result = result[mask] if result.ndim == 3 else result
                np.testing.assert_allclose(ours, result, rtol=1e-3, atol=1e-4 * abs(ours).max())
                ratios += [f"{other_seconds / seconds:.1f}×", f"{other_size / size:.1f}×"]
            case = f"{operation}, gradient" if gradient else operation
            yield f"| {case} | {width} | {seconds * 1e3:.3f} | {' | '.join(ratios)} |"


def main(_: list[str]) -> None:
    rng = np.random.default_rng(0)
    lengths = skewed_lengths(rng)
    print(
        f"{len(lengths)} sequences of mean length {lengths.mean():.0f}, the longest "
        f"{lengths.max()}; float32, JAX {jax.__version__}, {jax.default_backend()}.\n\n"
        "| operation | columns | jaxops, ms | `segment_*`: time | memory "
        "| pad and mask: time | memory |\n"
        "|---|--:|--:|--:|--:|--:|--:|"
    )
    for width in dict.fromkeys((1, WIDTH.value)):
        for row in table_rows(lengths, width, rng):
            print(row, flush=True)


if __name__ == "__main__":
    app.run(main)
