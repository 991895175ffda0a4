"""Training inputs in deepmd-kit's versions 1 and 2, as JSON or YAML."""

from jaxops.deepmd._config.keys import MAX_TYPES
from jaxops.deepmd._config.model_section import ModelInput
from jaxops.deepmd._config.reader import parse_input, read_input
from jaxops.deepmd._config.sections import (
    TERMS,
    BatchRule,
    DataInput,
    LabelKeys,
    LearningRateInput,
    LossInput,
    OptimizerInput,
    ProbabilityBlock,
    RunInput,
    TrainingInput,
)
from jaxops.deepmd._parsing.values import MAX_INTEGER, MAX_RCUT

__all__ = [
    "MAX_INTEGER",
    "MAX_RCUT",
    "MAX_TYPES",
    "TERMS",
    "BatchRule",
    "DataInput",
    "LabelKeys",
    "LearningRateInput",
    "LossInput",
    "ModelInput",
    "OptimizerInput",
    "ProbabilityBlock",
    "RunInput",
    "TrainingInput",
    "parse_input",
    "read_input",
]
