"""Which checks each kind of operator gets, and running them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxops.testing import _batching, _derivatives, _export, _inputs, _random, _settings, _sharding
from jaxops.testing._compare import Failure, Unavailable, step
from jaxops.testing._probe import Probe, judge, run_together
from jaxops.testing._subject import Subject

# A check raises `Failure` at once, or yields probes to be compiled with the other checks'.
Check = Callable[[Any], Iterable[Probe] | None]

_DERIVATIVES: list[Check] = [
    _derivatives.jvp,
    _derivatives.grad,
    _derivatives.jacobians,
    _derivatives.transpose,
    _derivatives.zeros,
    _derivatives.checkpoint,
    _derivatives.custom_vjp,
]
_EVERY_KIND: list[Check] = [
    _batching.vmap,
    _export.serialization,
    _export.platforms,
    _sharding.shard_map,
    _settings.disable_jit,
    _settings.debug_nans,
    _settings.strict_promotion,
    _settings.enable_checks,
    _settings.checking_leaks,
]
_DETERMINISTIC: list[Check] = [
    _inputs.values,
    *_DERIVATIVES,
    _inputs.dtypes,
    _batching.control_flow,
    _export.symbolic_shapes,
    _sharding.auto_sharding,
    _sharding.explicit_sharding,
]
_ELEMENTWISE: list[Check] = [
    _inputs.scalars,
    _inputs.shapes,
    _inputs.broadcasting,
    _derivatives.jet,
]
_RANDOM: list[Check] = [
    _random.values,
    _random.keys,
    _random.key_reuse,
    _random.distribution,
    _random.dtypes,
    _random.shapes,
    _random.grad,
    _random.symbolic_shapes,
    _random.auto_sharding,
    _random.explicit_sharding,
]
_NEED_DERIVATIVES = {*_DERIVATIVES, _derivatives.jet, _random.grad}

CHECKS: dict[str, dict[str, Check]] = {
    kind: {check.__name__: check for check in checks}
    for kind, checks in {
        "elementwise": [*_DETERMINISTIC, *_ELEMENTWISE, *_EVERY_KIND],
        "structured": [*_DETERMINISTIC, *_EVERY_KIND],
        "random": [*_RANDOM, *_EVERY_KIND],
    }.items()
}


def run_checks(name: str, subject: Subject, selected: Sequence[str]) -> dict[str, str]:
    """Raise for the first check that fails. Return those that could not run, with the reasons."""

    @contextlib.contextmanager
    def reported(check: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            message = f"{name} fails the check {check!r}: {failure}"
            raise AssertionError(message) from failure.__cause__

    probes: list[tuple[str, Probe]] = []
    unavailable = {}

    def settle() -> None:
        try:
            results = run_together([probe for _, probe in probes], subject.jit)
        except Exception:
            results = None  # One at a time, then, to learn whose error it is.
        for i, (check, probe) in enumerate(probes):
            with reported(check):
                with step(probe.label):
                    result = results[i] if results else run_together([probe], subject.jit)[0]
                judge(probe, result, subject.tolerance_at(probe.order))

    for check in selected:
        function = CHECKS[subject.kind][check]
        if function in _NEED_DERIVATIVES and not subject.differentiable:
            continue
        try:
            with reported(check), _operator_errors():
                probes.extend((check, probe) for probe in function(subject) or ())
        except Unavailable as reason:
            unavailable[check] = str(reason)
        except AssertionError as error:
            failed = error
            break
    else:
        settle()
        return unavailable
    settle()  # Earlier checks are simpler, so their findings say more.
    raise failed


@contextlib.contextmanager
def _operator_errors() -> Iterator[None]:
    try:
        yield
    except (Failure, Unavailable):
        raise
    except Exception:
        with step("preparing"):
            raise
