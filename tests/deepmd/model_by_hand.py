"""The se_a energy in plain NumPy, one atom at a time, and small random models to run it on.

It takes complex input, so a step along the imaginary axis gives derivatives to full precision.
"""

import itertools
from dataclasses import replace

import numpy as np

from jaxops.deepmd._descriptors.se_a.inputs import SeAInput
from jaxops.deepmd._fittings.energy.inputs import EnergyFittingInput
from jaxops.deepmd._models.model import Architecture, Model, new_params

FORMULAS = {
    "tanh": np.tanh,
    "relu": lambda x: np.where(x.real > 0, x, 0),
    "relu6": lambda x: np.where(x.real > 6, 6, np.where(x.real > 0, x, 0)),
    "softplus": lambda x: np.log(1 + np.exp(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "none": lambda x: x,
}
FORMULAS |= {"gelu_tf": FORMULAS["gelu"], "linear": FORMULAS["none"]}


def random_model(
    *,
    sel=(10, 11, 12),
    neuron=(2, 4),
    fitting=(6, 6),
    activation="tanh",
    resnet_dt=True,
    seed=0,
    type_map=None,
    atom_ener=(),
    dtype="float64",
    **settings,
):
    """An untrained model. The `settings` are keys of an input's descriptor."""
    ntypes, net = len(sel), {"activation_function": activation, "resnet_dt": resnet_dt}
    settings = {"rcut": 3.5, "rcut_smth": 1.0, "axis_neuron": 2, **net, **settings}
    descriptor = SeAInput(sel, neuron=neuron, **settings).build(ntypes)
    architecture = Architecture(
        ("C", "H", "O")[:ntypes] if type_map is None else type_map,
        descriptor,
        EnergyFittingInput(fitting, atom_ener=atom_ener, **net).build(
            ntypes, descriptor.width, False
        ),
        dtype,
    )
    rng = np.random.default_rng(seed)
    davg, dstd = np.zeros((2, ntypes, sum(sel), 4))
    davg[..., 0] = rng.uniform(0.02, 0.08, (ntypes, 1))
    dstd[..., 0], dstd[..., 1:] = rng.uniform(0.1, 0.2, (ntypes, 1)), 0.08
    davg[np.repeat(descriptor.excluded, sel, axis=1)] = 0
    statistics = {"davg": davg, "dstd": dstd, "bias": rng.uniform(-500, -10, ntypes)}
    return Model(architecture, new_params(architecture, seed, seed), statistics, {}, 0.8)


def with_parts(model, descriptor=(), fitting=()):
    """The same arrays under an architecture with these fields of its parts replaced."""
    a = model.architecture
    descriptor = replace(a.descriptor, **dict(descriptor))
    fitting = replace(a.fitting, **dict(fitting))
    return replace(model, architecture=replace(a, descriptor=descriptor, fitting=fitting))


def random_frame(natoms=12, ntypes=3, seed=0):
    """Coordinates, a triclinic cell and types, with no two atoms very close."""
    rng = np.random.default_rng(seed)
    box = np.array([[5.6, 0, 0], [0.9, 5.9, 0], [-0.7, 1.1, 6.1]])
    sites = rng.permutation(list(np.ndindex(3, 3, 3)))[:natoms]
    coord = (sites + rng.uniform(-0.2, 0.2, sites.shape)) / 3 @ box
    return coord, box, rng.permutation(np.arange(natoms) % ntypes)


def net_by_hand(layers, weights, x):
    for layer, weight in zip(layers, weights, strict=True):
        y = FORMULAS[layer.activation](x @ weight["w"] + weight["b"]) * weight.get("idt", 1)
        x = y + np.tile(x, layer.n_out // layer.n_in) if layer.shortcut else y
    return x


def atom_energies_by_hand(model, coord, box, atype, reach=2, backend=None):
    """Each atom's energy, with images up to `reach` cells away.

    With a `backend`, the model's values are taken as that back end of deepmd-kit takes a file's.
    """
    a, fitting = model.architecture.descriptor, model.architecture.fitting
    davg, dstd, bias = (model.statistics[name] for name in ("davg", "dstd", "bias"))
    cells = np.array(list(itertools.product(range(-reach, reach + 1), repeat=3)))
    shifts = np.zeros((1, 3)) if box is None else cells @ box

    def output(kind, vectors_by_type):
        contracted, first = np.zeros((a.layers[-1].n_out, 4), complex), 0
        for other, (size, vectors) in enumerate(zip(a.sel, vectors_by_type, strict=True)):
            slots, first = slice(first, first + size), first + size
            raw = _rows(a, vectors, size)
            rows = (raw - davg[kind, slots]) / dstd[kind, slots]
            if {kind, other} in map(set, a.exclude_types):
                rows[raw.any(axis=1) if backend == "PyTorch" else ...] = 0
            index = other if a.type_one_side else kind + len(a.sel) * other
            net = [{k: v[index] for k, v in w.items()} for w in model.params["embedding"]]
            contracted += net_by_hand(a.layers, net, rows[:, :1]).T @ rows / sum(a.sel)
        return fitted(kind, (contracted @ contracted[: a.axis_neuron].T).ravel())

    def fitted(kind, descriptor):
        return net_by_hand(fitting.layers, model.params["fitting"][kind], descriptor)[0]

    any_pinned = any(energy is not None for energy in fitting.atom_ener)
    unlisted = 0.0 if backend == "PyTorch" and any_pinned else None
    energies = []
    for centre, kind in zip(coord, atype, strict=True):
        near = [coord[atype == other][:, None] + shifts - centre for other in range(len(a.sel))]
        energy = output(kind, [vectors.reshape(-1, 3) for vectors in near]) + bias[kind]
        if dict(enumerate(fitting.atom_ener)).get(kind, unlisted) is not None:
            isolated = output(kind, np.zeros((len(a.sel), 0, 3)))
            energy -= fitted(kind, np.zeros(fitting.layers[0].n_in)) if backend else isolated
        energies.append(energy)
    return np.array(energies)


def by_hand(model, coord, box, atype, **options):
    """Atom energies, forces and the virial."""

    def slope(step, strain):
        deform = np.eye(3) + 1e-30j * strain
        moved = (coord + 1e-30j * step) @ deform, None if box is None else box @ deform
        return atom_energies_by_hand(model, *moved, atype, **options).sum().imag / 1e-30

    force = [-slope(step.reshape(-1, 3), 0) for step in np.eye(coord.size)]
    virial = [-slope(0, strain.reshape(3, 3).T) for strain in np.eye(9)]
    energies = atom_energies_by_hand(model, coord, box, atype, **options).real
    return energies, np.reshape(force, (-1, 3)), np.array(virial)


def _rows(a, vectors, size):
    r = np.sqrt((vectors**2).sum(axis=1))
    nearest = [i for i in np.argsort(r.real)[: size + 1] if 0 < r[i].real < a.rcut][:size]
    rows = np.zeros((size, 4), complex)
    for row, distance, vector in zip(rows, r[nearest], vectors[nearest], strict=False):
        u = (distance - a.rcut_smth) / (a.rcut - a.rcut_smth)
        weight = 1 if u.real < 0 else 1 - 10 * u**3 + 15 * u**4 - 6 * u**5
        row[:] = weight * np.array([1 / distance, *(vector / distance**2)])
    return rows
