"""Where the pieces of the embedding table begin and end. This runs on the host, and rarely."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._models.embedding import MAX_PIECES, TERMS, Table, make_table
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import Params

# A fallback is several times slower. As a warning, it shows even where logging is not set up.
_log = logging.getLogger(__name__)

_PIECES = (8, 16, 24, 32, 48, 64, 96, 128, MAX_PIECES)  # Each size is a compilation.
# A long-trained net may miss the first goal by this much, and still meet the tolerance.
_LENIENCE = 1e3
# A net for each pair of many types makes a table that needs far more memory than the direct path.
_MAX_COEFFICIENTS = 2**23
_PASSES = 8  # Of moving the edges. By then their errors are about even.
_KINKED = frozenset({"relu", "relu6"})
# The nearest pair provided for at first, in Å, if the model does not say what it has seen.
_USUAL_NEAREST = 0.8
_MARGIN = 1.25  # By which a table reaches past the closest pair so far.
# Trained fitting nets stay far below this `steepness`.
_ORDINARY_STEEPNESS = 1e3


def tabulate(architecture: Architecture, params: Params, edges: jax.Array) -> Table:
    """The table of a model's embedding nets, differentiable in their weights.

    An error in the embedding also moves the fitting net's slope. The slack in the error estimate
    covers that for an ordinary net, and a steeper one scales the table's errors in proportion.
    """
    table = make_table(architecture.descriptor.layers, params["embedding"], edges)
    steepness = architecture.fitting.steepness(jax.lax.stop_gradient(params))
    factor = jnp.maximum(steepness / _ORDINARY_STEEPNESS, 1)
    value, slope = factor * table.value_error, factor * table.slope_error
    return table._replace(value_error=value, slope_error=slope)


class Refiner:
    """Chooses edges for one set of weights, and logs that. None means that no table will do."""

    def __init__(self, model: Model) -> None:
        self.model, d = model, model.architecture.descriptor
        self._programs = programs_for(model.architecture)
        per_piece = d.embedding_count * TERMS * max(layer.n_out for layer in d.layers)
        self._sizes = [pieces for pieces in _PIECES if pieces * per_piece <= _MAX_COEFFICIENTS]

    def first(self, goal: float | None = None) -> np.ndarray | None:
        """The fewest pieces about within `goal`, or else those that suit most untrained nets."""
        a, model = self.model.architecture, self.model
        if not (count := a.descriptor.embedding_count):
            return None
        # At a kink of the fitting net, the smallest error in the table makes the forces jump.
        layers = *a.descriptor.layers, *a.fitting.layers
        if kinked := _KINKED.intersection(layer.activation for layer in layers):
            return _no_table(f"{min(kinked)} has kinks")
        if not self._sizes:
            return _no_table(f"a table of {count} nets would be too large")
        # Rounded, so that the last bit of a distance, which a compiler decides, moves no edge.
        nearest = float(np.float32(model.min_nbor_dist or _USUAL_NEAREST)) / _MARGIN
        low, high = a.descriptor.input_range(model.statistics, nearest)
        low -= 1e-3 * (1 + abs(low))  # Empty slots sit at the low end, and must not round past it.
        if goal is None:
            return self._spread(low, high, _PIECES[0])
        edges = self._fewest_pieces(low, high, _PIECES[:-1], goal, _LENIENCE * goal)
        return _no_table("no table is accurate enough") if edges is None else edges

    def refined(
        self, edges: np.ndarray, excess: float, largest_input: float, when: str = ""
    ) -> np.ndarray | None:
        """Edges for a table that was `excess` times too inexact, or ended below an input."""
        low, high, pieces = float(edges[0]), float(edges[-1]), len(edges) - 1
        present, reason = self._piece_errors(edges).max(), "no table is accurate enough"
        # Aim past what is needed, since training goes on sharpening the nets.
        goal = present / excess / 3 if np.isfinite(present) else np.inf
        if largest_input > high:
            high, goal = low + _MARGIN * (largest_input - low), 16 * present
            reason += " for a pair of atoms this close"
        elif not present:
            return _no_table(reason, when)
        sizes = _PIECES[_PIECES.index(pieces) :] * (largest_input < np.inf)
        if (better := self._fewest_pieces(low, high, sizes, goal, 3 * goal)) is None:
            return _no_table(reason, when)
        _log.info("%srefined the embedding table, to %d pieces", when, len(better) - 1)
        return better

    def _spread(self, low: float, high: float, pieces: int) -> np.ndarray:
        inner = np.sinh(np.linspace(np.arcsinh(low), np.arcsinh(high), pieces + 1)[1:-1])
        return np.array([low, *inner, high], self.model.architecture.dtype)

    def _fewest_pieces(
        self, low: float, high: float, sizes: Sequence[int], goal: float, bar: float
    ) -> np.ndarray | None:
        """The first of these sizes that meets `goal`, or else the best within `bar`."""
        tried, errors = list[tuple[float, Any]]([(np.inf, None)]), None
        for pieces in filter(self._sizes.__contains__, sizes):
            if errors is None:
                errors = self._piece_errors(edges := self._spread(low, high, pieces))
            for _ in range(_PASSES):
                edges = self._equalised(edges, errors, pieces)
                errors = self._piece_errors(edges)
                tried.append((errors.max(), edges))
            if any(np.isfinite(worst) and worst <= goal for worst, _ in tried):
                break
        worst, best = min(tried, key=lambda attempt: attempt[0])
        return best if worst <= bar else None

    def _equalised(self, edges: np.ndarray, errors: np.ndarray, pieces: int) -> np.ndarray:
        """Edges that even out the errors, each of which goes as a power of its piece's width."""
        known = errors[np.isfinite(errors) & (errors > 0)]
        typical = np.median(known) if known.size else 1.0
        # The limits keep a pass from overshooting on an error that is infinite or mere rounding.
        share = np.clip((errors / typical) ** (1 / (TERMS - 1)), 0.6, 4)
        cumulative = np.concatenate([[0], np.cumsum(share)])
        even = np.interp(np.linspace(0, cumulative[-1], pieces + 1), cumulative, edges)
        return even.astype(self.model.architecture.dtype)

    def _piece_errors(self, edges: np.ndarray) -> np.ndarray:
        """Unweighted: close pairs magnify an error, but they are few."""
        a, size = self.model.architecture, _PIECES[0]
        runs = [edges[i : i + size + 1].astype(a.dtype) for i in range(0, len(edges) - 1, size)]
        weights = self.model.params["embedding"]
        errors = np.concatenate([self._programs.jit(_piece_errors)(weights, run) for run in runs])
        return np.where(np.isnan(errors), np.inf, errors)


def _no_table(reason: str, when: str = "") -> Any:
    _log.warning("%susing the direct embedding: %s", when, reason)


def _piece_errors(a: Architecture, weights: Any, edges: jax.Array) -> jax.Array:
    table = make_table(a.descriptor.layers, weights, edges)
    return table.value_error + table.slope_error
