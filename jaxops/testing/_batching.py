"""Checks under ``vmap`` and inside control flow."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.testing._probe import Probe
from jaxops.testing._subject import BATCH, Subject, dot, floats, replace


def vmap(s: Subject) -> Iterator[Probe]:
    count, looped = len(s.leaves), s.looped()

    def mixed_axes(*batch: Any) -> Any:
        axes = [x.ndim - 1 if i % 2 == 0 else 0 for i, x in enumerate(batch)]
        moved = [jnp.moveaxis(x, 0, axis) for x, axis in zip(batch, axes, strict=True)]
        return jax.vmap(s.call, axes)(*moved)

    def nested(*batch: Any) -> Any:
        grid = [x.reshape(2, 2, *x.shape[1:]) for x in batch]
        results = jax.vmap(jax.vmap(s.call), 1, 1)(*grid)
        return [y.reshape(BATCH, *y.shape[2:]) for y in results]

    yield Probe("mixed in_axes", mixed_axes, s.batch, looped.value)
    yield Probe("nested", nested, s.batch, looped.value)
    halves = [[0], list(range(1, count))] if count > 1 else []
    for mapped in halves:
        yield Probe(
            f"only the arrays {mapped} mapped",
            jax.vmap(s.call, [0 if i in mapped else None for i in range(count)]),
            replace(s.leaves, mapped, [s.batch[i] for i in mapped]),
            s.looped(mapped).value,
        )
    if s.kind == "elementwise" and count > 1:
        yield Probe("unequal ranks", lambda *xs: _unequal_ranks(s, *xs), s.batch)
    if s.differentiable:
        gradient = jax.vmap(lambda *leaves: s.first_order()(*leaves)[1])
        yield Probe("vmap of grad", gradient, s.batch, looped.gradients[0], order=1)
        yield _grad_of_vmap(s, halves[-1] if halves else [0])


def _unequal_ranks(s: Subject, first: Any, *others: Any) -> Any:
    """Square, so that a rule which confuses the axes still gives the right shape."""
    first, rest = first[:, 0], [x[:, :BATCH] for x in others]
    return jax.vmap(s.call)(first, *rest), s.call(*jnp.broadcast_arrays(first[:, None], *rest))


def _grad_of_vmap(s: Subject, mapped: list[int]) -> Probe:
    axes = [0 if i in mapped else None for i in range(len(s.leaves))]

    def gradient(*leaves: Any) -> Any:
        results = s.of_floats(leaves, jax.vmap(s.call, axes))
        return jax.grad(lambda xs: dot(results(xs), [w[None] for w in s.weights]))(floats(leaves))

    each = zip(s.moving, s.looped(mapped).gradients[0], strict=True)
    expected = [g if i in mapped else g.sum(axis=0, dtype=g.dtype) for i, g in each]
    leaves = replace(s.leaves, mapped, [s.batch[i] for i in mapped])
    return Probe("grad of vmap", gradient, leaves, expected, order=1)


def control_flow(s: Subject) -> Iterator[Probe]:
    def zeros() -> list[Any]:
        return [jnp.zeros(t.shape, t.dtype) for t in s.types]

    def in_scan(*leaves: Any) -> Any:
        return lax.scan(lambda *_: (s.call(*leaves), None), zeros(), length=2)[0]

    def in_cond(*leaves: Any) -> Any:
        taken = lax.optimization_barrier(jnp.asarray(True))
        return lax.cond(taken, lambda: s.call(*leaves), zeros)

    def in_while_loop(*leaves: Any) -> Any:
        def body(state: Any) -> Any:
            return state[0] + 1, s.call(*leaves)

        return lax.while_loop(lambda state: state[0] < 2, body, (0, zeros()))[1]

    def forward(*leaves: Any) -> Any:
        return jax.jvp(s.of_floats(leaves, in_while_loop), (floats(leaves),), (s.direction,))[1]

    yield Probe("grad of scan", s.first_order(in_scan), s.leaves, s.truth.first_order, order=1)
    yield Probe("grad of cond", s.first_order(in_cond), s.leaves, s.truth.first_order, order=1)
    if s.differentiable:
        yield Probe("jvp of while_loop", forward, s.leaves, s.truth.tangent, order=1)
    else:
        yield Probe("while_loop", in_while_loop, s.leaves, s.truth.value)
