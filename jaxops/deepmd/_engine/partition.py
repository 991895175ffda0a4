"""Where the pieces of the embedding table begin and end. This runs on the host, and rarely."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import Params, Weights
from jaxops.deepmd._table.table import TERMS, Table, make_table

# Each size is a compilation. Beyond the last, the direct net is about as fast.
_PIECES = (8, 16, 24, 32, 48, 64, 96, 128)
MAX_PIECES = _PIECES[-1]
# A net for each pair of many types makes a table that needs far more memory than the direct path.
_MAX_COEFFICIENTS = 2**23
_PASSES = 8
_KINKED = frozenset({"relu", "relu6"})
# The nearest pair provided for at first, in Å, if the model does not say what it has seen.
_USUAL_NEAREST = 0.8
_MARGIN = 1.25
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
    return table._replace(
        value_error=factor * table.value_error, slope_error=factor * table.slope_error
    )


class Partitioner:
    """Chooses edges for one set of weights. None means that no table will do."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._programs = programs_for(model.architecture)

    @property
    def is_wanted(self) -> bool:
        """Whether the descriptor has nets of one scalar, so that a missing table is news."""
        return self.model.architecture.descriptor.embedding_count > 0

    @property
    def obstacle(self) -> str:
        """Why there is no table, for the log."""
        if self._kinked:
            return f"{min(self._kinked)} has kinks"
        if not self._sizes:
            count = self.model.architecture.descriptor.embedding_count
            return f"a table of {count} nets would be too large"
        return "no table is accurate enough"

    @property
    def is_possible(self) -> bool:
        """Whether the architecture allows a table at all."""
        return self.is_wanted and bool(self._sizes) and not self._kinked

    @property
    def _sizes(self) -> tuple[int, ...]:
        d = self.model.architecture.descriptor
        per_piece = d.embedding_count * TERMS * max(layer.n_out for layer in d.layers)
        return tuple(pieces for pieces in _PIECES if pieces * per_piece <= _MAX_COEFFICIENTS)

    @property
    def _kinked(self) -> frozenset[str]:
        # At a kink of the fitting net, the smallest error in the table makes the forces jump.
        a = self.model.architecture
        return _KINKED.intersection(x.activation for x in (*a.descriptor.layers, *a.fitting.layers))

    def rough(self) -> np.ndarray | None:
        """Edges that usually serve an untrained net, found without running it."""
        if not self.is_possible:
            return None
        # Rounded, so that the last bit of a distance, which a compiler decides, moves no edge.
        nearest = float(np.float32(self.model.min_nbor_dist or _USUAL_NEAREST)) / _MARGIN
        low, high = self.model.architecture.descriptor.input_range(self.model.statistics, nearest)
        # Empty slots sit exactly at the low end, where rounding must not push them out.
        return self._spread(low - 1e-3 * (1 + abs(low)), high, _PIECES[0])

    def within(self, goal: float) -> np.ndarray | None:
        """The fewest pieces whose error is within `goal`."""
        edges = self.rough()
        return None if edges is None else self._fewest_pieces(edges[0], edges[-1], _PIECES[0], goal)

    def refined(self, edges: np.ndarray, error: float, largest_input: float) -> np.ndarray | None:
        """Edges for a table that was `error` times too inexact, or ended below an input."""
        if not np.isfinite(largest_input):
            return None
        low, high, pieces = float(edges[0]), float(edges[-1]), len(edges) - 1
        present = self._piece_errors(edges).max()
        if largest_input > high:
            return self._fewest_pieces(
                low, low + _MARGIN * (largest_input - low), pieces, 16 * present
            )
        if not np.isfinite(present):
            return self._fewest_pieces(low, high, pieces, np.inf)
        # Aim past what is needed, since training goes on sharpening the nets.
        return self._fewest_pieces(low, high, pieces, present / error / 3) if present else None

    def _spread(self, low: float, high: float, pieces: int) -> np.ndarray:
        inner = np.sinh(np.linspace(np.arcsinh(low), np.arcsinh(high), pieces + 1)[1:-1])
        return np.array([low, *inner, high], self.model.architecture.dtype)

    def _fewest_pieces(self, low: float, high: float, least: int, goal: float) -> np.ndarray | None:
        edges = self._spread(low, high, least)
        errors = self._piece_errors(edges)
        for pieces in self._sizes[_PIECES.index(least) :]:
            tried = []
            for _ in range(_PASSES):
                edges = self._equalised(edges, errors, pieces)
                errors = self._piece_errors(edges)
                tried.append((errors.max(), edges))
            worst, best = min(tried, key=lambda attempt: attempt[0])
            if np.isfinite(worst) and worst <= goal:
                return best
        return None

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


def _piece_errors(
    architecture: Architecture, weights: Sequence[Weights], edges: jax.Array
) -> jax.Array:
    table = make_table(architecture.descriptor.layers, weights, edges)
    return table.value_error + table.slope_error
