"""The pickle that LAMMPS loads: one call of `load`, on a dictionary of built-in values.

Every such file names this module and that function, so neither may ever move.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.containers import from_bytes, to_bytes
from jaxops.deepmd._lammps.pair_style import PairStyle
from jaxops.deepmd._lammps.process import ending_job_on_error
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.settings import own_settings

FORMAT_VERSION = 1


def to_pickle(
    models: Sequence[Model], exact: bool, fparam: list[float] | None, aparam: list[float] | None
) -> bytes:
    """It holds the models themselves, so that it can be copied to another machine alone."""
    state = {"format": FORMAT_VERSION, "models": list(map(to_bytes, models)), "exact": exact}
    state |= {name: x for name, x in [("fparam", fparam), ("aparam", aparam)] if x is not None}

    class Call:
        def __reduce__(self) -> tuple[Any, ...]:
            return load, (state,)

    return pickle.dumps(Call(), protocol=4)


@ending_job_on_error()
@own_settings()
def load(state: dict[str, Any]) -> PairStyle:
    if state["format"] > FORMAT_VERSION:
        raise InputError(
            f"this file for LAMMPS has format version {state['format']}, and this jaxops reads up "
            f"to {FORMAT_VERSION}; upgrade jaxops, or write it again with `jaxops-dp lammps`"
        )
    models = [from_bytes(content) for content in state["models"]]
    return PairStyle(models, state["exact"], state.get("fparam"), state.get("aparam"))
