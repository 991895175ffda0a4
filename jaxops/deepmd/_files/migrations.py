"""What checkpoints of earlier formats lack, so that they resume as today's do.

Format 2 added the checksum, and format 3 the descriptors beside se_e2_a.
"""

from jaxops.deepmd._files.tree import from_backend
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Tree


def description(stored: Tree, version: int) -> Tree:
    """A checkpoint's JSON in today's format."""
    if version < 4:  # Beside a record of their layers, they hold the section that it came from.
        return stored | {"model": stored["model_def_script"]}
    return stored


def model(stored: Model, version: int) -> Model:
    """Format 1 applies ``exclude_types`` and ``atom_ener`` as a model file does."""
    return from_backend(stored, "jaxops") if version == 1 else stored
