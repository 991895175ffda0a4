"""An ASE calculator for DeePMD models."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes
from ase.outputs import Properties
from ase.stress import full_3x3_to_voigt_6_stress

from jaxops.deepmd._data.frames import cell_with_open_axes
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.arguments import as_frames
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._inference.evaluator import SKIN, KeptList
from jaxops.deepmd._models.fitting import parameter_names
from jaxops.deepmd._runtime.settings import own_settings

__all__ = ["DP"]


class DP(Calculator):
    """Energy, forces and stress from any model of `DeepPot`'s, as ``deepmd.calculator.DP``.

    An axis that ``atoms.pbc`` leaves open is open, as in training. Moving the atoms or the cell
    compiles nothing anew, unless a capacity has to grow, and the neighbour list is kept while they
    move little. A model with parameters takes ``atoms.info["fparam"]``, and "aparam" from there or
    from ``atoms.arrays``.

    Args:
        model: The path of the model file.
        label: ASE's label for the calculator.
        type_dict: The model's type index for each chemical symbol; by default, its type map.
        exact: As for `DeepPot`.

    Attributes:
        dp: The `DeepPot` that does the work.
        type_dict: The type index in use for each symbol.
    """

    implemented_properties = [  # noqa: RUF012
        *("energy", "free_energy", "forces", "virial", "stress"),
        *("energies", "stresses"),
    ]
    discard_results_on_any_change = True
    dp: DeepPot
    type_dict: dict[str, int]
    _kept: KeptList | None = None
    _parameters: Mapping[str, Any] = {}

    def __init__(
        self,
        model: str | os.PathLike[str],
        label: str = "DP",
        type_dict: Mapping[str, int] | None = None,
        *,
        exact: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(label, str | None):
            raise InputError(f"label must be a string, got {label!r}; pass type_dict by keyword")
        super().__init__(label=label, model=model, type_dict=type_dict, exact=exact, **kwargs)

    def set(self, **kwargs: Any) -> dict[str, Any]:
        """Change ``model``, ``type_dict`` or ``exact``. ASE records them in its trajectories."""
        for name in sorted(kwargs.keys() - {"model", "type_dict", "exact"}):
            if (value := kwargs.pop(name)) is not None:  # As deepmd-kit's other keywords default.
                raise InputError(f"DP takes model, type_dict and exact, but got {name}={value!r}")
        settings = {**(self.parameters or {}), **kwargs}
        if "model" in kwargs:
            kwargs["model"] = os.fspath(kwargs["model"])
            dp = DeepPot(kwargs["model"], exact=settings["exact"])
        else:  # The path may lead to another file by now.
            dp = self.dp._with_exact(settings["exact"])
        self.dp, self.type_dict = dp, _type_indices(dp, settings["type_dict"])
        if kwargs.get("type_dict") is not None:
            kwargs["type_dict"] = dict(kwargs["type_dict"])  # ASE writes no other mapping.
        self._kept = None
        self.reset()
        return super().set(**kwargs)

    @own_settings()
    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Fill ``results`` with the totals, and with each atom's share if that is asked for."""
        super().calculate(atoms, properties, system_changes)
        self.results = {}  # If these atoms are refused, no earlier number may pass for theirs.
        current: Any = self.atoms
        symbols = current.get_chemical_symbols()
        if unknown := sorted({*symbols} - self.type_dict.keys()):
            raise InputError(
                f"atom {symbols.index(unknown[0])} is {unknown[0]}, which is not among the model's "
                f"types {list(self.type_dict)}; pass type_dict or --type-map to rename them"
            )
        cell = cell_with_open_axes(current.cell.array, current.pbc, current.positions)
        types = [self.type_dict[symbol] for symbol in symbols]
        atomic = "energies" in properties or "stresses" in properties
        architecture = self.dp._model.architecture
        self._kept = self._kept or KeptList(SKIN * architecture.rcut)
        self._parameters = self._parameters_of(current)
        frames = as_frames(architecture, current.positions, cell, types, **self._parameters)
        energy, forces, virial, *shares = self.dp._eval_frames(frames, atomic, self._kept)
        self.results = dict.fromkeys(("energy", "free_energy"), float(energy[0, 0]))
        self.results |= {"forces": forces[0], "virial": virial.reshape(3, 3)}
        if atomic:
            self.results["energies"] = shares[0].ravel()
        if cell is not None and current.cell.rank == 3:
            self.results["stress"] = _stress(virial, current)[0]
            if atomic:
                self.results["stresses"] = _stress(shares[1], current)
        elif "stress" in properties or "stresses" in properties:
            raise PropertyNotImplementedError("stress needs a periodic cell of three vectors")

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """What has changed since the last calculation, the model's parameters included."""
        now = self._parameters_of(atoms)
        before = dict.fromkeys(now, np.nan) | dict(self._parameters)
        changed = [name for name in now if not np.array_equal(now[name], before[name])]
        return [*super().check_state(atoms, tol), *changed]

    def _parameters_of(self, atoms: Atoms) -> dict[str, Any]:
        stored, fitting = {**atoms.info, **atoms.arrays}, self.dp._model.architecture.fitting
        return {name: copy.deepcopy(stored.get(name)) for name in parameter_names(fitting)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    def export_properties(self) -> Properties:
        """The results but for the virial, which is deepmd-kit's name and not one of ASE's."""
        return Properties({name: x for name, x in self.results.items() if name != "virial"})


def _type_indices(dp: DeepPot, given: Any) -> dict[str, int]:
    own = {symbol: index for index, symbol in enumerate(dp.get_type_map())}
    if not isinstance(given, Mapping | None):
        raise InputError(f"type_dict must map each symbol to its index, as {own}, got {given!r}")
    for symbol, index in (given or {}).items():
        if own.get(symbol, index) != index:
            fault = f"the model has it as {own[symbol]}"
            warnings.warn(f"type_dict makes {symbol} type {index}, but {fault}", stacklevel=2)
    return dict(given or own)


def _stress(virials: np.ndarray, atoms: Any) -> np.ndarray:
    return full_3x3_to_voigt_6_stress(-virials.reshape(-1, 3, 3) / atoms.get_volume())
