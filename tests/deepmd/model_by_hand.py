"""se_a and se_r in plain NumPy, one atom at a time, with small random models and their .dp files.

It takes complex input, so a step along the imaginary axis gives derivatives to full precision.
"""

import itertools
import json
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import h5py
import jax
import numpy as np

from jaxops import gaussian_random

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


@dataclass(frozen=True)
class Layer:
    n_in: int
    n_out: int
    activation: str
    shortcut: bool = False


@dataclass(frozen=True)
class Model:
    architecture: SimpleNamespace
    params: dict  # Laid out as `DeepPot.params`.
    statistics: dict
    min_nbor_dist: float = 0.8

    @property
    def bias(self):
        return np.array(self.statistics["bias"])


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
    ntypes, is_radial = len(sel), settings.get("type") == "se_e2_r"
    defaults = {"type": "se_e2_a", "rcut": 3.5, "rcut_smth": 1.0, "type_one_side": False}
    defaults |= {"exclude_types": (), "env_protection": 0.0, "set_davg_zero": False}
    d = SimpleNamespace(**defaults | ({} if is_radial else {"axis_neuron": 2}) | settings)
    d.sel, d.layers = sel, _hidden((1, *neuron), activation)
    widths = neuron[-1] * (1 if is_radial else d.axis_neuron), *fitting
    layers = *_hidden(widths, activation), Layer(widths[-1], 1, "none")
    a = SimpleNamespace(descriptor=d, fitting=SimpleNamespace(layers=layers, atom_ener=atom_ener))
    a.type_map = ("C", "H", "O")[:ntypes] if type_map is None else type_map
    a.rcut, a.ntypes, a.dtype = d.rcut, ntypes, dtype

    embedding = _new_nets(d.layers, ntypes ** (2 - d.type_one_side), (seed, 0), resnet_dt, 1)
    params = {"embedding": jax.tree.map(lambda *each: np.stack(each), *embedding)}
    params["fitting"] = _new_nets(layers, ntypes, (seed, 1), resnet_dt, 0.1)
    rng = np.random.default_rng(seed)
    davg, dstd = np.zeros((2, ntypes, sum(sel), 1 if is_radial else 4))
    davg[..., 0] = rng.uniform(0.02, 0.08, (ntypes, 1))
    dstd[..., 0], dstd[..., 1:] = rng.uniform(0.1, 0.2, (ntypes, 1)), 0.08
    for one, other in (*d.exclude_types, *(pair[::-1] for pair in d.exclude_types)):
        davg[one, np.repeat(range(ntypes), sel) == other] = 0
    statistics = {"davg": davg, "dstd": dstd, "bias": rng.uniform(-500, -10, ntypes)}
    return Model(a, jax.tree.map(lambda array: array.astype(dtype), params), statistics)


def _hidden(widths, activation):
    return tuple(Layer(n, m, activation, m in (n, 2 * n)) for n, m in itertools.pairwise(widths))


@jax.jit
def _normals(key):
    return gaussian_random(jax.random.wrap_key_data(key, impl="threefry2x32"), (2**16,))


def _new_nets(layers, count, seed, resnet_dt, idt_mean):
    """The weights that every release has drawn for this seed."""
    plan = [
        {"w": (0, (x.n_in + x.n_out) ** -0.5, (x.n_in, x.n_out)), "b": (0, 1, (x.n_out,))}
        | ({"idt": (idt_mean, 0.001, (x.n_out,))} if resnet_dt and x.shortcut else {})
        for x in layers
    ]
    size = count * sum(math.prod(shape) for layer in plan for *_, shape in layer.values())
    keys = np.random.SeedSequence(seed).generate_state(2 * -(-size // 2**16)).reshape(-1, 2)
    stream = iter(np.concatenate([_normals(key) for key in keys], dtype=float))

    def draw(mean, std, shape):
        return mean + std * np.fromiter(stream, float, math.prod(shape)).reshape(shape)

    return [[{k: draw(*x) for k, x in layer.items()} for layer in plan] for _ in range(count)]


def with_parts(model, descriptor=(), fitting=()):
    """The same arrays under an architecture with these fields of its parts replaced."""
    a = vars(model.architecture)
    parts = {"descriptor": descriptor, "fitting": fitting}
    parts = {name: SimpleNamespace(**vars(a[name]) | dict(x)) for name, x in parts.items()}
    return replace(model, architecture=SimpleNamespace(**a | parts))


def write_model(model, path, backend=None):
    """Write a .dp file. With a `backend` the values go in as they are, under that one's name."""
    a, d, fitting = model.architecture, model.architecture.descriptor, model.architecture.fitting
    ntypes, bias = len(d.sel), model.bias
    if fitting.atom_ener and not backend:  # A file's bias is for deepmd-kit's reading of atom_ener.
        apart = np.arange(ntypes)[:, None] * [100.0, 0, 0], None, np.arange(ntypes)
        ours, theirs = (atom_energies_by_hand(model, *apart, backend=x) for x in (None, "jaxops"))
        bias = bias + (ours - theirs).real

    def nets(layers, weights, hidden):
        def layer(x, arrays):
            arrays = {"idt": None} | {k: np.asarray(v, a.dtype) for k, v in arrays.items()}
            return {"activation_function": x.activation, "resnet": x.shortcut, "@variables": arrays}

        keys = {"neuron": [x.n_out for x in hidden], "activation_function": hidden[0].activation}
        keys["resnet_dt"] = any("idt" in arrays for arrays in weights[0])
        return keys, {"networks": [{"layers": list(map(layer, layers, net))} for net in weights]}

    stack = model.params["embedding"]
    each = [[{k: v[i] for k, v in w.items()} for w in stack] for i in range(len(stack[0]["w"]))]
    keys, embeddings = nets(d.layers, each, d.layers)
    descriptor = {k: x for k, x in vars(d).items() if k != "layers"} | keys
    variables = {name: model.statistics[name] for name in ("davg", "dstd")}
    descriptor |= {"embeddings": embeddings, "@variables": variables}
    keys, networks = nets(fitting.layers, model.params["fitting"], fitting.layers[:-1])
    keys |= {"type": "ener", "atom_ener": fitting.atom_ener, "@variables": {"bias_atom_e": bias}}
    parts = {"descriptor": descriptor, "fitting": keys | {"nets": networks}}
    tree = {"software": "by hand", "backend": backend or "jaxops"}
    tree["model"] = {"type": "standard", "type_map": a.type_map, **parts}
    tree["@variables"] = {"min_nbor_dist": np.array(model.min_nbor_dist)}
    with h5py.File(path, "w") as file:
        file.attrs["json"] = json.dumps(
            tree, default=lambda x: file.create_dataset(f"variable_{len(file):04}", data=x).name
        )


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
    is_radial = davg.shape[-1] == 1
    cells = np.array(list(itertools.product(range(-reach, reach + 1), repeat=3)))
    shifts = np.zeros((1, 3)) if box is None else cells @ box

    def output(kind, vectors_by_type):
        contracted, first = np.zeros((a.layers[-1].n_out, davg.shape[-1]), complex), 0
        for other, (size, vectors) in enumerate(zip(a.sel, vectors_by_type, strict=True)):
            slots, first = slice(first, first + size), first + size
            raw = _rows(a, vectors, size)[:, : davg.shape[-1]]
            rows = (raw - davg[kind, slots]) / dstd[kind, slots]
            if is_excluded := {kind, other} in map(set, a.exclude_types):
                rows[raw.any(axis=1) if backend == "PyTorch" else ...] = 0
            index = other if a.type_one_side else kind + len(a.sel) * other
            net = [{k: v[index] for k, v in w.items()} for w in model.params["embedding"]]
            embedded = net_by_hand(a.layers, net, rows[:, :1])
            if is_radial:
                rows = np.full(rows.shape, (a.type_one_side or not is_excluded) / 5)
            contracted += embedded.T @ rows / sum(a.sel)
        if is_radial:
            return fitted(kind, contracted.ravel())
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
