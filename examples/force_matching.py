"""Fit a tanh pair potential to atomic forces.

Forces are the energy's first derivative, so training on them takes a second. Without --data, the
frames are generated from a Morse potential.

    python examples/force_matching.py [--data FOLDER] [--steps N]
"""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jaxops

DATA = flags.DEFINE_string("data", None, "A deepmd/npy system with rectangular periodic cells.")
STEPS = flags.DEFINE_integer("steps", 2000, "Training steps, of one frame each.", lower_bound=1)
SEED = flags.DEFINE_integer(
    "seed", 0, "Seed of the weights, the data and their order.", lower_bound=0
)

CUTOFF = 4.5  # Å
WIDTH = 16


class Frames(NamedTuple):
    positions: np.ndarray  # (frames, atoms, 3), Å
    sides: np.ndarray  # (frames, 3), Å
    forces: np.ndarray  # (frames, atoms, 3), eV/Å


def forces_of(pair_energy, positions, sides, types):
    """Minus the gradient of the energy, summed over each pair's nearest periodic image."""
    i, j = np.triu_indices(len(types), 1)
    low, high = np.minimum(types[i], types[j]), np.maximum(types[i], types[j])
    kinds = high * (high + 1) // 2 + low

    def energy(positions):
        separations = jaxops.mod(positions[j] - positions[i] + sides / 2, sides) - sides / 2
        r = jnp.linalg.norm(separations, axis=-1)
        return jnp.sum(pair_energy(r, kinds) * jnp.maximum(1 - (r / CUTOFF) ** 2, 0) ** 2)

    return -jax.grad(energy)(positions)


def initial_weights(key, kinds):
    """Each unit starts as a step at a random distance, more of them short, where forces are."""
    keys = jax.random.split(key, 2)
    steps_at = jaxops.truncated_gaussian_random(keys[0], (kinds, WIDTH), 1.0, 1.5, 0.7, CUTOFF)
    heights = jaxops.gaussian_random(keys[1], (kinds, WIDTH), std=0.02)
    return {"centre": jnp.log(steps_at), "slope": jnp.full_like(heights, 4.0), "height": heights}


def predict(weights, positions, sides, types):
    def network(r, kinds):
        w = jax.tree.map(lambda table: jax.nn.one_hot(kinds, len(table)) @ table, weights)
        return jnp.sum(
            w["height"] * jaxops.tanh(w["slope"] * (jnp.log(r)[:, None] - w["centre"])), -1
        )

    return forces_of(network, positions, sides, types)


def train(key, frames, types, steps):
    def loss(weights, frame):
        return jnp.mean((predict(weights, frame.positions, frame.sides, types) - frame.forces) ** 2)

    adam = optax.adam(optax.exponential_decay(0.02, steps, 0.03), b2=0.99)

    @jax.jit
    def adam_step(weights, state, frame):
        value, gradient = jax.value_and_grad(loss)(weights, frame)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    type_count = int(types.max()) + 1
    weights = initial_weights(key, type_count * (type_count + 1) // 2)
    state = adam.init(weights)
    order = np.random.default_rng(SEED.value).integers(len(frames.forces), size=steps)
    for step, index in enumerate(order, start=1):
        frame = Frames(*(array[index] for array in frames))
        weights, state, value = adam_step(weights, state, frame)
        if step == 1 or step % max(steps // 10, 1) == 0:
            print(f"step {step:5d}/{steps}  force RMSE {value**0.5:.3f} eV/Å", flush=True)
    return weights


@jaxops.no_grad()
def force_rmse(weights, frames, types):
    predicted = jax.lax.map(lambda f: predict(weights, f.positions, f.sides, types), frames)
    return float(jnp.sqrt(jnp.mean((predicted - frames.forces) ** 2)))


def generate(key, count=80):
    """A shaken two-element crystal."""
    cells = np.indices((4, 4, 4)).reshape(3, -1).T
    types, sides = cells.sum(axis=1) % 2, np.full((count, 3), 10.0, np.float32)
    positions = 2.5 * cells + jaxops.truncated_gaussian_random(
        key, (count, 64, 3), 0, 0.2, -0.4, 0.4
    )

    def morse(r, kinds):
        return (1 + kinds) * ((1 - jnp.exp(-1.4 * (r - 2.2 - 0.1 * kinds))) ** 2 - 1)

    forces = jax.jit(jax.vmap(lambda x, side: forces_of(morse, x, side, types)))(positions, sides)
    return Frames(np.asarray(positions), sides, np.asarray(forces)), types


def read_types(path):
    """Each atom's type, renumbered from 0 without gaps."""
    words = path.read_text(encoding="utf-8-sig", errors="replace").split()
    for word in words or [""]:
        if not re.fullmatch(r"\d+(\.0*(e\+0+)?)?", word):  # np.savetxt writes 1.0e+00.
            raise ValueError(f"{path.name} must hold a whole number from 0 per atom, got {word!r}")
    return np.unique(np.array(words, float), return_inverse=True)[1]


def load(folder):
    types = read_types(folder / "type.raw")
    if marks := [*folder.glob("nopbc"), *folder.glob("set.*/real_atom_types.npy")]:
        raise ValueError(f"the system must be periodic, with fixed types, but has {marks[0].name}")

    def read(name, *shape):
        paths = [part / name for part in sorted(folder.glob("set.*"))]
        arrays = [np.load(path).astype(np.float32) for path in paths]
        for path, array in zip(paths, arrays, strict=True):
            if array.size != len(array) * np.prod(shape) or not np.isfinite(array).all():
                raise ValueError(
                    f"{path} must hold {np.prod(shape)} finite numbers per frame "
                    f"(type.raw lists {len(types)} atoms), got shape {array.shape}"
                )
        return np.concatenate(
            [array.reshape(-1, *shape) for array in arrays] or [np.empty((0, *shape))]
        )

    cells = read("box.npy", 3, 3)
    sides = np.diagonal(cells, axis1=1, axis2=2)
    frames = Frames(read("coord.npy", len(types), 3), sides, read("force.npy", len(types), 3))
    if len(sides) < 2 or len({len(array) for array in frames}) > 1:
        raise ValueError("set.*/ must hold boxes, coordinates and forces for two frames or more")
    if np.any(cells * (1 - np.eye(3))) or sides.min() < 2 * CUTOFF:
        raise ValueError(f"the cells must be rectangular, with sides of {2 * CUTOFF} Å or more")
    return frames, types


def main(argv):
    if argv[1:]:
        raise app.UsageError(f"unexpected argument {argv[1]!r}; name a folder with --data")
    data_key, weight_key = jax.random.split(jax.random.key(SEED.value))
    try:
        frames, types = load(Path(DATA.value)) if DATA.value else generate(data_key)
    except (OSError, ValueError, EOFError) as error:
        raise SystemExit(f"cannot use {DATA.value}: {error}") from None
    split = len(frames.forces) * 4 // 5
    training = Frames(*(array[:split] for array in frames))
    held_out = Frames(*(array[split:] for array in frames))
    print(f"{len(types)} atoms; {split} frames to train on, {len(held_out.forces)} held out")
    weights = train(weight_key, training, types, STEPS.value)
    print(f"held-out force RMSE {force_rmse(weights, held_out, types):.3f} eV/Å", end="")
    print(f" (predicting zero gives {np.sqrt(np.mean(held_out.forces**2)):.3f})")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # JAX logs each back end that it does not find.
    app.run(main)
