"""Computations that wait to be compiled together, since compiling is most of a check's cost."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops.testing._compare import same_values, step


@dataclasses.dataclass(frozen=True)
class Probe:
    """``function(*arguments)`` must give ``expected``, a derivative of the given order.

    With no ``expected``, the function returns a pair whose halves must agree.
    """

    label: str
    function: Callable[..., Any]
    arguments: Sequence[Any]
    expected: Any = None
    order: int = 0


@functools.cache
def _quick_options() -> dict[str, Any]:
    """These programs run a few times on a few elements, so fast code is not worth making."""
    unoptimised = {"xla_backend_optimization_level": 0}
    # The older emitters compile in half the time, but newer XLA no longer has them.
    quickest: dict[str, Any] = {**unoptimised, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: None).lower().compile(quickest)
    except jax.errors.JaxRuntimeError:
        return unoptimised
    return quickest


def quick_jit(function: Callable[..., Any]) -> Any:
    return jax.jit(function, compiler_options=_quick_options())


def run_together(probes: Sequence[Probe], jit: Callable[..., Any] = quick_jit) -> list[Any]:
    # An array is passed once, however many probes use it, so that XLA can merge their work.
    arrays = {id(x): x for probe in probes for x in probe.arguments}

    def program(*traced: Any) -> list[Any]:
        by_id = dict(zip(arrays, traced, strict=True))
        return [probe.function(*(by_id[id(x)] for x in probe.arguments)) for probe in probes]

    return jax.block_until_ready(jit(program)(*arrays.values())) if probes else []


def judge(probe: Probe, result: Any, tolerance: float | None) -> None:
    got, expected = result if probe.expected is None else (result, probe.expected)
    with step(probe.label):
        same_values(got, expected, tolerance, probe.order)
