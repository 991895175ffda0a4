"""An ASE calculator for se_a models."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes
from ase.stress import full_3x3_to_voigt_6_stress

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.deep_pot import DeepPot

__all__ = ["DP"]


class DP(Calculator):
    """Energy, forces and stress from a .dp or .yaml model, as ``deepmd.calculator.DP``.

    If any of ``atoms.pbc`` is set, all three directions are periodic, so a slab needs vacuum.
    Moving the atoms or the cell compiles nothing anew, unless a capacity has to grow.

    Args:
        model: The path of the model file.
        label: ASE's label for the calculator.
        type_dict: The model's type index for each chemical symbol; by default, its type map.
        exact: As for `DeepPot`.

    Attributes:
        dp: The `DeepPot` that does the work.
    """

    implemented_properties = ["energy", "free_energy", "forces", "virial", "stress"]  # noqa: RUF012

    def __init__(
        self,
        model: str | os.PathLike[str],
        label: str = "DP",
        type_dict: Mapping[str, int] | None = None,
        *,
        exact: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(label=label, **kwargs)
        self.dp = DeepPot(model, exact=exact)
        by_name = {symbol: index for index, symbol in enumerate(self.dp.get_type_map())}
        self.type_dict = dict(type_dict or by_name)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Fill ``results`` with every property that the atoms have."""
        super().calculate(atoms, properties, system_changes)
        self.results = {}  # If these atoms are refused, no earlier number may pass for theirs.
        current: Any = self.atoms
        symbols = current.get_chemical_symbols()
        if unknown := sorted(set(symbols) - self.type_dict.keys()):
            raise InputError(
                f"atom {symbols.index(unknown[0])} is {unknown[0]}, which is not among the model's "
                f"types {list(self.type_dict)}; pass type_dict if the model names them otherwise"
            )
        cell = current.cell.array if current.pbc.any() else None
        types = [self.type_dict[symbol] for symbol in symbols]
        energy, forces, virial = self.dp.eval(current.positions, cell, types)
        self.results = {
            "energy": float(energy[0, 0]),
            "free_energy": float(energy[0, 0]),
            "forces": forces[0],
            "virial": virial.reshape(3, 3),
        }
        if cell is not None:
            stress = -self.results["virial"] / current.get_volume()
            self.results["stress"] = full_3x3_to_voigt_6_stress(stress)
        elif "stress" in properties:
            raise PropertyNotImplementedError("stress needs a periodic cell; set atoms.pbc")
