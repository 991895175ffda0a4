"""se_e2_a: the smooth descriptor with an embedding net for each type, or pair of types."""

from jaxops.deepmd._descriptors.se_a import inputs, stored
from jaxops.deepmd._models.protocols import Kind, StoredDescriptor
from jaxops.deepmd._models.se_a import SeA

KIND = Kind[StoredDescriptor](("se_e2_a", "se_a"), SeA, inputs.KEYS, inputs.read, stored)
