"""The only code that touches JAX's rule tables."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir

from jaxops._pallas import kernel_context
from jaxops.define._align import broadcast_widely, broadcasts_to
from jaxops.define._taylor import series_by_nested_jvp

Function = Callable[..., Any]
Rules = Sequence[Function | None]


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, list | tuple) else (results,)


def register(
    name: str,
    operand_names: Sequence[str],
    *,
    outputs: int,
    abstract_eval: Function,
    lowerings: Mapping[str, Function],
    batch: Function,
    jvp: Rules,
    transpose: Rules,
    taylor: Function | None = None,
) -> Primitive:
    """Make a primitive with every rule.

    ``abstract_eval`` and the lowerings return a sequence, even of one. A lowering replaces earlier
    ones on its platform. ``batch(to_front, operands, dims, **params)`` gives the operands and
    parameters with which to bind again, all outputs then being mapped along axis 0. Rules are per
    operand: ``jvp(tangent, result, *operands, **params)`` and ``transpose(cotangent, *operands,
    **params)``.
    """
    if type(outputs) is not int or outputs < 1:
        raise ValueError(f"{name}: outputs must be an integer from 1, got {outputs!r}")
    primitive = Primitive(f"jaxops_{name}" if name in _names_in_jax() else name)
    primitive.multiple_results = outputs > 1

    def lowering_rule(function: Function) -> Any:
        def traced(*operands: jax.Array, **params: Any) -> Any:
            with _rule_settings():
                return _packed(function(*operands, **params))

        lower = mlir.lower_fun(traced, multiple_results=outputs > 1)
        return lambda context, /, *values, **params: lower(_unvarying(context), *values, **params)

    def batching_rule(axis: Any, operands: Any, dims: Any, /, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), _packed([None] * outputs)

        def to_front(x: jax.Array, dim: int | None) -> jax.Array:
            def move(x: jax.Array) -> jax.Array:
                return batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)

            return broadcast_widely(move, x) if dim is None else move(x)

        operands, params = batch(to_front, operands, dims, **params)
        return primitive.bind(*operands, **params), _packed([0] * outputs)

    def jvp_rule(primals: Any, tangents: Any, /, **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        return _with_tangents(name, jvp, as_tuple(results), primals, tangents, params)

    def transpose_rule(cotangents: Any, /, *operands: Any, **params: Any) -> list[Any]:
        cotangents = as_tuple(cotangents)
        linear = [ad.is_undefined_primal(x) for x in operands]
        for operand_name, rule, wanted in zip(operand_names, transpose, linear, strict=True):
            if wanted and rule is None:
                raise TypeError(
                    f"{name}: cannot transpose, as no transpose rule declares it linear in "
                    f"{operand_name}. Reverse mode needs one wherever a jvp rule passes a tangent"
                )
        if all(map(_is_zero, cotangents)):
            return [None] * len(operands)
        cotangent = _packed([_as_array(ad.instantiate_zeros(ct)) for ct in cotangents])
        known = [
            jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if wanted else _as_array(x)
            for x, wanted in zip(operands, linear, strict=True)
        ]
        with _rule_settings():
            results = [
                rule(cotangent, *known, **params) if rule is not None and wanted else None
                for rule, wanted in zip(transpose, linear, strict=True)
            ]
        for operand_name, x, result in zip(operand_names, known, results, strict=True):
            if result is not None and (got := getattr(result, "shape", type(result))) != x.shape:
                raise TypeError(
                    f"{name}: the transpose rule for {operand_name} must return one array of "
                    f"shape {x.shape}, got {got}"
                )
        return results

    primitive.def_abstract_eval(lambda *avals, **params: _packed(abstract_eval(*avals, **params)))
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    for platform, lowering in lowerings.items():
        only_on = None if platform == "default" else platform
        mlir.register_lowering(primitive, lowering_rule(lowering), platform=only_on)
    batching.fancy_primitive_batchers[primitive] = batching_rule
    ad.primitive_jvps[primitive] = jvp_rule
    ad.primitive_transposes[primitive] = transpose_rule
    jet.jet_rules[primitive] = taylor or functools.partial(series_by_nested_jvp, primitive)
    return primitive


@functools.cache
def _names_in_jax() -> frozenset[str]:
    members = (*vars(primitives).values(), *vars(lax).values())
    return frozenset(member.name for member in members if isinstance(member, Primitive))


def inline(name: str, lowering: Function, jvp: Rules, operands: Any, params: Any) -> Any:
    """Evaluate a lowering in place of its primitive, which Pallas's compilers would not know."""

    @jax.custom_jvp
    def call(*operands: jax.Array) -> Any:
        with _rule_settings(), kernel_context(True):
            return _packed(lowering(*operands, **params))

    @call.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        with kernel_context(True):
            results = as_tuple(call(*primals))
            values, sums = _with_tangents(name, jvp, results, primals, tangents, params)
        return values, _packed([ad.instantiate_zeros(tangent) for tangent in as_tuple(sums)])

    return call(*operands)


def _packed(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def _with_tangents(
    name: str, jvp: Rules, results: Sequence[Any], primals: Any, tangents: Any, params: Any
) -> tuple[Any, Any]:
    operands = list(map(_as_array, primals))
    with _rule_settings():
        terms = [
            as_tuple(rule(_as_array(tangent), _packed(results), *operands, **params))
            for rule, tangent in zip(jvp, tangents, strict=True)
            if rule is not None and not _is_zero(tangent)
        ]
        if wrong := [len(term) for term in terms if len(term) != len(results)]:
            raise TypeError(
                f"{name}: a jvp rule must return {len(results)} tangents, got {wrong[0]}"
            )
        sums = [_sum(name, y, [term[i] for term in terms]) for i, y in enumerate(results)]
    return _packed(results), _packed(sums)


def _unvarying(context: Any) -> Any:
    """Spare a formula's loops from marking their carry as varying inside ``shard_map``."""

    def plain(avals: Sequence[Any]) -> list[Any]:
        return [
            a.update(manual_axis_type=a.manual_axis_type.update(varying=frozenset())) for a in avals
        ]

    return context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))


@contextlib.contextmanager
def _rule_settings() -> Iterator[None]:
    """A rule can run long after its call, so the settings of that moment must not reach it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, params: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
    return primitive.bind(*operands, **dict(params))


def _run_eagerly(primitive: Primitive, /, *operands: Any, **params: Any) -> Any:
    # Compiling even under disable_jit keeps the platform's lowering, and so the same bits.
    # To find a NaN, jit would call this function again, without end; so the search is done here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(primitive, tuple(params.items()), *operands)
    searches: list[tuple[str, Any, Function]] = [
        ("nan", jax.debug_nans, np.isnan),
        ("inf", jax.debug_infs, np.isinf),
    ]
    for invalid, setting, is_invalid in searches:
        inexact = (y for y in as_tuple(results) if jnp.issubdtype(y.dtype, jnp.inexact))
        if setting.value and any(is_invalid(np.asarray(y)).any() for y in inexact):
            raise FloatingPointError(f"invalid value ({invalid}) encountered in {primitive.name}")
    return results


def _as_array(x: Any) -> Any:
    """JAX hands constants to rules as Python or NumPy values, which a tracer cannot index."""
    keep = isinstance(x, jax.Array) or jax.typeof(x).dtype == jax.dtypes.float0
    return x if keep else jnp.asarray(x)


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero or jax.typeof(tangent).dtype == jax.dtypes.float0


def _sum(name: str, result: jax.Array, terms: Sequence[Any]) -> Any:
    """The tangent of ``result`` from each operand's term, where ``None`` is zero."""
    aval = jax.typeof(result).to_tangent_aval()
    terms = [term for term in terms if term is not None]
    if not terms or aval.dtype == jax.dtypes.float0:
        return ad.Zero(aval)
    total = functools.reduce(jnp.add, terms)
    if total.dtype != aval.dtype:
        total = total.astype(aval.dtype)
    if total.shape != aval.shape:
        if not broadcasts_to(total.shape, aval.shape):
            raise TypeError(f"{name}: a jvp rule must return shape {aval.shape}, got {total.shape}")
        sharding = None if aval.sharding.mesh.empty else aval.sharding
        total = jnp.broadcast_to(total, aval.shape, out_sharding=sharding)
    return total
