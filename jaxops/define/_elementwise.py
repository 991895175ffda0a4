"""Operators whose every output element depends on the same element of each operand."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp

from jaxops._dtypes import Dtypes, working_dtype
from jaxops._lod import LoDTensor, rows_of, unchecked_lod_tensor
from jaxops._operands import check_numbers
from jaxops._pallas import in_pallas_kernel
from jaxops._static import is_traced
from jaxops.define._align import align, with_mesh
from jaxops.define._operator import Operator, Outputs
from jaxops.define._platforms import ByPlatform, Formulas, by_platform
from jaxops.define._primitive import Function, Rules, as_tuple, inline, register
from jaxops.define._registry import Traits, traits
from jaxops.define._signature import JvpRules


def elementwise(
    name: str,
    formula: Formulas,
    *,
    jvp: JvpRules,
    transpose: Function | Rules | None = None,
    dtypes: Dtypes = "inexact",
    outputs: Outputs = 1,  # type: ignore[assignment]
    cpu_formula: Function | None = None,
) -> Operator[Outputs]:
    """Declare an elementwise operator.

    A call promotes and broadcasts its operands as ``jax.numpy`` does, and the result keeps the LoD
    of the first. Formulas and rules therefore see operands of one shape and dtype.

    Args:
        name: The primitive's name, also used in error messages.
        formula: Computes the result in ``jax.numpy``. Its positional parameters are the operands
            and its keyword-only ones are static parameters. It is lowered but never
            differentiated, and it gets half precision widened to float32. For a formula per
            platform, give a mapping with the key ``"default"`` and any of ``"cpu"``, ``"gpu"``,
            ``"cuda"``, ``"rocm"`` and ``"tpu"``.
        jvp: Per operand, ``rule(tangent, *operands, **params)``, giving that operand's part of the
            result's tangent; or ``None`` for no derivative. A rule may call any operator, this one
            too, which is how derivatives reach any order. ``"linear"`` is the rule that calls this
            operator with the tangent in that operand's place.
        transpose: Per operand in which the operator is linear, ``rule(cotangent, *operands,
            **params)``; ``None`` for the others. The operand being transposed arrives as a
            ``jax.ShapeDtypeStruct``.
        dtypes: ``"inexact"`` turns integers into floats; ``"float"`` also refuses complex input;
            ``"real"`` keeps integers and refuses complex input.
        outputs: With more than one, the formula returns a tuple, as does each JVP rule, with
            ``None`` for zero; a transpose rule gets a tuple.
        cpu_formula: Short for the key ``"cpu"`` of ``formula``.

    >>> hypot = elementwise(
    ...     "hypot",
    ...     lambda x, y: jnp.sqrt(x * x + y * y),
    ...     jvp=(
    ...         lambda dx, x, y: dx * (x / hypot(x, y)),
    ...         lambda dy, x, y: dy * (y / hypot(x, y)),
    ...     ),
    ...     dtypes="float",
    ... )
    >>> jax.grad(hypot)(3.0, 4)
    Array(0.6, dtype=float32, weak_type=True)
    """
    formulas = by_platform(name, "formula", formula, cpu_formula)
    return Elementwise(name, formulas, jvp, transpose, dtypes, outputs)


class Elementwise(Operator[Any]):
    kind = "elementwise"

    def __init__(
        self,
        name: str,
        formulas: ByPlatform,
        jvp: JvpRules,
        transpose: Function | Rules | None,
        dtypes: Dtypes,
        outputs: int = 1,
        taylor: Function | None = None,
    ) -> None:
        super().__init__(name, formulas)
        if dtypes not in get_args(Dtypes):
            raise ValueError(f"{name}: dtypes must be one of {get_args(Dtypes)}, got {dtypes!r}")
        self._dtypes, self._outputs = dtypes, outputs
        self._transposes = self._signature.rules("transpose", transpose, ["cotangent"])
        rules = self._signature.jvp_rules(self, jvp, self._transposes, ["tangent"])
        self._jvp_rules = [rule and _ignoring_result(rule) for rule in rules]
        self.primitive = register(
            name,
            self._signature.operands,
            outputs=outputs,
            abstract_eval=self._abstract_eval,
            lowerings=self._lowerings(self._lowering),
            batch=_batch,
            jvp=self._jvp_rules,
            transpose=self._transposes,
            taylor=taylor,
        )
        traits[self.primitive] = Traits(True, self._signature.linear_operands(jvp))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        operands, params = self._signature.split(arguments, keywords)
        arrays = check_numbers(self.name, self._signature.operands, [rows_of(x) for x in operands])
        result = self._run(arrays, params)
        if isinstance(operands[0], LoDTensor):
            return jax.tree.map(lambda rows: self._with_lod(rows, operands[0]), result)
        return result

    def _with_lod(self, rows: jax.Array, source: LoDTensor) -> LoDTensor:
        if source.lod and (rows.ndim, rows.shape[0]) != (len(source.shape), source.shape[0]):
            raise ValueError(
                f"{self.name}: broadcasting {self._signature.operands[0]} from shape "
                f"{source.shape} to {rows.shape} would change the rows that its LoD describes"
            )
        return unchecked_lod_tensor(rows, source.lod)

    def _run(self, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if not in_pallas_kernel():
            return super()._run(operands, params)
        aligned = align(self.name, self._signature.operands, operands, self._dtypes)
        lowering, params = (
            self._lowering(self._formulas["default"]),
            self._signature.with_defaults(params),
        )
        return inline(self.name, lowering, self._jvp_rules, aligned, params)

    def _bind(self, *operands: Any, **params: Any) -> Any:
        aligned = align(self.name, self._signature.operands, operands, self._dtypes)
        result = self.primitive.bind(*aligned, **params)
        return tuple(result) if self._outputs > 1 else result

    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]:
        if any((a.shape, a.dtype) != (avals[0].shape, avals[0].dtype) for a in avals):
            raise TypeError(f"{self.name}: the primitive needs operands of one type, got {avals}")
        return [with_mesh(avals).update(weak_type=all(a.weak_type for a in avals))] * self._outputs

    def _lowering(self, formula: Function) -> Function:
        def lowering(*operands: jax.Array, **params: Any) -> list[jax.Array]:
            widened = [x.astype(working_dtype(x.dtype)) for x in operands]
            results = [_like(operands[0], y) for y in as_tuple(formula(*widened, **params))]
            self._check_results(results, [operands[0]] * self._outputs, "as its operands are")
            return results

        return lowering


def _like(operand: jax.Array, result: Any) -> jax.Array:
    if jnp.isscalar(result) and not is_traced(result):  # Such as a polynomial's last derivative.
        return jnp.full_like(operand, result)
    return jnp.asarray(result).astype(operand.dtype)


def _batch(to_front: Function, operands: Sequence[Any], dims: Any, /, **params: Any) -> Any:
    return list(map(to_front, operands, dims)), params


def _ignoring_result(rule: Function) -> Function:
    return lambda tangent, _, /, *operands, **params: rule(tangent, *operands, **params)
