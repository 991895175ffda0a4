"""A batch's pairs and labels, padded to a static shape."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.deepmd._config import LossInput
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.geometry import Geometry
from jaxops.deepmd._engine.neighbor_list import NeighborSearch, pad
from jaxops.deepmd._engine.pair_sources import GivenPairs, Rows
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.tiles import Tiles, sort_into_tiles
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.shapes import Shape


class Share(NamedTuple):
    """The centres of this process's devices. Every array has a row for each of them."""

    tiles: Tiles
    pairs: GivenPairs


class Targets(NamedTuple):
    """What all devices know of a batch. Missing and padded labels are 0, but weights 1.

    A label that only some frames of a mixed batch lack is NaN there.
    """

    frame: Any  # (atoms,) int32
    natoms: Any  # (frames,)
    labels: dict[str, Any]  # Energies are without the bias, as the model predicts them.


def own_share(
    frames: Frames, shape: Shape, search: NeighborSearch, devices: Devices, model: Model
) -> Share:
    """Divide the atoms among all devices, and find the neighbours of those in this process."""
    geometry, tiling = Geometry([frames], search.cutoff), shape.tiling
    everyone = replace(tiling, chunks=tiling.chunks * devices.count)
    tiles = everyone.fill(*sort_into_tiles(geometry.atype, tiling.size))
    tiles = jax.tree.map(
        lambda x: x.reshape(devices.count, -1, *x.shape[1:])[devices.own],
        tiles.with_parameters(atom_parameters(model, frames)),
    )
    centres, dtype = tiles.centres, model.architecture.dtype
    found = search(geometry, centres.ravel(), shape.atoms)
    index, kinds, xyz = found.rows(centres.size, shape.neighbors)
    shape_of_rows = len(centres), -1, shape.neighbors
    xyz = xyz.astype(dtype).reshape(3, *shape_of_rows).swapaxes(0, 1)
    rows = Rows(index.reshape(shape_of_rows), kinds.reshape(shape_of_rows), xyz)
    return Share(tiles, GivenPairs(rows))


def targets(frames: Frames, shape: Shape, loss: LossInput, bias: np.ndarray, dtype: str) -> Targets:
    def padded(values: Any, size: int, inner: tuple[int, ...] = (), fill: int = 0) -> np.ndarray:
        rows = np.zeros((0, *inner)) if values is None else values.reshape(-1, *inner)
        return pad(rows.astype(dtype), size, fill)

    # Subtracted in float64, because float32 could not hold an energy to a meV beside its bias.
    real = frames.atype >= 0
    atom_bias = np.where(real, bias[frames.atype], 0)
    weights = frames.atom_pref
    if weights is not None:
        weights = np.nan_to_num(weights, nan=float(loss.use_default_pf))
    known: dict[str, tuple[Any, ...]] = {
        "energy": (_less(frames.energy, atom_bias.sum(axis=1)), shape.frames),
        "force": (frames.force, shape.atoms, (3,)),
        "virial": (frames.virial, shape.frames, (3, 3)),
        "atom_energy": (_less(frames.atom_energy, atom_bias), shape.atoms),
        "atom_pref": (weights, shape.atoms, (), 1),
    }
    return Targets(
        pad(np.repeat(np.arange(len(frames), dtype=np.int32), frames.natoms), shape.atoms),
        padded(real.sum(axis=1), shape.frames, fill=1),
        {label: padded(*known[label]) for label in loss.labels},
    )


def _less(values: np.ndarray | None, offset: np.ndarray) -> np.ndarray | None:
    return None if values is None else values - offset
