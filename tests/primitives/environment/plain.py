"""The three operators' formulas in plain ``jax.numpy``, and small operands for them."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.neighbors import brute_force

# A narrower switch would magnify the rounding of float32 displacements beyond check_op's tolerance.
RCUT, RCUT_SMTH, SEL = 3.0, 1.5, (2, 4)
SETTINGS = {"rcut": RCUT, "rcut_smth": RCUT_SMTH, "sel": SEL}


def environment_operands():
    """Two frames with empty slots, a virtual atom, and neighbours across a sheared cell's faces."""
    # With this seed, scaling coord or box by 2.5%, as check_op does, changes no neighbour list.
    rng = np.random.default_rng(1655)
    box = np.array([[3.9, 0.2, 0], [4.5, 4.3, 0.3], [0.4, -0.5, 4.6]]) + rng.normal(
        0, 0.1, (2, 3, 3)
    )
    atype = np.array([[0, 1, 1, 0, 1], [1, -1, 0, 1, 1]], np.int32)
    # No pair is so close that rounding a coordinate shows in the results.
    sites = np.array([[0, 0, 0], [1.7, 0.3, 0], [0.2, 1.9, 0.4], [-0.3, 0.1, 2.9], [2, 2.2, 2]])
    return sites + rng.normal(0, 0.1, (2, 5, 3)), atype, box, *rng.uniform(0.5, 1.5, (2, 2, 6, 4))


def product_operands():
    rng = np.random.default_rng(4)
    floats = [rng.normal(size=(2, 5, 6, *tail)) for tail in [(4,), (4, 3), (3,)]]
    return *floats, rng.integers(-1, 5, (2, 5, 6), np.int32)


def environment_near(coord, atype, box):
    """prod_env_mat_a with the neighbours that brute force finds for these frames held fixed."""
    found = [brute_force.neighbours(*x, RCUT, SEL)[:2] for x in zip(coord, atype, box, strict=True)]
    nlist, vectors = map(np.stack, zip(*found, strict=True))
    nlist = nlist.astype(np.int32)
    frame, filled = np.arange(len(coord), dtype=np.int32)[:, None, None], nlist[..., None] >= 0
    direct = coord[frame, nlist] - coord[:, :, None]
    shift = np.round((vectors - direct) @ np.linalg.inv(box)[:, None])

    def environment(coord, atype, box, davg, dstd):
        rij = (
            coord[frame, nlist] - coord[:, :, None] + shift.astype(box.dtype) @ box[:, None]
        ) * filled
        safe, scale = jnp.where(filled, rij, 1), (atype >= 0)[..., None, None] / dstd[atype]
        matrix = jnp.vectorize(_row, signature="(3)->(4)")(safe) * filled
        slope = jnp.vectorize(jax.jacfwd(_row), signature="(3)->(4,3)")(safe)
        return (matrix - davg[atype]) * scale, -slope * (scale * filled)[..., None], rij, nlist

    return environment


def _row(d):
    r = jnp.sqrt(d @ d)
    u = jnp.maximum((r - RCUT_SMTH) / (RCUT - RCUT_SMTH), 0)
    return (1 - 10 * u**3 + 15 * u**4 - 6 * u**5) * jnp.append(1 / r, d / r**2)


def force(net_deriv, in_deriv, nlist):
    p = jnp.einsum("fikc,fikca->fika", net_deriv, in_deriv)
    return jnp.einsum("fika,fikm->fma", p, _is_atom(nlist, p.dtype)) - p.sum(axis=2)


def virial(net_deriv, in_deriv, rij, nlist):
    is_atom = _is_atom(nlist, rij.dtype)
    atoms = jnp.einsum("fikc,fikca,fikb,fikm->fmab", net_deriv, in_deriv, rij, is_atom)
    return atoms.sum(axis=1), atoms


def _is_atom(nlist, dtype):
    return jax.nn.one_hot(nlist, nlist.shape[1], dtype=dtype)
