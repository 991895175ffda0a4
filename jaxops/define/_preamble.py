"""Compute all of a formula's scalars in one GPU kernel.

Left alone, XLA gives a kernel to nearly each scalar that is costly or used twice.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxops.define._primitive import Function

# A key's words count as scalars too, and the longest keys have four.
_SCALAR_SIZES = (1, 2, 4)


def with_one_preamble(function: Function, *arguments: jax.Array) -> list[jax.Array]:
    """``function(*arguments)``, which returns a list of arrays."""
    closed = jax.make_jaxpr(function)(*arguments)
    jaxpr: Any = closed.jaxpr
    early, varying = {*jaxpr.constvars, *jaxpr.invars}, set(jaxpr.invars)
    preamble: list[Any] = []
    rest: list[Any] = []
    for equation in jaxpr.eqns:
        inputs = {v for v in equation.invars if not isinstance(v, Literal)}
        is_early = inputs <= early and all(v.aval.size in _SCALAR_SIZES for v in equation.outvars)
        (preamble if is_early else rest).append(equation)
        early.update(equation.outvars if is_early else ())
        varying.update(equation.outvars if inputs & varying else ())

    read = [v for equation in rest for v in equation.invars] + list(jaxpr.outvars)
    passed = list(dict.fromkeys(v for v in read if not isinstance(v, Literal) and v in early))
    first = jaxpr.replace(eqns=preamble, outvars=passed, debug_info=_unnamed(jaxpr))
    values = dict(zip(passed, jax.core.eval_jaxpr(first, closed.consts, *arguments), strict=True))
    scalars = [v for v in passed if v in varying and v.aval.size == 1 and _fits_words(v.aval.dtype)]
    if scalars:
        values.update(zip(scalars, _through_one_array([values[v] for v in scalars]), strict=True))
    second = jaxpr.replace(constvars=[], invars=passed, eqns=rest, debug_info=_unnamed(jaxpr))
    return jax.core.eval_jaxpr(second, [], *values.values())


def _unnamed(jaxpr: Any) -> Any:
    return jaxpr.debug_info.with_unknown_names()


def _fits_words(dtype: Any) -> bool:
    return dtype in (np.bool_, np.int32, np.uint32, np.float32, np.float64)


def _through_one_array(scalars: Sequence[jax.Array]) -> list[jax.Array]:
    """The same bits, read back from one array that XLA has to compute as a whole."""
    word = np.dtype(f"uint{8 * max(4, *(x.dtype.itemsize for x in scalars))}")
    words = [x.view(_unsigned(x)).astype(word).reshape(1) for x in scalars]
    packed = lax.optimization_barrier(lax.concatenate(words, 0))
    return [
        packed[slot].astype(_unsigned(x)).view(x.dtype).reshape(x.shape)
        for slot, x in enumerate(scalars)
    ]


def _unsigned(x: jax.Array) -> np.dtype:
    return np.dtype(f"uint{8 * x.dtype.itemsize}")
