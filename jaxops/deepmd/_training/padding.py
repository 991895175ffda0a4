"""Frames, padded to a static shape and dealt to the devices."""

from typing import Any, NamedTuple

import numpy as np

from jaxops.deepmd._data import Frames
from jaxops.deepmd._energy.layout import Layout, make_layout
from jaxops.deepmd._training.shapes import Shape


class Batch(NamedTuple):
    """Every array has a row for each device. Missing and padded labels are 0, but weights 1."""

    coord: Any
    atype: Any
    box: Any
    layout: Layout
    labels: dict[str, Any]  # Energies are without the bias, as the model predicts them.


def pad_frames(
    frames: Frames, shape: Shape, labels: frozenset[str], bias: np.ndarray, dtype: str
) -> Batch:
    def dealt(values: Any, inner: tuple[int, ...], fill: Any = 0, kind: str = dtype) -> np.ndarray:
        padded = np.full((shape.frames * shape.groups, *inner), fill, kind)
        if values is not None:
            padded[tuple(map(slice, values.shape))] = values
        by_group = padded.reshape(shape.frames, shape.groups, *inner).swapaxes(0, 1)
        return np.repeat(by_group, shape.sharers, axis=0)

    # Subtracted in float64, because float32 could not hold an energy to a meV beside its bias.
    atom_bias = np.where(frames.atype >= 0, bias[frames.atype], 0)
    natoms = shape.natoms
    targets: dict[str, tuple[Any, ...]] = {
        "energy": (_less(frames.energy, atom_bias.sum(axis=1)), ()),
        "force": (frames.force, (natoms, 3)),
        "virial": (frames.virial, (3, 3)),
        "atom_energy": (_less(frames.atom_energy, atom_bias), (natoms,)),
        "atom_pref": (frames.atom_pref, (natoms,), 1),
    }
    atype = dealt(frames.atype, (natoms,), -1, "int32")
    layouts = [make_layout(own, shape.capacities, shape.sharers) for own in atype[:: shape.sharers]]
    return Batch(
        coord=dealt(frames.coord, (natoms, 3)),
        atype=atype,
        box=None if frames.box is None else dealt(frames.box, (3, 3), frames.box[0]),
        layout=tuple(np.concatenate(blocks)[:, None] for blocks in zip(*layouts, strict=True)),
        labels={label: dealt(*targets[label]) for label in labels},
    )


def _less(values: np.ndarray | None, offset: np.ndarray) -> np.ndarray | None:
    return None if values is None else values - offset
