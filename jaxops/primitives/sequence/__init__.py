"""Paddle's operators on the sequences of a LoDTensor."""

from jaxops.primitives.sequence.expand import sequence_expand
from jaxops.primitives.sequence.mask import sequence_mask
from jaxops.primitives.sequence.pad import sequence_pad, sequence_unpad
from jaxops.primitives.sequence.pool import sequence_pool
from jaxops.primitives.sequence.reset import lod_reset
from jaxops.primitives.sequence.reverse import sequence_reverse
from jaxops.primitives.sequence.softmax import sequence_softmax

__all__ = [
    "lod_reset",
    "sequence_expand",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_unpad",
]
