"""Settings that deepmd-kit's back ends read differently, expressed in the statistics.

Its ``atom_ener`` subtracts a net's output for zero features. An isolated atom has those only if
davg is zero, so a `Model` subtracts the output for an isolated atom, and the bias makes up for it.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._model.atom_energies import Operands, isolated_outputs
from jaxops.deepmd._model.model import Model, as_dtype
from jaxops.deepmd._model.stored_nets import LIKE_TENSORFLOW
from jaxops.deepmd._model_files.kinds import kind_of


def from_backend(stored: Model, backend: str | None) -> Model:
    """The model that gives the energies which these stored values give in `backend`."""
    a = stored.architecture
    statistics = kind_of(DESCRIPTORS, a.descriptor).stored.from_backend(stored, backend)
    zeroed = a.pinned_types
    if zeroed and backend not in LIKE_TENSORFLOW:
        # The others take the types that a short atom_ener leaves out as pinned.
        zeroed += tuple(range(len(a.fitting.atom_ener), a.ntypes))
    bias = stored.bias + _bias_shift(replace(stored, statistics=statistics), zeroed)
    return replace(stored, statistics=statistics | {"bias": bias})


def to_backend(model: Model) -> tuple[Model, str]:
    """The inverse of `from_backend`: values to store, which suit every back end if any do."""
    a = model.architecture
    statistics, backend, _ = kind_of(DESCRIPTORS, a.descriptor).stored.to_backend(model)
    bias = model.bias - _bias_shift(model, a.pinned_types)
    return replace(model, statistics=statistics | {"bias": bias}), backend


def backend_warning(model: Model) -> str | None:
    """Which back end would read the descriptor as another, if one would."""
    return kind_of(DESCRIPTORS, model.architecture.descriptor).stored.to_backend(model)[2]


def _bias_shift(model: Model, zeroed_types: Sequence[int]) -> np.ndarray:
    """How much larger the bias (T,) is here than under deepmd-kit's rule, for equal energies."""
    a, shift = model.architecture, np.zeros(model.architecture.ntypes)
    if not zeroed_types:
        return shift
    wide = replace(a, dtype="float64") if a.can_use_float64 else a
    zeroed = np.array(zeroed_types, np.int32)

    @jax.jit
    def difference(operands: Operands) -> jax.Array:
        zeros = jnp.zeros((len(zeroed), 1, a.descriptor.width), wide.dtype)
        theirs = a.fitting(operands.params, zeros, zeroed)[:, 0]
        return isolated_outputs(wide, operands).at[zeroed].add(-theirs)

    statistics = replace(model, architecture=wide).compact_statistics()
    with jax.enable_x64(a.can_use_float64):
        return shift + np.asarray(
            difference(Operands(as_dtype(model.params, wide.dtype), statistics))
        )
