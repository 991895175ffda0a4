import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from tests.primitives.record import Record
from tests.primitives.rowwise import definitions

# Rows run along axis 0, and are too long to be unrolled. test_accuracy.py has single, short rows.
ROWS = np.random.default_rng(0).normal(size=(17, 2))
ROWS[-1, 0] = 12  # An outlier takes the other path of some rules.


def _along_axis_0(name, **options):
    def reference(x):
        return getattr(definitions, name)(x.T, **options).T

    op = functools.partial(getattr(jaxops, name), axis=0, **options)
    # Beside a probability near 1, the reference itself would cancel.
    return _record(name, op, reference, ROWS / 4)


def _cross_entropy(x, label):
    return -definitions.log_softmax(x.T)[np.arange(2), label].mean()


def _binary_cross_entropy(x, label, pos_weight):
    return jaxops.binary_cross_entropy_with_logits(x, label, None, "sum", pos_weight)


_record = functools.partial(Record, kind="structured")

RECORDS = [
    *map(_along_axis_0, ["softmax", "log_softmax", "logsumexp"]),
    _along_axis_0("norm", p=3),  # It goes through the primitives of p = 2, and one more.
    _record(
        "negative_norm",
        functools.partial(jaxops.norm, p=-2),
        functools.partial(definitions.norm, p=-2),
        np.array([0.3, -1.2, 0.8]),
    ),
    _record("short_softmax", jaxops.softmax, definitions.softmax, np.array([0.3, -1.2, 0.8])),
    Record("logaddexp", jaxops.logaddexp, definitions.logaddexp),
    _record(
        "cross_entropy",
        functools.partial(jaxops.cross_entropy, axis=0),
        _cross_entropy,
        ROWS,
        np.int32([3, 8]),
    ),
    _record(
        "soft_cross_entropy",
        functools.partial(jaxops.cross_entropy, axis=0, soft_label=True),
        lambda x, label: -(label.T * definitions.log_softmax(x.T)).sum(1).mean(),
        ROWS[:, :1] / 4,
        np.linspace(0.01, 0.1, 17)[:, None],
    ),
    _record(
        "binary_cross_entropy_with_logits",
        _binary_cross_entropy,
        lambda *operands: jnp.sum(definitions.binary_cross_entropy(*operands)),
        np.array([-2.3, 0.4, 3.1]),
        np.array([0.2, 0.9, 0.5]),
        np.array([1.5]),
    ),
    _record(
        "layer_norm",
        functools.partial(jaxops.layer_norm, normalized_shape=17),
        definitions.layer_norm,
        ROWS[:, 0],
    ),
]
