"""Awkward and invalid frames, padded to one size so that they share compilations."""

import numpy as np

ATOMS, RCUT, SEL = 40, 3.0, (20, 28)

TRICLINIC = np.array([[7.1, 0.3, -0.4], [2.0, 6.6, 0.5], [-1.5, 1.9, 6.8]])


def random_frame(box, seed=0, *, real=ATOMS, cells=3):
    """Atoms of two types, spread over ``cells`` cells to each side of the origin."""
    rng = np.random.default_rng(seed)
    atype = np.where(np.arange(ATOMS) < real, rng.integers(0, 2, ATOMS), -1)
    coord = rng.uniform(-cells, cells, (ATOMS, 3)) @ box
    return coord, rng.permutation(atype).astype(np.int32), np.array(box, float)


def sheared_frame(seed):
    """A random cell in a random basis, and the same frame in one that brute force can manage."""
    rng = np.random.default_rng(seed)
    box = rng.uniform(3, 9, (3, 1)) * (np.eye(3) + rng.uniform(-0.3, 0.3, (3, 3)))
    frame = random_frame(box, seed, real=min(ATOMS, int(0.12 * abs(np.linalg.det(box))) + 1))
    shear = np.tril(rng.integers(-9, 9, (3, 3)), -1) + np.eye(3)
    return (*frame[:2], rng.permutation(shear @ shear.T) @ box), frame


def _valid():
    """Each frame, and an equivalent one that brute force can manage (None for itself)."""
    coord, atype, box = plain = random_frame(TRICLINIC)
    cluster = random_frame(6 * np.eye(3), cells=0.5)[0]
    sites = np.resize(np.array(list(np.ndindex(4, 4, 2)), float), (ATOMS, 3))
    salt = np.where(np.arange(ATOMS) < 32, sites.sum(axis=1) % 2, -1).astype(np.int32)
    shear = np.array([[1, 0, 0], [31, 1, 0], [-12, 57, 1]])
    # Each pair of rows is at nearly 120°, so only the sum of all three is short.
    flat = random_frame(np.array([[9, 0, 0], [-4.4, 7.8, 0], [-4.4, -7.7, 2.5]]), real=20)
    return {
        "triclinic": (plain, None),
        "left-handed": (random_frame(TRICLINIC[[1, 0, 2]], 1), None),
        "sheared": ((coord, atype, shear @ box), plain),
        "nearly flat": (flat, None),
        "thin": (random_frame(np.diag([1.1, 14, 17])), None),
        "smaller than the cutoff": (random_frame(TRICLINIC / 3.2, real=2), None),
        "many bins": (random_frame(np.diag([22, 6.2, 3.1])), None),
        "far outside": (random_frame(TRICLINIC, cells=1000), None),
        "on faces, a shell at the cutoff": ((1.5 * sites, salt, np.diag([6.0, 6, 3])), None),
        "cluster in a huge box": ((cluster, atype, 1e6 * np.eye(3)), None),
        "open": ((cluster, atype, None), None),
        # 1024 bins apart, the two halves share their keys.
        "open, far apart": ((cluster + 1024 * RCUT * atype[:, None], atype, None), None),
        "all virtual": (random_frame(TRICLINIC, real=0), None),
        "virtual atom at NaN": (
            (_with(coord, 3, np.nan), _with(atype, 3, -1), box),
            (coord, _with(atype, 3, -1), box),
        ),
    }


def _invalid():
    """Each frame, and what an error about it has to say."""
    coord, atype, box = random_frame(TRICLINIC)
    nan, twice = _with(coord, (5, 1), np.nan), _with(coord, 9, coord[4])
    return {
        "NaN coordinate": ((nan, atype, box), r"in coord, frame 0, atom 5: .*, nan, .*finite"),
        "open, infinite": (
            (_with(coord, 2, np.inf), atype, None),
            r"in coord, frame 0, atom 2: .*\[inf, .*finite",
        ),
        "unknown type": ((coord, _with(atype, 7, 2), box), r"atype\[0, 7\] is 2"),
        "type below -1": ((coord, _with(atype, 7, -2), box), r"atype\[0, 7\] is -2"),
        "zero box": ((coord, atype, 0 * box), "in box, frame 0: .* is singular"),
        "flat box": (
            (coord, atype, _with(box, 2, box[0] - box[1])),
            "in box, frame 0: .* is singular",
        ),
        "NaN box": (
            (coord, atype, _with(box, (1, 2), np.nan)),
            r"in box, frame 0: .*, nan\].* finite",
        ),
        "tiny box": ((coord, atype, box / 100), "in box, frame 0: .* too thin.*limit of 32768"),
        "beyond rounding": ((_with(coord, 6, 1e17), atype, box), r"coord\[0, 6\] is .* cells"),
        "coincident": ((twice, atype, box), "atoms 4 and 9 of frame 0"),
        "open, coincident": ((twice, atype, None), "atoms 4 and 9 of frame 0"),
        "coincident images": (
            (_with(coord, 9, coord[4] + box[0] - 2 * box[2]), atype, box),
            "atoms 4 and 9 of frame 0",
        ),
    }


def _with(array, place, value):
    array = array.copy()
    array[place] = value
    return array


VALID, INVALID = _valid(), _invalid()
