"""References: each operator as a Python loop over concrete offsets.

They slice and concatenate only, so they run on NumPy arrays and JAX can differentiate them.
"""

import itertools

import jax.numpy as jnp
import numpy as np

from jaxops import LoDTensor

POOL_TYPES = ("sum", "average", "sqrt", "max", "first", "last")


def offsets_of(lengths):
    return np.cumulative_sum(np.asarray(lengths, np.int32), include_initial=True, dtype=np.int32)


def column(lengths=(2, 0, 3)):
    """The rows 1, 2, 3, … that Paddle's behaviour was recorded on."""
    return LoDTensor.from_lengths(np.arange(1.0, sum(lengths) + 1)[:, None], [list(lengths)])


def split(x, offsets):
    return [x[start:end] for start, end in itertools.pairwise(np.asarray(offsets).tolist())]


def _xp(x):
    return np if isinstance(x, np.ndarray) else jnp


def pool(x, offsets, pool_type, pad_value=0):
    xp = _xp(x)
    reduce = {
        "sum": lambda s: s.sum(0),
        "average": lambda s: s.sum(0) / len(s),
        "sqrt": lambda s: s.sum(0) / len(s) ** 0.5,
        "max": lambda s: xp.take_along_axis(s, s.argmax(0)[None], 0)[0],
        "first": lambda s: s[0],
        "last": lambda s: s[-1],
    }[pool_type]
    empty = xp.full(x.shape[1:], pad_value, x.dtype)
    return xp.stack([reduce(s) if len(s) else empty for s in split(x, offsets)])


def softmax(x, offsets):
    xp = _xp(x)
    weights = [xp.exp(s - s.max()) for s in split(x, offsets) if len(s)]
    return xp.concatenate([w / w.sum() for w in weights])


def reverse(x, offsets):
    return _xp(x).concatenate([s[::-1] for s in split(x, offsets)])


def pad(x, offsets, pad_value, maxlen):
    xp = _xp(x)
    filler = xp.broadcast_to(xp.asarray(pad_value, x.dtype), (maxlen, *x.shape[1:]))
    return xp.stack([xp.concatenate([s, filler[len(s) :]]) for s in split(x, offsets)])


def unpad(padded, lengths):
    return _xp(padded).concatenate([padded[i, :n] for i, n in enumerate(np.asarray(lengths))])


def expand(x, offsets, repeats):
    copies = [s for s, n in zip(split(x, offsets), repeats, strict=True) for _ in range(n)]
    return _xp(x).concatenate([x[:0], *copies])


def conv(x, offsets, filter, start):
    """Spare rows are left out. Only the taps that fall within a sequence are added up."""
    taps = filter.reshape(-1, x.shape[1], filter.shape[1])
    zero = _xp(x).zeros_like(x, shape=filter.shape[1])
    return _xp(x).stack([
        sum((s[k] @ tap for k, tap in enumerate(taps, i + start) if 0 <= k < len(s)), zero)
        for s in split(x, offsets)
        for i in range(len(s))
    ])  # fmt: skip
