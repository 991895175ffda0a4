"""Gated attention among the neighbours of each centre."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops import layer_norm, norm, softmax
from jaxops.primitives.matmul import batched_matmul

if TYPE_CHECKING:
    from jaxops.deepmd._descriptors.dpa1.descriptor import DPA1

_SMALLEST_NORM = 1e-12
# The logit of a slot whose switch is off, in the smooth form.
_OFF = -20.0


class Slots(NamedTuple):
    """Rows (C, E) of entries. The last of a row stands for all its empty slots."""

    weight: jax.Array  # The switch in the smooth form, else 1; and 0 without a pair.
    number: jax.Array  # How many slots an entry stands for in the softmax.
    vector: jax.Array  # (C, E, 3), the last columns of R̂.


def attend(d: "DPA1", layers: list[Any], g: jax.Array, slots: Slots) -> jax.Array:
    """Update the embeddings `g` (C, E, M) by each layer in turn."""
    both = slots.weight[:, :, None] * slots.weight[:, None, :]
    gate = both
    if d.attn_dotr:
        direction = _unit(slots.vector)
        gate *= batched_matmul(direction, direction.mT)
    multiplicity = jnp.log(slots.number)[:, None, :]
    scale = (d.attn * d.scaling_factor) ** -0.5 if d.temperature is None else d.temperature
    for layer in layers:
        w, b = (jnp.split(layer["in"][name], 3, axis=-1) for name in ("w", "b"))
        query, key, value = (_project(g, *third) for third in zip(w, b, strict=True))
        logits = batched_matmul(query, key.mT)
        factor = gate
        if d.normalize:  # Scaling the products takes fewer passes than scaling the vectors.
            by_query, by_key, by_value = map(_inverse_length, (query, key, value))
            logits *= by_query * by_key.mT
            factor *= by_value.mT
        logits *= scale
        if d.smooth_type_embedding:  # The softmax ignores the shift back by _OFF.
            logits = (logits - _OFF) * both
        weights, out = softmax(logits + multiplicity) * factor, layer["out"]
        if d.attn < g.shape[-1]:
            g += _project(batched_matmul(weights, value), out["w"], out["b"])
        else:  # Projecting the values' weights first makes both products narrower.
            folded = batched_matmul(jnp.vstack([w[2], b[2]]), out["w"])
            g += batched_matmul(weights, _project(g, folded[:-1], folded[-1])) + out["b"]
        g = layer_norm(g, g.shape[-1], layer["norm"]["w"], layer["norm"]["b"], d.ln_eps)
    return g


def _project(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    return batched_matmul(x.reshape(-1, len(w)), w).reshape(*x.shape[:-1], -1) + b


def _inverse_length(x: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(norm(x, axis=-1, keepdim=True), _SMALLEST_NORM)


def _unit(x: jax.Array) -> jax.Array:
    return x * _inverse_length(x)
