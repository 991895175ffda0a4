"""The grad mode as a JAX trace, through which every primitive of a block passes.

The trace lies above the transformations that were running when the block began, and stops their
gradients. One that begins inside the block lies above the trace, and so is left alone.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.extend.source_info_util import current_name_stack

# Unlike a Python global, this is part of JAX's cache keys, so jit retraces when it changes.
mode = jax.make_user_context(True)

with jax.core.eval_context():
    _EAGER = core.find_top_trace(())


class State(NamedTuple):
    enabled: bool
    gated: bool = True
    """False where the mode is only inherited from outside the innermost transformation."""


def swap_state(state: State) -> State:
    """Set this thread's state, and return the old one.

    A state holds no trace, as a generator may restore it after its transformation has ended.
    """
    current = core.find_top_trace(())
    below = current.parent_trace if isinstance(current, _Gate) else current
    previous = State(bool(mode.value), gated=current is not below or not is_transforming())
    mode(state.enabled).__enter__()  # JAX's only public setters for one thread are contexts.
    # Eager code has no gradient to stop, and under any trace jit would lose its fast dispatch.
    if is_transforming():
        core.set_current_trace(_Gate(below) if state.gated else below).__enter__()
    return previous


def is_transforming() -> bool:
    return core.find_top_trace(()) not in (_EAGER, None)


def is_stopping() -> bool:
    """Whether a block without gradients began within the innermost transformation."""
    return not mode.value and isinstance(core.find_top_trace(()), _Gate)


def stopped(x: Any) -> Any:
    """``x`` without its gradient, if it can have one."""
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) and _is_float(x.aval) else x


def _is_float(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


class _Gate(jax.core.Trace):
    """Binds each primitive in its parent, with the gradients stopped while the mode is off."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent_trace, self.requires_low = parent, False

    # Flax and Haiku refuse to update a model's state under a trace that differs from its own.
    def __eq__(self, other: object) -> bool:
        return bool(self.parent_trace == other)

    def __hash__(self) -> int:
        return hash(self.parent_trace)

    @contextlib.contextmanager
    def _in_parent(self) -> Iterator[None]:
        with core.set_current_trace(self.parent_trace):
            if not mode.value:
                yield
                return
            with jax.named_scope(_mark(current_name_stack())):
                yield

    def _bind(self, primitive: Primitive, operands: Sequence[Any], /, **params: Any) -> Any:
        with self._in_parent():
            if mode.value:
                return primitive.bind(*operands, **params)
            if gated := _with_gated_bodies(primitive, params, current_name_stack()):
                return primitive.bind(*operands, **gated)
            # The results too, which may have been read from a mutable array.
            results = primitive.bind(*map(stopped, operands), **params)
            return list(map(stopped, results)) if primitive.multiple_results else stopped(results)

    def _call_without_rules(self, function: Any, operands: Sequence[Any]) -> list[Any]:
        with core.set_current_trace(self):
            return [stopped(y) for y in function.call_wrapped(*operands)]

    def stage_value(self, value: Any) -> Any:
        with self._in_parent():
            return self.parent_trace.stage_value(value if mode.value else stopped(value))

    def process_primitive(self, primitive: Primitive, operands: Any, params: Any, /) -> Any:
        return self._bind(primitive, operands, **params)

    # Only JAX 0.10 calls these two.
    def process_call(self, primitive: Primitive, f: Any, operands: Any, params: Any, /) -> Any:
        return self._bind(primitive, operands, subfuns=(f,), **params)

    def cur_qdd(self, x: Any) -> Any:
        return self.parent_trace.cur_qdd(x)

    def process_custom_jvp_call(
        self, primitive: Primitive, f: Any, jvp: Any, operands: Any, /, **params: Any
    ) -> Any:
        if mode.value:
            return self._bind(primitive, operands, subfuns=(f, jvp), **params)
        return self._call_without_rules(f, operands)

    def process_custom_vjp_call(
        self, primitive: Primitive, f: Any, fwd: Any, bwd: Any, operands: Any, /, **params: Any
    ) -> Any:
        if mode.value:
            return self._bind(primitive, operands, subfuns=(f, fwd, bwd), **params)
        return self._call_without_rules(f, operands)

    def process_shard_map(
        self, primitive: Primitive, f: Any, operands: Any, /, **params: Any
    ) -> Any:
        def gated(*shards: Any) -> Any:
            with core.set_current_trace(_Gate(core.find_top_trace(()))):
                return f(*shards).map(lambda y: stopped(y) if any(y is x for x in shards) else y)

        with self._in_parent():
            return primitive.bind(*operands, subfuns=(f if mode.value else gated,), **params)


# The body of a jit, a loop or a branch is traced apart, and reaches the gate as one primitive.
# What ran in it under enable_grad is marked with a name scope, so that the gate can spare it.

# These are differentiated through their bodies, and not by rules of their own. JAX does not export
# shard_map's primitive, so all go by name.
_TRANSPARENT = {"shard_map"} | {
    getattr(primitives, f"{name}_p").name
    for name in ("jit", "closed_call", "remat", "scan", "while", "cond")
}


def _once_per_jaxpr(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    results: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def cached(jaxpr: Any) -> Any:
        if jaxpr not in results:
            results[jaxpr] = function(jaxpr)
        return results[jaxpr]

    return cached


def _backward_passes(name_stack: Any) -> int:
    return str(name_stack).count("transpose(")


def _mark(name_stack: Any) -> str:
    """A backward pass inherits names but runs in a mode of its own, so it voids the mark."""
    return f"enable_grad_{_backward_passes(name_stack)}"


def _with_gated_bodies(
    primitive: Primitive, params: Mapping[str, Any], name_stack: Any
) -> dict[str, Any] | None:
    """Parameters in whose bodies only marked equations carry gradients, or None if none would."""
    if primitive.name not in _TRANSPARENT or _backward_passes(name_stack):
        return None
    if not any(map(_has_marks, core.jaxprs_in_params(params))):
        return None

    def gated(value: Any) -> Any:
        return _gated_body(value) if isinstance(value, core.Jaxpr | core.ClosedJaxpr) else value

    return {
        name: tuple(map(gated, value)) if name == "branches" else gated(value)
        for name, value in params.items()
    }


def _is_marked(equation: JaxprEqn) -> bool:
    name_stack = equation.source_info.name_stack
    return _mark(name_stack) in str(name_stack)


@_once_per_jaxpr
def _has_marks(jaxpr: Any) -> bool:
    return any(map(_is_marked, jaxpr.eqns)) or any(map(_has_marks, core.subjaxprs(jaxpr)))


@_once_per_jaxpr  # A new jaxpr would be compiled again.
def _gated_body(body: Any) -> Any:
    if not isinstance(body, core.Jaxpr):  # JAX 0.10 has a class apart for closed jaxprs.
        return body.replace(jaxpr=_gated_body(body.jaxpr))
    return body.replace(eqns=[new for old in body.eqns for new in _gated_equation(old)])


def _gated_equation(equation: JaxprEqn) -> list[JaxprEqn]:
    """What `_Gate` would have bound in its place."""
    if _is_marked(equation):
        return [equation]
    name_stack = equation.source_info.name_stack
    if params := _with_gated_bodies(equation.primitive, equation.params, name_stack):
        return [equation.replace(params=params)]

    def twins(variables: Sequence[Any]) -> list[Any]:
        return [
            core.Var(v.aval) if type(v) is core.Var and _is_float(v.aval) else v for v in variables
        ]

    def stops(sources: Sequence[Any], targets: Sequence[Any]) -> list[JaxprEqn]:
        return [
            core.new_jaxpr_eqn([source], [target], lax.stop_gradient_p, {}, core.no_effects)
            for source, target in zip(sources, targets, strict=True)
            if source is not target
        ]

    inner = equation.replace(invars=twins(equation.invars), outvars=twins(equation.outvars))
    return [*stops(equation.invars, inner.invars), inner, *stops(inner.outvars, equation.outvars)]
