"""Frames as dense as water, and the usual water model, for where the real data is not at hand."""

import numpy as np

SPACING = 3.1  # Å
MOLECULE = np.array([[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]])


def frame(cells, seed=0):
    """Coordinates, cell and types of a rattled lattice of cells³ molecules."""
    sites = SPACING * np.indices((cells,) * 3).reshape(3, -1).T
    coord = (sites[:, None] + MOLECULE).reshape(-1, 3)
    coord += np.random.default_rng(seed).normal(0, 0.1, coord.shape)
    return coord, SPACING * cells * np.eye(3), np.tile([0, 1, 1], cells**3)


def write_job(folder, frames=4):
    """Write frames of 192 atoms that springs tie to their sites, and return an input for them."""
    coord, box, atype = map(np.array, zip(*(frame(4, seed) for seed in range(frames)), strict=True))
    shift = coord - coord.mean(axis=0)
    labels = {"energy": (shift**2).sum(axis=(1, 2)), "force": -2 * shift}
    (folder / "set.000").mkdir(parents=True)
    np.savetxt(folder / "type.raw", atype[0], fmt="%d")
    for name, values in {"coord": coord, "box": box, **labels}.items():
        np.save(folder / "set.000" / name, values.reshape(frames, -1))
    descriptor = {"sel": [46, 92], "neuron": [25, 50, 100], "axis_neuron": 16}
    return {
        "model": {
            "type_map": ["O", "H"],
            "descriptor": {"type": "se_e2_a", "type_one_side": True, **descriptor},
            "fitting_net": {"neuron": [240, 240, 240]},
        },
        "learning_rate": {"start_lr": 1e-3},
        "training": {"training_data": {"systems": [str(folder)]}, "numb_steps": 100, "seed": 1},
    }
