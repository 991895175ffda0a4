"""Neighbours by trying every image of every atom, in NumPy."""

import itertools

import numpy as np


def neighbours(coord, atype, box, rcut, sel):
    """Index (N, K) and displacement (N, K, 3), nearest first, and the true counts (N, T)."""
    natoms = len(coord)
    pairs = coord[None] - coord[:, None]
    images = np.zeros((1, 3))
    if box is not None:
        inverse = np.linalg.inv(box)
        pairs = pairs - np.round(pairs @ inverse) @ box
        reach = np.floor(rcut * np.linalg.norm(inverse, axis=0) + 0.5).astype(int)
        images = np.array(list(itertools.product(*(range(-n, n + 1) for n in reach)))) @ box
    index = np.full((natoms, sum(sel)), -1)
    rij = np.zeros((natoms, sum(sel), 3))
    counts = np.zeros((natoms, len(sel)), int)
    for i in np.flatnonzero(atype >= 0):
        vectors = pairs[i, :, None] + images
        distance = np.linalg.norm(vectors, axis=-1)
        distance[i, len(images) // 2] = np.inf
        for t, size in enumerate(sel):
            atom, image = np.nonzero((distance < rcut) & (atype == t)[:, None])
            counts[i, t] = len(atom)
            kept = np.argsort(distance[atom, image])[:size]
            slots = sum(sel[:t]) + np.arange(len(kept))
            index[i, slots], rij[i, slots] = atom[kept], vectors[atom[kept], image[kept]]
    return index, rij, counts


def all_neighbours(coord, atype, box, rcut, capacity):
    """`neighbours` in one block for all types, with the true counts (N,)."""
    index, rij, counts = neighbours(coord, np.minimum(atype, 0), box, rcut, [capacity])
    return index, rij, counts[:, 0]


def canonical_order(index, rij, sel):
    """Slots (..., K) sorted within each type by distance, then direction, so that ties compare."""
    rij = np.round(np.asarray(rij, float), 4)
    owner = np.broadcast_to(np.repeat(np.arange(len(sel)), sel), index.shape)
    return np.lexsort((*np.moveaxis(rij, -1, 0), index, np.asarray(index) < 0, owner))


def reorder(values, order):
    values = np.asarray(values)
    trailing = (1,) * (values.ndim - order.ndim)
    return np.take_along_axis(values, order.reshape(order.shape + trailing), order.ndim - 1)


def assert_same_neighbours(actual, expected, sel, atol=1e-10):
    """Compare two (index, rij) pairs, whatever the order of the slots within each type."""
    orders = [canonical_order(np.asarray(index), rij, sel) for index, rij in (actual, expected)]
    (index, rij), (true_index, true_rij) = (
        [reorder(values, order) for values in pair]
        for pair, order in zip((actual, expected), orders, strict=True)
    )
    np.testing.assert_array_equal(index, true_index)
    np.testing.assert_allclose(rij, true_rij, rtol=0, atol=atol)
