"""Settings that deepmd-kit's back ends read differently, expressed in davg and the bias.

Of an excluded pair's slots, TensorFlow drops all. The other back ends, and a `Model`, drop only the
filled ones. The two rules agree where davg is zero, since an empty slot then holds zeros.
"""

from dataclasses import replace

import numpy as np

from jaxops.deepmd._model.fitting import bias_shift
from jaxops.deepmd._model.model import Model, without_excluded_slots

_LIKE_TENSORFLOW = ("TensorFlow", "jaxops")
_NEGLIGIBLE = 1e-30


def from_backend(stored: Model, backend: str | None) -> Model:
    """The model that gives the energies which these stored values give in `backend`."""
    a, statistics = stored.architecture, stored.statistics
    zeroed = a.pinned_types
    if backend in _LIKE_TENSORFLOW:
        statistics = without_excluded_slots(a, statistics)
    elif zeroed:  # The others take the types that a short atom_ener leaves out as pinned.
        zeroed += tuple(range(len(a.atom_ener), a.ntypes))
    bias = statistics.bias + bias_shift(replace(stored, statistics=statistics), zeroed)
    return replace(stored, statistics=statistics._replace(bias=bias))


def to_backend(model: Model) -> tuple[Model, str]:
    """The inverse of `from_backend`: values to store, which suit every back end if any do."""
    bias = model.statistics.bias - bias_shift(model, model.architecture.pinned_types)
    statistics = model.statistics._replace(bias=bias)
    if _empty_slots_count(model):
        return replace(model, statistics=statistics), "PyTorch"
    return replace(model, statistics=statistics._replace(davg=_compressible_davg(model))), "jaxops"


def exclusion_warning(model: Model) -> str | None:
    """Which back end would read `exclude_types` as another model, if one would."""
    if _empty_slots_count(model):
        return (
            "This model will give wrong energies if converted to .pb: it applies exclude_types as "
            "deepmd-kit's PyTorch back end does. Convert it to .pth instead."
        )
    if (_compressible_davg(model)[model.architecture.excluded_slots] > _NEGLIGIBLE).any():
        return (
            "This model will give wrong energies if converted to .pth: it applies exclude_types as "
            "deepmd-kit's TensorFlow back end does. Convert it to .pb instead."
        )
    return None


def _empty_slots_count(model: Model) -> bool:
    return bool(np.asarray(model.statistics.davg)[model.architecture.excluded_slots].any())


def _compressible_davg(model: Model) -> np.ndarray:
    """`dp compress` starts a type's table at floor(-davg / dstd) of its first slot, even if that is
    excluded. Any positive davg there gives -1, which usually covers the empty slots that count.
    """
    davg, dstd = np.array(model.statistics.davg), np.asarray(model.statistics.dstd)
    depth = (davg / dstd)[..., 0].max(axis=1)
    first = np.where(depth > 1, depth * dstd[:, 0, 0], _NEGLIGIBLE)
    is_needed = model.architecture.excluded_slots[:, 0] & (depth > 0)
    davg[is_needed, 0, 0] = first[is_needed]
    return davg
