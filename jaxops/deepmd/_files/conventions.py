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
from jaxops.deepmd._files.kinds import kind_of
from jaxops.deepmd._models.model import Model, Operands, as_dtype, isolated_outputs
from jaxops.deepmd._models.stored_nets import LIKE_TENSORFLOW

_BIASES = ("bias", "table_shift")


def from_backend(stored: Model, backend: str | None) -> Model:
    """The model that gives the energies which these stored values give in `backend`."""
    a = stored.architecture
    statistics = kind_of(DESCRIPTORS, a.descriptor).stored.from_backend(stored, backend)
    return _with_shifted_bias(replace(stored, statistics=statistics), backend, 1)


def to_backend(model: Model) -> tuple[Model, str]:
    """The inverse of `from_backend`: values to store, which suit every back end if any do."""
    statistics, backend, _ = kind_of(DESCRIPTORS, model.architecture.descriptor).stored.to_backend(
        model
    )
    # A stored atom_ener names every type, and then the back ends agree.
    biases = _with_shifted_bias(model, "jaxops", -1).statistics
    return replace(
        model, statistics=statistics | {k: biases[k] for k in _BIASES if k in biases}
    ), backend


def backend_warning(model: Model) -> str | None:
    """Which back end would read the model as another, if one would."""
    a = model.architecture
    if a.short_range and not a.descriptor.mixes_types:
        return (
            "This model runs only in jaxops: deepmd-kit reads a short-range table from a .dp file "
            "only with a descriptor that mixes types, such as se_atten_v2."
        )
    return kind_of(DESCRIPTORS, a.descriptor).stored.to_backend(model)[2]


def _with_shifted_bias(model: Model, backend: str | None, sign: int) -> Model:
    a = model.architecture
    if not (zeroed := a.pinned_types):
        return model
    if a.descriptor.mixes_types:  # Their one net's output is subtracted for every type.
        zeroed = tuple(range(a.ntypes))
    elif backend not in LIKE_TENSORFLOW:
        # The others take the types that a short atom_ener leaves out as pinned.
        zeroed += tuple(range(len(a.fitting.atom_ener), a.ntypes))
    shift = sign * _bias_shift(model, zeroed)
    shifted = {key: x + shift for key, x in model.statistics.items() if key in _BIASES}
    return replace(model, statistics=model.statistics | shifted)


def _bias_shift(model: Model, zeroed_types: Sequence[int]) -> np.ndarray:
    """How much larger the bias (T,) is here than under deepmd-kit's rule, for equal energies."""
    a = model.architecture
    wide = replace(a, dtype="float64") if a.can_use_float64 else a
    zeroed = np.array(zeroed_types, np.int32)

    @jax.jit
    def difference(operands: Operands) -> jax.Array:
        zeros = jnp.zeros((len(zeroed), 1, a.descriptor.width), wide.dtype)
        theirs = a.fitting(operands.params, zeros, zeroed)[:, 0]
        return isolated_outputs(wide, operands).at[zeroed].add(-theirs)

    statistics = replace(model, architecture=wide).compact_statistics()
    with jax.enable_x64(a.can_use_float64):
        return np.asarray(
            difference(Operands(as_dtype(model.params, wide.dtype), statistics)), float
        )
