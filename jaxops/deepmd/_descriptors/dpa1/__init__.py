"""DPA-1, or se_atten: nets that all types share, a vector for each type, and attention."""

from jaxops.deepmd._descriptors.dpa1 import inputs, stored
from jaxops.deepmd._models.dpa1 import DPA1
from jaxops.deepmd._models.protocols import Kind, StoredDescriptor

# The second is the first with other defaults, and with fewer choices.
KINDS = (
    Kind[StoredDescriptor](("se_atten", "dpa1"), DPA1, inputs.KEYS, inputs.read, stored),
    Kind[StoredDescriptor](("se_atten_v2",), DPA1, inputs.KEYS_V2, inputs.read_v2, stored),
)
