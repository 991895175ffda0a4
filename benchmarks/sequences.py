"""Print the time and memory of pooling, softmax and convolution on skewed lengths, in float32.

Ratios are the other way's cost over jaxops's, so above 1 jaxops wins. jaxops starts from the
offsets. `jax.ops.segment_*` runs twice: from the offsets too, and with its ids made beforehand.
Pad-and-mask gets its padded batch and its mask made beforehand. Memory is what XLA allots to
arguments, temporaries and results. Pooling by "average" and "sqrt" runs the kernel of "sum".

Convolution runs beside five plain ways to write it, from the offsets, and the fastest is shown.
"""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

from benchmarks import timing
from jaxops import LoDTensor, sequence_conv, sequence_pool, sequence_softmax

SEQUENCES = flags.DEFINE_integer("sequences", 1024, "Sequences in the batch.", lower_bound=128)
MEAN_LENGTH = flags.DEFINE_integer("mean_length", 128, "Their mean length.", lower_bound=1)
WIDTH = flags.DEFINE_integer("width", 4, "Columns in the wide cases.", lower_bound=1)

SKEW = 100
# Pad-and-mask is too slow to take turns with the others, and would empty the caches for them.
PADDED_CALLS = 2
FILTER_SIZE = 3
PLAIN_CONVOLUTIONS = [
    "gather",
    "shift, one product",
    "shift, a product per tap",
    "one product, shift",
    "a product per tap, shift",
]
COLUMNS_AND_FILTERS = [(1, 1), (4, 4), (32, 32), (64, 8), (8, 64)]

Way = tuple[Callable[..., jax.Array], tuple[jax.Array, ...]]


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


def by_ids(operation: str, x: jax.Array, ids: jax.Array, lengths: jax.Array) -> jax.Array:
    options: dict[str, Any] = {"num_segments": len(lengths), "indices_are_sorted": True}
    if operation == "softmax":
        shift = jax.ops.segment_max(jax.lax.stop_gradient(x), ids, **options)
        weights = jnp.exp(x - shift[ids])
        return weights / jax.ops.segment_sum(weights, ids, **options)[ids]
    if operation == "max":
        return jnp.where(lengths > 0, jax.ops.segment_max(x, ids, **options), 0)
    return jax.ops.segment_sum(x, ids, **options)


def ids_of(offsets: jax.Array, rows: int) -> jax.Array:
    return jnp.repeat(jnp.arange(len(offsets) - 1), jnp.diff(offsets), total_repeat_length=rows)


def by_repeated_ids(operation: str, x: jax.Array, offsets: jax.Array) -> jax.Array:
    return by_ids(operation, x, ids_of(offsets, len(x)), jnp.diff(offsets)[:, None])


def by_padding(operation: str, x: jax.Array, mask: jax.Array, lengths: jax.Array) -> jax.Array:
    if operation == "softmax":
        return jax.nn.softmax(x, axis=1, where=mask)
    if operation == "max":
        return jnp.where(lengths > 0, jnp.where(mask, x, -jnp.inf).max(1), 0)
    return jnp.where(mask, x, 0).sum(1)


def competitors(x: np.ndarray, lengths: np.ndarray, mask: np.ndarray) -> dict[str, Way]:
    offsets = np.cumulative_sum(lengths, include_initial=True)
    ids = np.repeat(np.arange(len(lengths)), lengths)
    padded = np.zeros((*mask.shape, x.shape[1]), x.dtype)
    padded[mask] = x
    return {
        "jaxops": (by_offsets, jax.device_put((x, offsets))),
        "offsets": (by_repeated_ids, jax.device_put((x, offsets))),
        "ids": (by_ids, jax.device_put((x, ids, lengths[:, None]))),
        "padded": (by_padding, jax.device_put((padded, mask[..., None], lengths[:, None]))),
    }


def prepare(way: Way, operation: str, gradient: bool) -> tuple[Callable[[], jax.Array], int]:
    """A compiled call that waits for its result, and the bytes that it needs."""
    function, arguments = way
    value = functools.partial(function, operation)
    timed = jax.grad(lambda *arrays: jnp.square(value(*arrays)).sum()) if gradient else value
    compiled = jax.jit(timed).lower(*arguments).compile()
    stats = compiled.memory_analysis()
    size = stats.argument_size_in_bytes + stats.temp_size_in_bytes + stats.output_size_in_bytes
    return lambda: compiled(*arguments).block_until_ready(), size


def check_agreement(calls: dict[str, Callable[[], jax.Array]], mask: np.ndarray) -> None:
    ours = np.asarray(calls["jaxops"]())
    for name in calls.keys() - {"jaxops"}:
        result = np.asarray(calls[name]())
        result = result[mask] if result.ndim == 3 else result
        np.testing.assert_allclose(
            ours, result, rtol=1e-3, atol=1e-4 * abs(ours).max(), equal_nan=False, err_msg=name
        )


def report(ways: dict[str, Way], mask: np.ndarray, operation: str, gradient: bool) -> None:
    calls, sizes = {}, {}
    for name, way in ways.items():
        calls[name], sizes[name] = prepare(way, operation, gradient)
    check_agreement(calls, mask)
    padded = min(timeit.repeat(calls.pop("padded"), number=1, repeat=PADDED_CALLS))
    seconds = timing.seconds_per_call(calls) | {"padded": padded}
    timing.print_row(
        f"{operation}, gradient" if gradient else operation,
        ways["jaxops"][1][0].shape[1],
        timing.duration(seconds["jaxops"]),
        *(timing.ratio(seconds, peer) for peer in ("offsets", "ids", "padded")),
        timing.ratio(sizes, "padded"),
    )


def convolve(way: str, x: jax.Array, filter: jax.Array, offsets: jax.Array) -> jax.Array:
    if way == "jaxops":
        return sequence_conv(LoDTensor(x, [offsets]), filter).data
    ids, taps = ids_of(offsets, len(x)), jnp.split(filter, FILTER_SIZE)
    distances = np.arange(FILTER_SIZE) - FILTER_SIZE // 2

    def shifted(rows: jax.Array, distance: int) -> jax.Array:
        widths = [(-distance, distance, 0), (0, 0, 0)]
        same = jax.lax.pad(ids, -1, widths[:1]) == ids
        return jnp.where(same[:, None], jax.lax.pad(rows, 0.0, widths), 0)

    if way == "gather":
        rows = jnp.arange(len(x))[:, None] + distances
        inside = (rows >= offsets[ids, None]) & (rows < offsets[ids + 1, None])
        windows = jnp.where(inside[..., None], x.at[rows].get(mode="clip"), 0)
        return windows.reshape(len(x), -1) @ filter
    if way == "shift, one product":
        return jnp.hstack([shifted(x, d) for d in distances]) @ filter
    if way == "shift, a product per tap":
        return sum(shifted(x, d) @ tap for d, tap in zip(distances, taps, strict=True))
    if way == "one product, shift":
        return sum(map(shifted, jnp.split(x @ jnp.hstack(taps), FILTER_SIZE, 1), distances))
    return sum(map(shifted, [x @ tap for tap in taps], distances))


def report_convolution(operands: tuple[jax.Array, ...], gradient: bool) -> None:
    """The gradient is in both the rows and the filter."""

    def compiled(way: str) -> Callable[[], Any]:
        value = functools.partial(convolve, way)
        timed = jax.grad(lambda *xs: jnp.square(value(*xs)).sum(), (0, 1)) if gradient else value
        function = jax.jit(timed)
        return lambda: jax.block_until_ready(jax.tree.leaves(function(*operands)))

    calls = {way: compiled(way) for way in ["jaxops", *PLAIN_CONVOLUTIONS]}
    for way in PLAIN_CONVOLUTIONS:
        for ours, plain in zip(calls["jaxops"](), calls[way](), strict=True):
            np.testing.assert_allclose(ours, plain, atol=1e-3 * abs(ours).max(), err_msg=way)
    seconds = timing.seconds_per_call(calls)
    fastest = min(PLAIN_CONVOLUTIONS, key=seconds.__getitem__)
    timing.print_row(
        "convolution, gradient" if gradient else "convolution",
        *(array.shape[1] for array in operands[:2]),
        timing.duration(seconds["jaxops"]),
        timing.ratio(seconds, fastest),
        fastest,
    )


def main(_: list[str]) -> None:
    timing.keep_freed_memory()
    rng = np.random.default_rng(0)
    lengths = skewed_lengths(rng)
    mask = np.arange(lengths.max()) < lengths[:, None]
    print(
        f"{timing.describe_machine(jax)}; {jax.default_backend()}; {len(lengths)} sequences of "
        f"mean length {lengths.mean():.0f}, the longest {lengths.max()}\n"
    )
    timing.print_header(
        *("operation", "columns", "jaxops"),
        *("× `segment_*` from offsets", "× `segment_*` with ids ready"),
        *("× pad and mask", "× its memory"),
    )
    for width in dict.fromkeys((1, WIDTH.value)):
        x = rng.normal(size=(lengths.sum(), width)).astype(np.float32)
        ways = competitors(x, lengths, mask)
        for operation in ["sum", "max"] + ["softmax"] * (width == 1):
            for gradient in (False, True):
                report(ways, mask, operation, gradient)
    print()
    timing.print_header(
        "operation", "columns", "filters", "jaxops", "× fastest plain way", "that way"
    )
    offsets = np.cumulative_sum(lengths, include_initial=True)
    for columns, filters in COLUMNS_AND_FILTERS:
        shapes = (offsets[-1], columns), (FILTER_SIZE * columns, filters)
        floats = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
        for gradient in (False, True):
            report_convolution(jax.device_put((*floats, offsets)), gradient)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
