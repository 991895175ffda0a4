"""Operators that relate different elements, such as those on sequences and neighbour lists."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._operands import check_uncut
from jaxops._sums import total
from jaxops.define._align import vary_together, with_mesh
from jaxops.define._operator import Operator, Outputs
from jaxops.define._platforms import ByPlatform, Formulas, by_platform
from jaxops.define._primitive import Function, Rules, as_tuple, register
from jaxops.define._registry import Traits, traits
from jaxops.define._signature import JvpRules

# For each enclosing vmap, outermost first: which operands have that leading axis.
Mapped = tuple[tuple[bool, ...], ...]


def structured(
    name: str,
    formula: Formulas,
    *,
    infer: Function,
    jvp: JvpRules,
    transpose: Function | Rules | None = None,
    outputs: Outputs = 1,  # type: ignore[assignment]
    cpu_formula: Function | None = None,
) -> Operator[Outputs]:
    """Declare an operator whose results need not have its operands' shape or dtype.

    Operands are neither promoted nor broadcast: do that in a `composite` around the call. Formulas
    and rules see one example; ``vmap`` is derived from them. Under explicit sharding the operands
    are gathered, except along axes that ``vmap`` maps.

    Args:
        name: The primitive's name, also used in error messages.
        formula: As for `elementwise`, but with no widening.
        infer: Paddle's InferShape. ``infer(*operands, **params)`` gets a ``jax.ShapeDtypeStruct``
            per operand, raises if they do not fit, and returns one per result.
        jvp: Per operand, ``rule(tangent, result, *operands, **params)``, ``"linear"`` or ``None``.
            A rule gets the result because that may be costly to compute again.
        transpose: As for `elementwise`. Integer results have cotangents of dtype float0.
        outputs: As for `elementwise`.
        cpu_formula: As for `elementwise`.

    >>> flip = structured(
    ...     "flip",
    ...     lambda x: x[::-1],
    ...     infer=lambda x: x,
    ...     jvp="linear",
    ...     transpose=lambda ct, x: flip(ct),
    ... )
    >>> jax.grad(lambda x: flip(x)[0])(jnp.ones(3))
    Array([0., 0., 1.], dtype=float32)
    """
    formulas = by_platform(name, "formula", formula, cpu_formula)
    return _Structured(name, formulas, infer, jvp, transpose, outputs)


class _Structured(Operator[Any]):
    kind = "structured"

    def __init__(
        self,
        name: str,
        formulas: ByPlatform,
        infer: Function,
        jvp: JvpRules,
        transpose: Function | Rules | None,
        outputs: int,
    ) -> None:
        super().__init__(name, formulas)
        if "mapped" in self._signature.params:
            raise TypeError(f"{name}: formula must not have a parameter mapped, which vmap uses")
        self._signature.check("infer", infer)
        self._infer, self._outputs = infer, outputs
        self._transposes = self._signature.rules("transpose", transpose, ["cotangent"])
        rules = self._signature.jvp_rules(self, jvp, self._transposes, ["tangent", "result"])
        self.primitive = register(
            name,
            self._signature.operands,
            outputs=outputs,
            abstract_eval=self._abstract_eval,
            lowerings=self._lowerings(self._lowering),
            batch=_batch,
            jvp=[rule and _mapped_jvp(rule, i) for i, rule in enumerate(rules)],
            transpose=[
                rule and _mapped_transpose(rule, i) for i, rule in enumerate(self._transposes)
            ],
        )
        traits[self.primitive] = Traits(False, self._signature.linear_operands(jvp))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        operands, params = self._signature.split(arguments, keywords)
        named = zip(self._signature.operands, operands, strict=True)
        return self._run([check_uncut(self.name, name, x) for name, x in named], params)

    def _bind(self, *operands: Any, **params: Any) -> Any:
        gathered = vary_together([_gather(jnp.asarray(x)) for x in operands])
        result = self.primitive.bind(*gathered, **params)
        return tuple(result) if self._outputs > 1 else result

    def _abstract_eval(self, *avals: Any, mapped: Mapped = (), **params: Any) -> list[Any]:
        sizes, spec = _leading_axes(mapped, avals)
        examples = [_one_example(mapped, i, aval) for i, aval in enumerate(avals)]
        results = as_tuple(self._infer(*examples, **params))
        typed = all(hasattr(result, "shape") and hasattr(result, "dtype") for result in results)
        if not typed or len(results) != self._outputs:
            raise TypeError(
                f"{self.name}: infer must return {self._outputs} ShapeDtypeStruct, got {results}"
            )
        like = with_mesh(avals)
        return [
            like.update(
                shape=(*sizes, *result.shape),
                dtype=jax.dtypes.canonicalize_dtype(result.dtype, allow_extended_dtype=True),
                weak_type=False,
                sharding=like.sharding.update(spec=spec),
            )
            for result in results
        ]

    def _lowering(self, formula: Function) -> Function:
        def lowering(*operands: jax.Array, mapped: Mapped = (), **params: Any) -> Any:
            results = _over(mapped, lambda *xs: as_tuple(formula(*xs, **params)), *operands)
            expected = self._abstract_eval(*map(jax.typeof, operands), mapped=mapped, **params)
            self._check_results(results, expected, "as infer says")
            return results

        return lowering


def _gather(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if all(axis is None for axis in sharding.spec.partitions):
        return x
    return jax.reshard(x, sharding.update(spec=PartitionSpec()))


def _one_example(mapped: Mapped, index: int, x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[sum(flags[index] for flags in mapped) :], x.dtype)


def _leading_axes(mapped: Mapped, avals: Sequence[Any]) -> tuple[list[int], PartitionSpec]:
    """The size of each mapped axis, and how they are sharded."""
    sizes, spec = [], []
    for level, flags in enumerate(mapped):
        axes = [
            (aval, sum(outer[i] for outer in mapped[:level]))
            for i, aval in enumerate(avals)
            if flags[i]
        ]
        sizes.append(axes[0][0].shape[axes[0][1]])
        names = (aval.sharding.spec.partitions[axis] for aval, axis in axes)
        spec.append(next((name for name in names if name is not None), None))
    return sizes, PartitionSpec(*spec)


def _over(mapped: Mapped, function: Function, *arguments: Any) -> Any:
    """Apply a function of one example. An argument may be a tuple of arrays, or None."""
    for flags in reversed(mapped):
        function = jax.vmap(function, in_axes=tuple(0 if flag else None for flag in flags))
    present = [i for i, x in enumerate(arguments) if x is not None]
    avals = [jax.typeof(as_tuple(arguments[i])[0]) for i in present]
    _, spec = _leading_axes(tuple(tuple(flags[i] for i in present) for flags in mapped), avals)
    mesh = jax.sharding.get_abstract_mesh()
    mesh = with_mesh(avals).sharding.mesh if mesh.empty else mesh
    if not mesh.explicit_axes:
        return function(*arguments)
    # On explicit axes, indexing and the like would each have to be told their result's sharding.
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)
        return automatic(*arguments)


def _batch(
    to_front: Function, operands: Any, dims: Any, /, mapped: Mapped = (), **params: Any
) -> Any:
    moved = [x if dim is None else to_front(x, dim) for x, dim in zip(operands, dims, strict=True)]
    return moved, {**params, "mapped": (tuple(dim is not None for dim in dims), *mapped)}


def _mapped_jvp(rule: Function, index: int) -> Function:
    def mapped_rule(*arrays: Any, mapped: Mapped = (), **params: Any) -> Any:
        axes = tuple((flags[index], True, *flags) for flags in mapped)
        return _over(axes, lambda *example: rule(*example, **params), *arrays)

    return mapped_rule


def _mapped_transpose(rule: Function, index: int) -> Function:
    def mapped_rule(cotangent: Any, /, *operands: Any, mapped: Mapped = (), **params: Any) -> Any:
        unknown = {
            i: _one_example(mapped, i, x)
            for i, x in enumerate(operands)
            if isinstance(x, jax.ShapeDtypeStruct)
        }

        def example(ct: Any, *known: Any) -> Any:
            return rule(ct, *(unknown.get(i, x) for i, x in enumerate(known)), **params)

        known = [None if i in unknown else x for i, x in enumerate(operands)]
        result = _over(tuple((True, *flags) for flags in mapped), example, cotangent, *known)
        shared_axes = [axis for axis, flags in enumerate(mapped) if not flags[index]]
        return total(result, shared_axes) if shared_axes and result is not None else result

    return mapped_rule
