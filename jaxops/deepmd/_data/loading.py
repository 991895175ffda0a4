"""From a training input to its two streams of batches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxops.deepmd._config import DataInput, LossInput, TrainingInput
from jaxops.deepmd._data.batches import BatchStream
from jaxops.deepmd._data.sampling import kept_systems
from jaxops.deepmd._data.system import System, find_systems, warn_about_unsupported_files
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.fitting import parameter_names


@dataclass(frozen=True)
class TrainingData:
    """The data of one training run."""

    type_map: tuple[str, ...]
    training: BatchStream
    validation: BatchStream | None


def load_data(config: TrainingInput, type_map: Sequence[str] | None = None) -> TrainingData:
    """Find the systems of an input and check their shapes.

    ``type_map`` replaces the input's, for a run that starts from a model. Values are checked as
    frames are read, so survey the systems before training.
    """
    seed = config.training.seed or 0
    systems = _find(config, config.training_data, type_map or config.model.type_map or None)
    type_map = systems[0].type_map
    validation_systems = []
    if config.version == 1:
        systems = kept_systems(systems, config.training_data)
        validation_systems = [replace(system, sets=system.sets[-1:]) for system in systems]
        systems = [replace(system, sets=system.sets[:-1] or system.sets) for system in systems]
    elif config.validation_data:
        validation_systems = _find(config, config.validation_data, type_map)
    warn_about_unsupported_files([*systems, *validation_systems])

    sections = ("training.training_data", "training.validation_data")
    if config.version == 1:
        sections = ("training", "training.numb_test, the batch size of the test")
    training = _stream(systems, config.training_data, seed, sections[0])
    _check_labels(training, config.loss)
    if config.validation_data is None:
        return TrainingData(type_map, training, None)
    validation = _stream(validation_systems, config.validation_data, seed + 2**32, sections[1])
    return TrainingData(type_map, training, validation)


def _find(config: TrainingInput, data: DataInput, type_map: Sequence[str] | None) -> list[System]:
    return find_systems(
        data.systems,
        type_map,
        ntypes=config.model.ntypes or None,
        set_prefix=data.set_prefix,
        label_keys=data.label_keys or config.training_data.label_keys,
        # The energy bias needs energies, loss or not.
        labels=config.loss.labels | {"energy"} | parameter_names(config.model.fitting),
    )


def _stream(systems: list[System], data: DataInput, seed: int, section: str) -> BatchStream:
    try:
        return BatchStream(systems, data, seed)
    except InputError as error:
        raise InputError(f"{section}: {error}") from None


def _check_labels(stream: BatchStream, loss: LossInput) -> None:
    drawn = itertools.compress(stream.systems, stream.probabilities)
    sets = [frame_set for system in drawn for frame_set in system.sets]
    needs = [loss.needs(term) for term in loss.terms]
    if not any(labels <= frame_set.labels for labels in needs for frame_set in sets):
        wanted = " or ".join(" with ".join(sorted(labels)) for labels in needs)
        raise InputError(
            f"the loss needs {wanted} labels, but no training set has them (the first is "
            f"{sets[0].name})"
        )
