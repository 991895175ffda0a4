"""Checks on a mesh of up to four devices, with the batch of examples split along ``"x"``."""

import re
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops.testing._compare import Unavailable, require, step
from jaxops.testing._subject import Subject, dot, floats, replace

_COLLECTIVE = re.compile(r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")


def mesh_of(axis_type: AxisType) -> Mesh:
    devices = jax.local_devices()
    if len(devices) < 2:
        raise Unavailable(
            "it needs several devices: set JAX_NUM_CPU_DEVICES=4 before Python starts"
        )
    grid = np.array(devices[: 4 if len(devices) >= 4 else 2]).reshape(2, -1)
    return Mesh(grid, ("x", "y"), axis_types=(axis_type, axis_type))


def require_no_collective(compiled: Any) -> None:
    found = _COLLECTIVE.findall(compiled.as_text())
    require(not found, f"the compiled program holds a collective, {''.join(found[:1])}")


def require_spec(results: Any, *axes: str | None) -> None:
    for result in results:
        got = result.sharding.spec.partitions if result.sharding is not None else ()
        got, wanted = ((*spec, *[None] * result.ndim)[: result.ndim] for spec in (got, axes))
        require(got == wanted, f"got a result sharded as {got}, expected {wanted}")


def _over_batch(s: Subject) -> Any:
    return s.call if s.kind == "elementwise" else jax.vmap(s.call)


def auto_sharding(s: Subject) -> None:
    spec = P("x", "y") if s.kind == "elementwise" else P("x")
    batch = jax.device_put(s.batch, NamedSharding(mesh_of(AxisType.Auto), spec))
    with step("sharded operands"):
        compiled = s.jit(_over_batch(s)).lower(*batch).compile()
        s.expect(compiled(*batch), s.looped().value)
        if s.kind != "structured":
            require_no_collective(compiled)


def explicit_sharding(s: Subject) -> None:
    mesh, looped = mesh_of(AxisType.Explicit), s.looped()
    batch = jax.device_put(s.batch, NamedSharding(mesh, P("x")))
    with step("outside set_mesh"):
        require_spec(jax.jit(_over_batch(s)).trace(*batch).out_info, "x")
    with jax.set_mesh(mesh):
        with step("under vmap, with the gradient"):
            function = s.jit(jax.vmap(s.first_order()))
            require_spec(function.trace(*batch).out_info[0], "x")
            value, gradient = function(*batch)
            s.expect(value, looped.value)
            s.expect(gradient, looped.gradients[0], order=1)
        if s.kind == "elementwise":
            with step("mixed specs"):
                others = jax.device_put(s.batch[1:], NamedSharding(mesh, P(None, "y")))
                traced = jax.jit(s.first_order()).trace(batch[0], *others)
                require_spec(traced.out_info[0], "x", "y" if others else None)
                traced.lower()


def shard_map(s: Subject) -> None:
    """The first array is split and the others are shared, so they vary over different axes."""
    mesh, looped = mesh_of(AxisType.Auto), s.looped([0])
    axes = replace([None] * len(s.leaves), [0], [0])
    specs = tuple(replace([P()] * len(s.leaves), [0], [P("x")]))

    def on_shard(*leaves: Any) -> Any:
        results = jax.vmap(s.call, axes)(*leaves)
        varying = set().union(*(jax.typeof(y).manual_axis_type.varying for y in results))
        require(varying == {"x"}, f"the results vary over {sorted(varying)}, expected ['x']")
        return results

    def program(*leaves: Any) -> Any:
        split = jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=P("x"))
        if not s.differentiable:
            return split(*leaves), []

        def loss(xs: Any) -> Any:
            value = split(*replace(leaves, s.moving, xs))
            return dot(floats(value), [w[None] for w in s.weights]), value

        return jax.grad(loss, has_aux=True)(floats(leaves))[::-1]

    with step("check_vma, with the gradient"):
        value, gradient = s.jit(program)(s.batch[0], *s.leaves[1:])
        s.expect(value, looped.value)
        each = zip(s.moving, looped.gradients[0], strict=False)
        s.expect(gradient, [g.sum(0, dtype=g.dtype) if i else g for i, g in each], order=1)
    with step("spmd_axis_name"):
        whole = jax.shard_map(s.call, mesh=mesh, in_specs=P(), out_specs=P())
        jax.jit(jax.vmap(whole, axes, spmd_axis_name="x")).lower(s.batch[0], *s.leaves[1:])
