"""Say how a result differs from what was expected."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Each derivative order may lose this factor more, and narrow floats this many of their own eps.
_LOSS_PER_ORDER = 4
_NARROW_ROUNDINGS = 4


class Failure(Exception):
    """A check's finding. Its cause, if any, is what the operator raised."""


class Unavailable(Exception):
    """The rest of a check needs something that this process lacks."""


@contextlib.contextmanager
def step(label: str) -> Iterator[None]:
    """Put the label on whatever goes wrong inside."""
    try:
        yield
    except Failure as failure:
        raise Failure(f"{label}: {failure}") from failure.__cause__
    except Exception as error:
        raise Failure(f"{label}: raised {summary(error)}") from error


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def require(condition: bool, finding: str) -> None:
    if not condition:
        raise Failure(finding)


def same_types(got: Any, expected: Any) -> None:
    described = [
        ", ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(tree))
        for tree in (got, expected)
    ]
    require(described[0] == described[1], "got {}, expected {}".format(*described))


def same_values(got: Any, expected: Any, tolerance: float | None, order: int = 0) -> None:
    """Compare leaf by leaf; bit for bit if ``tolerance`` is None."""
    same_types(got, expected)
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True))
    for position, (have, want) in enumerate(pairs):
        have, want = np.asarray(have), np.asarray(want)
        wrong = _differing(have, want, tolerance, order)
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            which = f" of result {position}" if len(pairs) > 1 else ""
            raise Failure(
                f"got {have[index]!s}, expected {want[index]!s} at index {list(index)}{which} "
                f"({wrong.sum()} of {wrong.size} elements differ)"
            )


def _differing(have: np.ndarray, want: np.ndarray, tolerance: float | None, order: int) -> Any:
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return have != want
    eps = float(jnp.finfo(want.dtype).eps)
    have, want = have.astype(np.complex128), want.astype(np.complex128)
    equal = (have == want) | (np.isnan(have) & np.isnan(want))
    if tolerance is None:
        return ~equal
    working_eps = min(eps, float(np.finfo(np.float32).eps))
    bound = tolerance * _LOSS_PER_ORDER**order * working_eps
    if eps > working_eps:
        bound += _NARROW_ROUNDINGS * eps
    # An element near a zero crossing is judged on the scale of the others.
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    typical = np.quantile(sizes, 0.75, method="lower") if sizes.size else 1.0
    with np.errstate(invalid="ignore"):
        close = np.abs(have - want) <= bound * (np.abs(want) + typical)
    return ~(equal | (close & np.isfinite(want)))
