"""Frame and atomic parameters: inputs of the fitting net that come with the frames."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxops.deepmd._data import Frames, System
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.fitting import Fitting, parameter_names
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Statistics


def given_parameters(fitting: Fitting, frames: Frames) -> dict[str, np.ndarray]:
    """Those that the fitting takes: "fparam" (F, 1, P) or its default, and "aparam" (F, N, Q)."""
    given = {}
    for name, count in [("fparam", fitting.numb_fparam), ("aparam", fitting.numb_aparam)]:
        values, where = getattr(frames, name), f"{frames.source}: " * bool(frames.source)
        if not count:
            continue
        default = fitting.default_fparam if name == "fparam" else None
        if values is None and default is None:
            raise InputError(f"{where}there is no {name}, but the model's numb_{name} is {count}")
        values = np.full((len(frames), count), np.nan) if values is None else values
        if values.shape[-1] != count:
            raise InputError(
                f"{where}{name} has {values.shape[-1]} values for each "
                f"{'frame' if name == 'fparam' else 'atom'}, but the model's numb_{name} is {count}"
            )
        if default is not None:
            values = np.where(np.isnan(values), default, values)
        given[name] = values.reshape(len(frames), -1, count)
    return given


def atom_parameters(model: Model, frames: Frames) -> np.ndarray | None:
    """Normalised, with a row (P + Q,) for each atom of all the frames. None if there are none."""
    a, statistics = model.architecture, model.statistics
    columns = [
        np.broadcast_to(
            (values - statistics[f"{name}_avg"]) * statistics[f"{name}_inv_std"],
            (*frames.atype.shape, values.shape[-1]),
        )
        for name, values in given_parameters(a.fitting, frames).items()
    ]
    if not columns:
        return None
    return np.concatenate(columns, axis=-1, dtype=a.dtype).reshape(frames.atype.size, -1)


def check_parameters(fitting: Fitting, systems: Sequence[System]) -> None:
    """Refuse at once a set that lacks them, or has another number."""
    for system in systems if parameter_names(fitting) else ():
        for index in range(len(system.sets)):
            given_parameters(fitting, system.read(index, np.array([0])))


def parameter_statistics(
    fitting: Fitting, sample: Iterable[Frames], least_std: float
) -> Statistics:
    """The mean and the inverse deviation of each, over the frames or the atoms of a sample."""
    rows: dict[str, list[np.ndarray]] = {}
    for frames in sample if parameter_names(fitting) else ():
        for name, x in given_parameters(fitting, frames).items():
            rows.setdefault(name, []).append(x[:, 0] if name == "fparam" else x[frames.atype >= 0])
    statistics: Statistics = {}
    for name, parts in rows.items():
        values = np.concatenate(parts)
        deviation = np.maximum(values.std(axis=0), least_std)
        if not deviation.all():
            raise InputError(
                f"{name} {deviation.argmin()} is the same everywhere, so model.data_stat_protect "
                "must be above 0"
            )
        statistics |= {f"{name}_avg": values.mean(axis=0), f"{name}_inv_std": 1 / deviation}
    return statistics
