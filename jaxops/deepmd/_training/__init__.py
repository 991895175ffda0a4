"""Training: from an input to a trained model, and the function that does so from Python."""

import json
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxops.deepmd._config.document import parse_input, read_input
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._runtime.outputs import check_distinct
from jaxops.deepmd._runtime.settings import announced_compilations, own_settings

Location = str | os.PathLike[str]


class TrainingResult(NamedTuple):
    """What `train` returns.

    Attributes:
        model: The trained model, which is also in the output file.
        curve: The learning curve's columns by name, such as ``rmse_f_trn``; empty without one.
    """

    model: DeepPot
    curve: dict[str, np.ndarray]


def train(
    input: Location | Mapping[str, Any],
    output: Location = "model.dp",
    *,
    restart: Location | None = None,
    init_model: Location | None = None,
    finetune: Location | None = None,
    use_pretrain_script: bool = False,
    model_branch: str | None = None,
    exact: bool = False,
    devices: int | None = None,
) -> TrainingResult:
    """Train a model as ``jaxops-dp train`` does, with the same files and the same result.

    Paths count from the working directory. Progress goes to the logger ``jaxops.deepmd``. Ctrl-C
    saves a checkpoint, and then raises `KeyboardInterrupt`.

    Args:
        input: The path of a JSON or YAML input, or its content as a dict.
        output: The model file to write.
        restart: A checkpoint to go on from.
        init_model: A model or checkpoint whose weights start a new run; ``sel`` may grow.
        finetune: Likewise, and the energy bias is first fitted to the new data.
        use_pretrain_script: Take ``descriptor`` and ``fitting_net`` from that model.
        model_branch: "RANDOM" keeps only the descriptor of ``finetune``, under a new fitting net.
        exact: Run the embedding nets on every neighbour.
        devices: How many of JAX's devices to use; by default all.

    Raises:
        InputError: For a fault in the input, the data or an argument.
        FloatingPointError: If the loss stops being finite. The last checkpoint is kept.
    """
    # optax is slow to import, and inference has no need of it.
    from jaxops.deepmd._training import curve, job, origin
    from jaxops.deepmd._training.devices import Devices

    resumed, initial, tuned = (Path(x) if x else None for x in (restart, init_model, finetune))
    source = origin.Source(resumed, initial, tuned, use_pretrain_script, model_branch)
    if devices is not None and not (isinstance(devices, int) and devices > 0):
        raise InputError(f"devices must be a whole number above 0, got {devices!r}")
    implied = origin.implied_keys(source)
    if isinstance(input, Mapping):
        config = parse_input(json.loads(json.dumps(input, default=_as_json)), implied)
    else:
        config = read_input(input, implied)
        check_distinct({"the input": Path(input), **job.named_paths(config, Path(output))})
    with own_settings(), announced_compilations():
        stop_signal = job.train(config, Path(output), Devices(devices), source, exact=exact)
    if stop_signal:
        raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
    file = Path(config.training.disp_file)
    has_rows = config.training.disp_training and file.is_file()
    return TrainingResult(DeepPot(output, exact=exact), curve.read_curve(file) if has_rows else {})


def _as_json(value: Any) -> Any:
    """What a Python program naturally holds in place of JSON's values."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) or hasattr(value, "tolist"):
        return dict(value) if isinstance(value, Mapping) else value.tolist()
    raise InputError(f"the input holds {value!r}, which is no number, text, path, list or dict")
