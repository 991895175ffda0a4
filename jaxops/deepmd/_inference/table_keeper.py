"""Inference's table of the embedding nets, which is refined until a result is within tolerance."""

import logging

import numpy as np

from jaxops.deepmd._engine.partition import Partitioner, tabulate
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._table.table import Table
from jaxops.deepmd._table.tabulated import TableError

# A fallback is several times slower. As a warning, it shows even where logging is not set up.
_log = logging.getLogger(__name__)

# In eV/Å on a force, and in eV on the energy and the virial of up to so many atoms.
INFERENCE_TOLERANCE = 1e-6
_ATOMS = 500
# A table with this error usually meets the tolerance at once.
_FIRST_GOAL = 1e-11
_REFINEMENTS = 6


class TableKeeper:
    """The best table that has served so far. None stands for the direct embedding."""

    def __init__(self, model: Model, *, exact: bool) -> None:
        self.partitioner = Partitioner(model)
        self.table: Table | None = None
        self.hopeless_input = np.inf  # No table covers the inputs from this one on.
        self._programs = programs_for(model.architecture)
        self._is_chosen = exact or not self.partitioner.is_wanted

    def trial(self, atoms: int) -> "TableTrial":
        """The tables to try for one evaluation of so many atoms."""
        if not self._is_chosen:
            self.table = self.tabulate(self.partitioner.within(_FIRST_GOAL))
            if self.table is None:
                _log.warning("using the direct embedding: %s", self.partitioner.obstacle)
            self._is_chosen = True
        return TableTrial(self, atoms)

    def tabulate(self, edges: np.ndarray | None) -> Table | None:
        params = self.partitioner.model.params
        return None if edges is None else self._programs.jit(tabulate)(params, edges)

    def give_up(self, largest_input: float) -> None:
        if self.table is not None and largest_input > self.table.edges[-1]:
            self.hopeless_input = largest_input  # The table still serves other frames.
            _log.warning("using the direct embedding for frames with a pair of atoms this close")
        else:
            self.table = None
            _log.warning("using the direct embedding: %s", self.partitioner.obstacle)


class TableTrial:
    """Offers better and better tables, and in the end none."""

    def __init__(self, keeper: TableKeeper, atoms: int) -> None:
        self.table = keeper.table
        self._keeper, self._atoms, self._refinements = keeper, max(atoms, 1), 0

    def refine(self, error: TableError) -> bool:
        """Replace the table if its result was not within the tolerance, and say whether it was."""
        keeper, largest_input = self._keeper, float(error.largest_input)
        if self.table is None:
            return False
        excess = max(error.force, _ATOMS * error.energy / self._atoms) / INFERENCE_TOLERANCE
        if excess <= 1:
            keeper.table = self.table
            return False
        edges, self.table = np.asarray(self.table.edges), None
        self._refinements += 1
        if largest_input >= keeper.hopeless_input:
            return True
        if self._refinements < _REFINEMENTS:
            self.table = keeper.tabulate(keeper.partitioner.refined(edges, excess, largest_input))
        if self.table is None:
            keeper.give_up(largest_input)
        else:
            _log.info("refined the embedding table, to %d pieces", len(self.table.edges) - 1)
        return True
