"""Refusing a model that is too large for this process, before XLA aborts over it."""

import numpy as np

from jaxops.deepmd._config import ModelInput
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._training.devices import Devices

_STATE_COPIES = 3  # The weights, and Adam's two moments.


def check_model_fits(section: ModelInput, ntypes: int, dtype: str, devices: Devices) -> None:
    """Ask the system for the least memory that training will need, and give it back untouched."""
    # While a checkpoint is saved, the host holds the state as arrays and as the file's bytes.
    holders = 2 + sum(device.platform == "cpu" for device in devices.mesh.local_devices)
    weights = section.count_weights(ntypes)
    size = weights * np.dtype(dtype).itemsize * _STATE_COPIES * holders
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        raise InputError(
            f"out of memory: model.fitting_net.neuron {list(section.fitting.neuron)} and "
            f"model.descriptor.neuron {list(section.descriptor.neuron)} give {weights:,} weights "
            f"for {ntypes} types. Training them takes at least {size / 2**30:.1f} GiB, which this "
            "machine or its ulimit does not allow; use narrower nets"
        ) from None
