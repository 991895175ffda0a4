"""Inference with a model file, behind the interface of deepmd-kit's DeepPot."""

import numbers
import os
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.containers import from_bytes, read_model, to_bytes
from jaxops.deepmd._inference import pure_functions
from jaxops.deepmd._inference.arguments import as_frames, as_pair_list
from jaxops.deepmd._inference.evaluator import SKIN, Evaluator, KeptList, evaluate_frames
from jaxops.deepmd._inference.given_pairs import PairEvaluator
from jaxops.deepmd._inference.pure_functions import EnergyFunction, ForceFunction, ForceState
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Params
from jaxops.deepmd._runtime.settings import own_settings


class DeepPot:
    """A potential from a .dp, .yaml, .pb, .pth or .pt file. Units are Å and eV.

    It switches JAX's 64-bit mode on for its own work and changes no global setting. Neither
    `no_grad` nor JAX's strictness settings affect its results. A pickle of it holds the model, and
    so needs no file.

    Args:
        model_file: The path of the model.
        exact: Run the embedding nets on every neighbour. By default `eval` uses a faster table
            of them, which in float64 agrees to 1e-6 eV and eV/Å on up to 500 atoms. Where no
            table does, it runs the nets after all, and logs a warning to ``jaxops.deepmd``.
        auto_batch_size: Accepted as in deepmd-kit, without effect: memory is always bounded.

    Raises:
        InputError: If the file is missing, damaged, or a kind of model that is not supported.
    """

    def __init__(
        self,
        model_file: str | os.PathLike[str],
        *,
        exact: bool = False,
        auto_batch_size: Any = True,
    ) -> None:
        with own_settings():
            self._use(read_model(model_file), exact)

    @own_settings()
    def _use(self, model: Model, exact: bool) -> None:
        self._model, self._exact = model, exact
        self._evaluator = Evaluator(model, exact=exact)
        self._pair_evaluator = PairEvaluator(self._evaluator)

    def _with_exact(self, exact: bool) -> "DeepPot":
        if exact == self._exact:
            return self
        other = object.__new__(type(self))
        other._use(self._model, exact)
        return other

    # JAX would unpickle its own arrays outside 64-bit mode, and round them.
    @own_settings()
    def __getstate__(self) -> dict[str, Any]:
        return {"model": to_bytes(self._model), "exact": self._exact}

    @own_settings()
    def __setstate__(self, state: dict[str, Any]) -> None:
        self._use(from_bytes(state["model"]), state["exact"])

    def eval(
        self,
        coords: ArrayLike,
        cells: ArrayLike | None,
        atom_types: ArrayLike,
        atomic: bool = False,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        mixed_type: bool = False,
    ) -> tuple[np.ndarray, ...]:
        """Evaluate F frames of N atoms.

        Args:
            coords: (F, N, 3) or (F, 3N). A single frame needs no first axis.
            cells: (F, 3, 3) or (F, 9) with the lattice vectors as rows, one cell for all frames,
                or None for open boundaries.
            atom_types: (N,) indices into the model's type map, or names from it.
            atomic: Also return each atom's energy and virial.
            fparam: For a model with P frame parameters: (F, P), or (P,) for all frames. None
                takes the model's ``default_fparam``.
            aparam: For one with Q atomic parameters: (F, N, Q), (N, Q) or (Q,).
            mixed_type: ``atom_types`` is (F, N), and -1 marks a padding atom.

        Returns:
            Energy (F, 1), force (F, N, 3), virial (F, 9) and, if ``atomic``, atom energy (F, N, 1)
            and atom virial (F, N, 9), as float64 NumPy arrays in the order of the input.

        Raises:
            InputError: For a wrong shape, an unknown type, a coordinate that is not finite,
                coincident atoms, or a cell that is singular or past the limits.

        Warns:
            UserWarning: If an atom has more neighbours than ``sel``, with the value needed.
        """
        with own_settings():
            a = self._model.architecture
            frames = as_frames(a, coords, cells, atom_types, mixed_type, fparam, aparam)
            return self._eval_frames(frames, bool(atomic))

    def _eval_frames(
        self, frames: Frames, atomic: bool, kept: KeptList | None = None
    ) -> tuple[np.ndarray, ...]:
        [(energies, force, virials)] = evaluate_frames([self._evaluator], frames, atomic, kept)
        virials = virials.reshape(*virials.shape[:2], 9)
        totals = energies.sum(axis=1, keepdims=True), force, virials.sum(axis=1)
        return (*totals, energies[..., None], virials) if atomic else totals

    def eval_pairs(
        self,
        rij: ArrayLike,
        centre: ArrayLike,
        atom_types: ArrayLike,
        neighbor_types: ArrayLike,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate N atoms from the P pairs of a full neighbour list, as an MD engine has it.

        The pairs may come in any order, and lie beyond the cutoff. It is fastest if they are
        sorted by centre and all within it. N and P may drift from call to call: a call compiles
        only if it outgrows the capacity that earlier ones left, for atoms or for neighbours.

        Args:
            rij: (P, 3), each neighbour's position minus its centre's.
            centre: (P,) indices into ``atom_types``.
            atom_types: (N,) indices into the model's type map, or names from it.
            neighbor_types: (P,) likewise, for each pair's neighbour.
            fparam: As for `eval`, for one frame.
            aparam: Likewise.

        Returns:
            Atomic energies (N,) and their sum's gradient in ``rij`` (P, 3), as float64 NumPy
            arrays. A pair adds its gradient to the force on its centre and subtracts it from that
            on its neighbour. The virial is ``-gradient.T @ rij``.

        Raises:
            InputError: For a wrong shape, an unknown type or centre, or a vector that is zero or
                not finite.

        Warns:
            UserWarning: If an atom has more neighbours than ``sel``, with the value needed.
        """
        a = self._model.architecture
        with own_settings():
            pairs = as_pair_list(a, rij, centre, atom_types, neighbor_types, fparam, aparam)
            energies, gradient, counts = self._pair_evaluator(pairs)
        a.warn_if_truncated(counts, stacklevel=2)
        return energies, gradient

    def energy_function(
        self,
        coords: ArrayLike,
        cell: ArrayLike | None,
        atom_types: ArrayLike,
        *,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> EnergyFunction:
        """A pure function ``energy(params, coords, cell)`` for ``jit``, ``grad`` and ``vmap``.

        The arguments, as for `eval`, are one example frame. It fixes the atoms' types, any
        parameters and whether there is a cell. It allows for ``sel`` neighbours, or for twice its
        own if it has more.

        The function returns a scalar and is differentiable to any order in all its arguments. It
        gives NaN for a geometry that `eval` would refuse, and where a neighbour would be dropped
        unannounced. For a float64 model it needs JAX's 64-bit mode, and raises without.
        """
        with own_settings():
            example = self._example("energy_function", coords, cell, atom_types, fparam, aparam)
            return pure_functions.energy_function(self._evaluator, example)

    def force_function(
        self,
        coords: ArrayLike,
        cell: ArrayLike | None,
        atom_types: ArrayLike,
        *,
        state: ForceState | None = None,
        skin: float | None = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> tuple[ForceFunction, ForceState]:
        """A pure ``step`` for dynamics under ``jit``, ``scan`` and ``vmap``, and its first state.

        ``(energy, force, virial), state = step(state, coords, cell)`` has the shapes (), (N, 3)
        and (3, 3). It uses the table, and keeps its neighbour list in ``state`` until the atoms or
        the cell have moved past the skin. If a capacity or the table falls short, or the geometry
        is one that `eval` would refuse, the results are NaN and ``state.ok`` stays false.

        Args:
            coords: With ``cell``, ``atom_types`` and any parameters, an example frame as for
                `energy_function`.
            state: One that has failed, or a batch of them. The new function has room for what it
                lacked, so that the steps can be redone from `coords`.
            skin: In Å; by default a sixth of the cutoff.

        Raises:
            InputError: As `eval` does, also for the geometry on which ``state`` failed.
        """
        rcut = self.get_rcut()
        skin = SKIN * rcut if skin is None else skin
        if not (isinstance(skin, numbers.Real) and 0 <= skin <= rcut):
            raise InputError(f"skin must be from 0 to the cutoff of {rcut:g}, got {skin!r}")
        with own_settings():
            example = self._example("force_function", coords, cell, atom_types, fparam, aparam)
            return pure_functions.force_function(self._evaluator, example, float(skin), state)

    def force_constants(
        self,
        coords: ArrayLike,
        cell: ArrayLike | None,
        atom_types: ArrayLike,
        order: int = 2,
        *,
        atoms: ArrayLike | None = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> np.ndarray:
        """The energy's exact derivatives in the positions of one frame, as phonopy lays them out.

        Args:
            coords: With ``cell``, ``atom_types`` and any parameters, a frame as for `eval`.
            order: 2 gives (N, N, 3, 3) in eV/Å², and 3 gives (N, N, N, 3, 3, 3) in eV/Å³.
            atoms: The atoms of the first axis, such as a primitive cell's. By default all.

        Raises:
            InputError: As `eval` does, and for a result of over 8 GiB.
        """
        from jaxops.deepmd._inference.force_constants import force_constants  # SciPy loads slowly.

        if not (isinstance(order, numbers.Integral) and order in (2, 3)):
            raise InputError(f"order must be 2 or 3, got {order!r}")
        model, given = self._model.in_float64(), (coords, cell, atom_types, fparam, aparam)
        with own_settings(), jax.enable_x64(model.architecture.can_use_float64):
            frame = self._example("force_constants", *given)
            wanted = np.arange(frame.natoms) if atoms is None else np.atleast_1d(atoms)
            known = np.intersect1d(wanted, range(frame.natoms)) if wanted.dtype.kind in "iu" else ()
            if not len(known) or np.shape(known) != wanted.shape:
                rule = f"different indices from 0 to {frame.natoms - 1}"
                raise InputError(f"atoms must be {rule}, got {atoms!r}")
            return force_constants(model, frame, int(order), wanted)

    def _example(self, kind: str, coords: Any, cell: Any, types: Any, *parameters: Any) -> Frames:
        frames = as_frames(self._model.architecture, coords, cell, types, False, *parameters)
        if len(frames) != 1:
            raise InputError(f"{kind} takes one frame, but coords has {len(frames)}")
        return frames

    @property
    def params(self) -> Params:
        """A copy of the nets' weights, as the pytree that `energy_function`'s result takes."""
        return jax.tree.map(np.array, self._model.params)

    def get_type_map(self) -> list[str]:
        """The name of each type index."""
        return list(self._model.architecture.type_map)

    def get_ntypes(self) -> int:
        """The number of atom types."""
        return self._model.architecture.ntypes

    def get_rcut(self) -> float:
        """The cutoff radius."""
        return self._model.architecture.rcut

    def get_sel(self) -> list[int]:
        """The most neighbours that the model sees: of each type, or for DPA-1 of all together."""
        return list(self._model.architecture.descriptor.sel)

    def get_dim_fparam(self) -> int:
        """The number of frame parameters."""
        return self._model.architecture.fitting.numb_fparam

    def get_dim_aparam(self) -> int:
        """The number of atomic parameters."""
        return self._model.architecture.fitting.numb_aparam
