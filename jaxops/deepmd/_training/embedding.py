"""How training uses the fused embedding.

Each step tabulates the nets from its own weights, between edges that are part of the run's state,
and estimates the error of its forces. A step past the tolerance is not applied: the edges are
refined and the step is redone. With no edges, the nets run on every neighbour.
"""

import logging

import numpy as np

from jaxops.deepmd._engine.partition import Partitioner
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._table.tabulated import TableError

_log = logging.getLogger(__name__)

TRAINING_TOLERANCE = 1e-4  # eV/Å


def first_edges(model: Model) -> np.ndarray | None:
    """Edges to start with; the first step shows whether they suffice."""
    partitioner = Partitioner(model)
    edges = partitioner.rough()
    if edges is None and partitioner.is_wanted:
        _log.warning("using the direct embedding: %s", partitioner.obstacle)
    return edges


def refined_edges(
    model: Model, edges: np.ndarray, error: TableError, step: int
) -> np.ndarray | None:
    """Edges for a step that was refused. Every process finds the same ones."""
    partitioner = Partitioner(model)
    refined = partitioner.refined(
        edges, float(error.force) / TRAINING_TOLERANCE, float(error.largest_input)
    )
    if refined is None:
        _log.warning("step %d: using the direct embedding: %s", step, partitioner.obstacle)
    else:
        _log.info("step %d: refined the embedding table, to %d pieces", step, len(refined) - 1)
    return refined
