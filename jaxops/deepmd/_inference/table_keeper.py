"""Inference's table of the embedding nets, which is refined until a result is within tolerance."""

import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxops.deepmd._energy.partition import Partitioner
from jaxops.deepmd._energy.predict import Prediction
from jaxops.deepmd._energy.programs import programs_for
from jaxops.deepmd._energy.table import Table, make_table
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model
from jaxops.deepmd._model.network import Weights

# A fallback is several times slower. As a warning, it shows even where logging is not set up.
_log = logging.getLogger(__name__)

# In eV/Å on a force, and in eV on the energy and the virial of up to so many atoms.
TOLERANCE = 1e-6
_ATOMS = 500
# A table with this error usually meets the tolerance at once.
_FIRST_GOAL = 1e-11
_REFINEMENTS = 6


class TableKeeper:
    """Returns no result from a table unless the error bound for that very result holds."""

    def __init__(self, model: Model, *, exact: bool) -> None:
        self._model = model
        self._partitioner = Partitioner(model)
        self._programs = programs_for(model.architecture)
        self._table: Table | None = None
        self._is_settled = exact  # Whether the first table has been chosen, or none is wanted.
        self._hopeless_reach = np.inf

    def evaluate(self, run: Callable[[Table | None], Prediction]) -> Prediction:
        """Call `run` with better and better tables, and in the end with none."""
        if not self._is_settled:
            self._choose_first()
        table, reach = self._table, -np.inf
        if table is None:
            return run(None)
        for _ in range(_REFINEMENTS):
            result = run(table)
            bound, search = result.table_error, result.diagnostics
            assert bound is not None
            error, reach = max(bound.force, _ATOMS * bound.per_atom) / TOLERANCE, bound.reach
            if not (search.valid.all() and search.complete.all()):
                return result  # The caller refuses or repeats it.
            if error <= 1:
                self._table = table
                return result
            if reach >= self._hopeless_reach:
                return run(None)
            table = self._tabulate(self._partitioner.refined(np.asarray(table.edges), error, reach))
            if table is None:
                break
            _log.info("refined the embedding table, to %d pieces", len(table.edges) - 1)
        self._give_up(float(reach))
        return run(None)

    def _choose_first(self) -> None:
        self._table = self._tabulate(self._partitioner.within(_FIRST_GOAL))
        if self._table is None:
            _log.warning("using the direct embedding: %s", self._partitioner.obstacle)
        self._is_settled = True

    def _give_up(self, reach: float) -> None:
        assert self._table is not None
        if reach > self._table.edges[-1]:  # The table still serves frames without such a pair.
            self._hopeless_reach = reach
            _log.warning("using the direct embedding for frames with a pair of atoms this close")
        else:
            self._table = None
            _log.warning("using the direct embedding: %s", self._partitioner.obstacle)

    def _tabulate(self, edges: np.ndarray | None) -> Table | None:
        if edges is None:
            return None
        return self._programs.jit(_table)(self._model.params["embedding"], edges)


def _table(architecture: Architecture, weights: Sequence[Weights], edges: jax.Array) -> Table:
    return make_table(architecture.embedding, weights, edges)
