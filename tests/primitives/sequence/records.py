import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import LoDTensor
from tests.primitives.record import FLOATS, Record
from tests.primitives.sequence import loops

LENGTHS = np.int32([2, 0, 6])
ROWS = np.random.default_rng(0).normal(size=(8, 2))
X = LoDTensor.from_lengths(ROWS, [LENGTHS])
REPEATS = LoDTensor.from_lengths(np.zeros(4, np.int32), [[2, 1, 1]])


def _keeping_lod(reference):
    return lambda x: x.with_data(reference(x.data, x.lod[0]))


def _pool(x, pool_type):
    return loops.pool(x.data, x.lod[0], pool_type)


def _pad(x, pad_value):
    return loops.pad(x.data, x.lod[0], pad_value, 6), jnp.diff(x.lod[0]).astype(int)


def _unpad(padded, lengths):
    return LoDTensor.from_lengths(loops.unpad(padded, lengths), [lengths])


def _expand(x, y):
    repeats = np.diff(y.lod[0])
    lengths = np.repeat(np.diff(x.lod[0]), repeats)
    return LoDTensor.from_lengths(loops.expand(x.data, x.lod[0], repeats), [lengths])


_record = functools.partial(Record, kind="structured")

RECORDS = [
    # The linear types share their rules, and test_pool.py compares the gradients of all six.
    _record(
        "sequence_pool",
        functools.partial(jaxops.sequence_pool, pool_type="sqrt"),
        functools.partial(_pool, pool_type="sqrt"),
        X,
        linear=[0],
    ),
    _record(
        "sequence_pool_max",
        functools.partial(jaxops.sequence_pool, pool_type="max"),
        functools.partial(_pool, pool_type="max"),
        X,
    ),
    _record(
        "sequence_softmax",
        jaxops.sequence_softmax,
        _keeping_lod(loops.softmax),
        LoDTensor(2 * ROWS[:, :1], X.lod),
    ),
    _record(
        "sequence_reverse",
        jaxops.sequence_reverse,
        _keeping_lod(loops.reverse),
        X,
        linear=[0],
        dtypes=[*FLOATS, "complex64"],
    ),
    _record(
        "sequence_conv",
        jaxops.sequence_conv,
        lambda x, filter, bias: x.with_data(loops.conv(x.data, x.lod[0], filter, -1) + bias),
        LoDTensor.from_lengths(ROWS[:4], [[1, 0, 3]]),
        np.linspace(-1, 2, 12).reshape(4, 3),
        np.array([0.5, -1.0, 2.0]),
    ),
    _record(
        "sequence_pad",
        lambda x: jaxops.sequence_pad(x, 0, maxlen=6),
        lambda x: _pad(x, 0),
        X,
        linear=[0],
    ),
    _record(
        "sequence_unpad",
        functools.partial(jaxops.sequence_unpad, rows=8),
        _unpad,
        loops.pad(ROWS, X.lod[0], 9, 6),
        LENGTHS,
        linear=[0],
    ),
    _record(
        "sequence_expand",
        functools.partial(jaxops.sequence_expand, rows=10),
        _expand,
        X,
        REPEATS,
        linear=[0],
    ),
    _record(
        "sequence_mask",
        functools.partial(jaxops.sequence_mask, maxlen=4, dtype="int32"),
        lambda x: (jnp.arange(4) < x[:, None]).astype("int32"),
        LENGTHS,
        dtypes=["int32"],
    ),
    _record(
        "lod_reset",
        jaxops.lod_reset,
        lambda x, offsets: LoDTensor(x.data, [offsets]),
        X,
        np.int32([0, 5, 8]),
        linear=[0],
    ),
]
