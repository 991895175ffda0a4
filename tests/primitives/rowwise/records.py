import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from tests.primitives.record import Record
from tests.primitives.rowwise import definitions

# Too long to be unrolled, and so quicker to compile. test_accuracy.py has short rows.
ROW = np.random.default_rng(0).normal(size=17)
WITH_OUTLIER = np.r_[ROW[1:], 20]


def _cross_entropy(x, label):
    return -definitions.log_softmax(x)[label]


def _binary_cross_entropy(x, label, pos_weight):
    return jaxops.binary_cross_entropy_with_logits(x, label, None, "sum", pos_weight)


_record = functools.partial(Record, kind="structured")

RECORDS = [
    _record("softmax", jaxops.softmax, definitions.softmax, ROW),
    _record("log_softmax", jaxops.log_softmax, definitions.log_softmax, ROW),
    _record("logsumexp", jaxops.logsumexp, definitions.logsumexp, ROW),
    Record("logaddexp", jaxops.logaddexp, definitions.logaddexp),
    _record("cross_entropy", jaxops.cross_entropy, _cross_entropy, ROW, np.int32(3)),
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
        WITH_OUTLIER,
    ),
    # Any other p than 2 goes through the same primitives, and one more.
    _record("norm", functools.partial(jaxops.norm, p=3), lambda x: definitions.norm(x, 3), ROW),
]
