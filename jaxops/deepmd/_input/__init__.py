"""Training inputs in deepmd-kit's versions 1 and 2, as JSON or YAML."""

from jaxops.deepmd._input.model_section import ModelInput
from jaxops.deepmd._input.reader import parse_input, read_input
from jaxops.deepmd._input.sections import (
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

__all__ = [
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
