"""Bring traced operands to one type, so that no rule has to broadcast or promote."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._dtypes import Dtypes, check_dtypes, working_dtype
from jaxops._sums import fenced


def broadcasts_to(shape: Sequence[Any], target: Sequence[Any]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, wanted) for have, wanted in sizes)


def align(name: str, names: Sequence[str], operands: Sequence[Any], dtypes: Dtypes) -> list[Any]:
    """Promote, broadcast and reshard as ``jax.numpy`` does."""
    check_dtypes(name, names, operands, dtypes)
    joint = _joint_type(name, names, operands, dtypes)
    sharding = None if joint.sharding.mesh.empty else joint.sharding
    aligned = []
    for x in vary_together([_cast(x, joint) for x in operands]):
        if x.shape != joint.shape:
            x = broadcast_widely(
                functools.partial(jnp.broadcast_to, shape=joint.shape, out_sharding=sharding), x
            )
        if sharding is not None and jax.typeof(x).sharding.spec != sharding.spec:
            x = jax.reshard(x, sharding)
        aligned.append(x)
    return aligned


def broadcast_widely(broadcast: Callable[[Any], Any], x: Any) -> Any:
    """Broadcast half precision as float32, so that the gradient's sum is taken in float32."""
    aval = jax.typeof(x)
    if not jnp.issubdtype(aval.dtype, jnp.floating) or working_dtype(aval.dtype) == aval.dtype:
        return fenced(broadcast(x))
    return _cast(fenced(broadcast(_cast(x, aval.update(dtype=working_dtype(aval.dtype))))), aval)


def vary_together(operands: Sequence[Any]) -> list[Any]:
    """Inside ``shard_map``, make each operand vary over every axis that any of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    joint = frozenset().union(*varying)
    return [
        x if axes == joint else lax.pcast(x, tuple(sorted(joint - axes)), to="varying")
        for x, axes in zip(operands, varying, strict=True)
    ]


def with_mesh(avals: Sequence[Any]) -> Any:
    """The abstract value to derive results from: one that knows its mesh, if any does."""
    return next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])


def _joint_type(name: str, names: Sequence[str], operands: Sequence[Any], dtypes: Dtypes) -> Any:
    def combine(*xs: Any) -> Any:
        # Addition knows the common type, and obeys the strict promotion settings.
        total = functools.reduce(operator.add, xs)
        if dtypes != "real":
            return jnp.exp(total)
        return total.astype(np.int32) if total.dtype == np.bool_ else total

    try:
        return jax.make_jaxpr(combine)(*operands).out_avals[0]
    except Exception as error:  # JAX's sharding errors are neither TypeError nor ValueError.
        described = " and ".join(
            f"{argument} (shape {jnp.shape(x)}, {jax.typeof(x).dtype})"
            for argument, x in zip(names, operands, strict=True)
        )
        cause = str(error).splitlines()[0].removeprefix("add ")
        raise ValueError(f"{name}: cannot combine {described}: {cause}") from None


def _cast(x: Any, joint: Any) -> Any:
    aval = jax.typeof(x)
    if isinstance(x, jax.Array) and (aval.dtype, aval.weak_type) == (joint.dtype, joint.weak_type):
        return x
    # The public cast always gives a strong type.
    return lax.convert_element_type_p.bind(
        x, new_dtype=joint.dtype, weak_type=joint.weak_type, sharding=None
    )
