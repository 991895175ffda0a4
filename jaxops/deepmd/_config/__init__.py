"""Training inputs in deepmd-kit's versions 1 and 2, as JSON or YAML."""

from jaxops.deepmd._config.document import Implied, parse_input, read_input
from jaxops.deepmd._config.sections import (
    KEYED_LABELS,
    TERMS,
    BatchRule,
    DataInput,
    LabelKeys,
    LearningRateInput,
    LossInput,
    OptimizerInput,
    ProbabilityBlock,
    TrainingInput,
    read_label_keys,
)
from jaxops.deepmd._models.descriptor import MAX_RCUT
from jaxops.deepmd._models.model import MAX_TYPES
from jaxops.deepmd._models.schema import MAX_INTEGER

__all__ = [
    "KEYED_LABELS",
    "MAX_INTEGER",
    "MAX_RCUT",
    "MAX_TYPES",
    "TERMS",
    "BatchRule",
    "DataInput",
    "Implied",
    "LabelKeys",
    "LearningRateInput",
    "LossInput",
    "OptimizerInput",
    "ProbabilityBlock",
    "TrainingInput",
    "parse_input",
    "read_input",
    "read_label_keys",
]
