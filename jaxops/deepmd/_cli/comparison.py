"""Labels beside a model's predictions, for every quantity that ``jaxops-dp test`` reports."""

from typing import NamedTuple

import numpy as np

from jaxops.deepmd._data import Frames
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._runtime.settings import own_settings


class Quantity(NamedTuple):
    title: str  # With a place for "MAE" or "RMSE".
    unit: str
    columns: str


def _tensor(symbol: str) -> str:
    return " ".join(f"{symbol}{a}{b}" for a in "xyz" for b in "xyz")


# By the suffix of their detail files.
QUANTITIES = {
    "e": Quantity("Energy {}", "eV", "e"),
    "e_peratom": Quantity("Energy {}/Natoms", "eV", "e"),
    "f": Quantity("Force  {}", "eV/Å", "fx fy fz"),
    "v": Quantity("Virial {}", "eV", _tensor("v")),
    "v_peratom": Quantity("Virial {}/Natoms", "eV", _tensor("v")),
    "s": Quantity("Stress {}", "eV/Å³", _tensor("s")),
    "ae": Quantity("Atomic ener {}", "eV", "ae"),
}

# For some of those quantities, the labels (None if missing) and the predictions, as equal tables.
Pairs = dict[str, tuple[np.ndarray | None, np.ndarray]]


def compare(potential: DeepPot, frames: Frames) -> Pairs:
    """Evaluate the frames. Padding atoms have no rows, and do not count as atoms."""
    atomic = frames.atom_energy is not None
    with own_settings():
        results = potential._eval_frames(frames, atomic)  # Its errors name the file and the frame.
    energy, force, virial = results[:3]
    real = frames.atype >= 0
    atoms = real.sum(axis=1, keepdims=True)

    def per_frame(label: np.ndarray | None, predicted: np.ndarray, divisor: np.ndarray) -> tuple:
        label = None if label is None else label.reshape(predicted.shape) / divisor
        return label, predicted / divisor

    one = np.ones(())
    pairs = {
        "e": per_frame(frames.energy, energy, one),
        "e_peratom": per_frame(frames.energy, energy, atoms),
        "f": (None if frames.force is None else frames.force[real], force[real]),
        "v": per_frame(frames.virial, virial, one),
        "v_peratom": per_frame(frames.virial, virial, atoms),
    }
    if frames.box is not None:
        pairs["s"] = per_frame(frames.virial, virial, -np.abs(np.linalg.det(frames.box))[:, None])
    if frames.atom_energy is not None:
        pairs["ae"] = (frames.atom_energy[real][:, None], results[3][real])
    return pairs
