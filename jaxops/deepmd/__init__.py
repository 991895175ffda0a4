"""DeePMD potentials: training, model files and inference.

This package needs the extra of the same name: ``pip install ".[deepmd]"``.
"""

from jaxops._public import publish as _publish
from jaxops.deepmd._errors import InputError

try:
    from jaxops.deepmd._inference.deep_pot import DeepPot
    from jaxops.deepmd._inference.model_devi import calc_model_devi
    from jaxops.deepmd._training import TrainingResult, train
except ModuleNotFoundError as error:
    error.add_note('jaxops.deepmd needs its extra: pip install ".[deepmd]"')
    raise

__all__ = ["DeepPot", "InputError", "TrainingResult", "calc_model_devi", "train"]


_publish(__name__)
