"""The outputs of electronic-structure programs, with the steps left out whose labels are wrong.

An output is cut into its steps, so that each keeps its number and has its own fault. dpdata parses
those of VASP, Gaussian, CP2K and ABACUS. ASE parses Quantum ESPRESSO's and FHI-aims's, since dpdata
pairs the energies of their relaxations with the positions of other steps.
"""

import io
import math
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers
from ase.io import aims, espresso, formats, gaussian

from jaxops.deepmd._data.stored_arrays import reading, writing_scratch
from jaxops.deepmd._errors import InputError

NAMES = "jaxops_names"  # An entry of `Atoms.arrays`: what the file calls each atom.

# For each step, its atoms or the reason why it is left out.
Steps = Iterator[Atoms | str]

_UNCONVERGED = "the electronic steps did not converge"
_INCOMPLETE = "the output lacks the positions, the energy or the forces"
_PREDICTED = "VASP's force field predicted the labels"
_NUMBER = r"(-?\d+\.\d*(?:[eE][-+]?\d+)?)"
_HEAD = 50_000  # Characters within which a program names itself, after a scheduler's messages.


def opened(path: Path) -> TextIO:
    """A text file, which may be compressed."""
    stored: Any = formats.open_with_compression(str(path.absolute()), "rb")
    return io.TextIOWrapper(stored, "utf-8-sig", errors="replace")


def program_of(path: Path) -> Callable[[TextIO, Path], Steps] | None:
    """The reader of a program's output, or None if the file is none."""
    with reading(str(path), "a whole file"), opened(path) as file:
        head = file.read(_HEAD)
    signatures = {
        r"<modeling>": _vasprun,
        r"(?m)^ *vasp\.\d|^ POTCAR: ": _outcar,
        r"Entering Gaussian System|Gaussian, Inc|(?m:^ SCF Done: )": _gaussian,
        r"Program PWSCF": _espresso,
        r"Invoking FHI-aims|Begin self-consistency loop": _aims,
        r"(?m)^ (CP2K|DBCSR)\|": _cp2k,
    }
    if re.fullmatch(r"running_.+\.log", path.name):
        return _abacus
    found = (reader for signature, reader in signatures.items() if re.search(signature, head))
    return None if "\0" in head[:100] else next(found, None)  # A database may quote an output.


def _outcar(file: TextIO, _: Path) -> Steps:
    header, steps, predictions = "", 0, 0
    for piece, is_whole in _pieces(file, "free  energy   TOTEN"):
        # With a force field, every step has a prediction, before or after any ab initio labels.
        predictions += piece.count("free  energy ML TOTEN")
        if not steps:
            prediction_leads = predictions > 0
        skipped = max(0, predictions - steps - (is_whole and prediction_leads))
        yield from [_PREDICTED] * skipped
        steps += skipped + 1
        if is_whole and re.search(r"TOTAL-FORCE(?!.*ML)", piece):
            # dpdata skips 14 lines before it looks for the stress.
            text = re.sub(r"(FORCE on cell =-STRESS.*)", r"\1" + "\n" * 14, piece)
            yield _vasp_step("vasp/outcar", header + text)
        elif is_whole or ("Iteration" in piece and "General timing" not in piece):
            yield _INCOMPLETE
        header = header or "".join(re.findall(r".*(?:TITEL|POTCAR:|NELM|ions per type).*\n", piece))


def _vasprun(file: TextIO, _: Path) -> Steps:
    header = ""
    for piece, is_whole in _pieces(file, "</calculation>"):
        before, tag, step = piece.partition("<calculation>")
        header = header or before
        yield from [_PREDICTED] * before.count('name="forces"')
        if not is_whole or 'name="forces"' not in step:
            yield from [_INCOMPLETE] * bool(tag)
        elif "<scstep>" not in step:
            yield _PREDICTED
        else:
            atoms = _vasp_step("vasp/xml", f"{header}{tag}{step}</modeling>")
            pressure = re.search(rf'"PSTRESS">\s*{_NUMBER}', header)
            if pressure and isinstance(atoms, Atoms):  # The file's energy is then an enthalpy.
                atoms.info["energy"] -= float(pressure[1]) * 1000 * units.bar * atoms.cell.volume
            yield atoms


def _vasp_step(file_format: str, text: str) -> Atoms | str:
    if frames := _parsed(file_format, text):
        return frames[0]
    return _UNCONVERGED if _parsed(file_format, text, convergence_check=False) else _INCOMPLETE


def _gaussian(file: TextIO, _: Path) -> Steps:
    given = ""  # The geometry in the input's axes, which are those of the forces.
    for block in re.split(r"(?m)^(?= *(?:Input|Z-Matrix|Standard) orientation:)", file.read())[1:]:
        is_rotated = block.lstrip().startswith("Standard")
        step = given * is_rotated + block
        if not re.search(r"SCF Done:|(?m:^ Energy=)|Convergence failure", block):
            given = "" if is_rotated else block
            continue
        given, has_forces = "", "Forces (Hartrees/Bohr)" in block
        if has_forces and step.lstrip().startswith("Standard"):
            fault = "it has only the standard orientation, but its forces are in the input's axes"
            raise InputError(f"{fault}; run Gaussian with NoSymm or Geom=PrintInputOrient")
        # An earlier failure does not count, since SCF=XQC tries again.
        last_scf = "".join(step.split("SCF Done")[-2:])
        if re.search("Convergence (criterion not met|failure)", last_scf):
            yield _UNCONVERGED
        elif re.search(r"Total Energy, E\(|ONIOM: extrapolated|Counterpoise[: ]+corrected", step):
            yield "the energy of an excited state, ONIOM or a counterpoise correction is not read"
        elif (
            has_forces
            and re.match(r" {26}Input.*SCF Done:", step, re.DOTALL)
            and not re.search(r"(?m)^ *(E2 =|E2\(|Energy=|\d+ +-2 )", step)
        ):
            yield next(iter(_parsed("gaussian/log", step)), _INCOMPLETE)
        else:  # dpdata knows only the SCF energies of molecules with forces.
            yield gaussian.read_gaussian_out(io.StringIO(step))


def _espresso(file: TextIO, _: Path) -> Steps:
    text, threshold = file.read(), math.inf
    frames = espresso.read_espresso_out(io.StringIO(text), slice(None), results_required=False)
    for atoms, piece in zip(frames, re.split(r"Program PWSCF|ATOMIC_POS", text)[1:], strict=True):
        if stated := re.search(rf"convergence threshold\s*=\s*{_NUMBER}", piece):
            threshold = float(stated[1])
        # With a hybrid functional only the last energy has exact exchange, and ASE takes the first.
        *earlier, last = re.split(r"(?m)^!+ +total energy *=", piece)
        error = re.search(rf"estimated scf accuracy\s*<\s*{_NUMBER}", last)
        # With scf_must_converge off, only the accuracy tells. Both numbers have two digits.
        if "convergence NOT" in piece or (earlier and error and float(error[1]) > 1.1 * threshold):
            yield _UNCONVERGED
        elif earlier:
            energy = float(last.split()[0]) * units.create_units("2006")["Ry"]  # ASE's, for pw.x.
            atoms.calc.results.update(energy=energy, free_energy=energy)
            yield atoms
        elif "Self-consistent Calculation" in piece:
            yield _INCOMPLETE


def _aims(file: TextIO, _: Path) -> Steps:
    text, steps, frames = file.read(), [], []
    for piece in text.split("Begin self-consistency loop")[1:]:
        energy = re.search(rf"(?s)energy uncorrected.*?free energy\s*:\s*{_NUMBER}", piece)
        if (is_converged := "cycle converged" in piece) or "restarting mixer" not in piece:
            steps.append((energy and float(energy[1]), is_converged))
    # ASE refuses all steps if the last has no energy.
    if whole := re.match(r"(?s)(.*energy uncorrected.*?)(Begin self-consistency loop|\Z)", text):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            frames = aims.read_aims_output(io.StringIO(whole[1]), slice(None), True)
    yield from _matched(frames, [atoms.calc.results["free_energy"] for atoms in frames], steps)


def _abacus(file: TextIO, path: Path) -> Steps:
    kind = path.stem.removeprefix("running_").removeprefix("cell-")
    job = path.absolute().parent.parent
    if kind not in ("scf", "md", "relax") or not (job / "INPUT").is_file():
        raise InputError(f"only scf, md and relax logs of ABACUS are read, with {job / 'INPUT'}")
    verdict = r"(?i)(convergence (?:is|has not been) achieved|SCF IS (?:NOT )?CONVERGED)"
    parts, steps = re.split(verdict, file.read()), []
    for outcome, piece in zip(parts[1::2], parts[2::2], strict=True):
        energy = re.search(rf"(?:final etot is|#TOTAL ENERGY#)\s*{_NUMBER}", piece)
        if energy or "not" in outcome.lower():
            steps.append((energy and float(energy[1]), "not" not in outcome.lower()))
    frames = _from_dpdata(f"abacus/{kind}", str(job))
    yield from _matched(frames, [atoms.info["energy"] for atoms in frames], steps)


def _matched(frames: list[Atoms], energies: list[float], steps: list[tuple[Any, bool]]) -> Steps:
    """Give each step of a log, an energy and whether it converged, the frame of that energy."""
    taken = 0
    for energy, is_converged in steps:
        is_found = bool(energy and taken < len(frames) and abs(energies[taken] - energy) < 1e-7)
        yield _UNCONVERGED if not is_converged else frames[taken] if is_found else _INCOMPLETE
        taken += is_found
    if taken < len(frames):
        raise InputError("the log does not say whether all of its frames converged")


def _cp2k(file: TextIO, path: Path) -> Steps:
    runs = file.read().split("PROGRAM STARTED AT")  # CP2K appends to an existing output.
    for run in runs[1:] or runs:
        if re.search(r"Run type +CELL_OPT|Ensemble [Tt]ype +(NP|MSST)|forces \[(?!hartree/b)", run):
            raise InputError("CP2K's cell must be fixed, and its forces in hartree/bohr")
        header, *pieces = re.split(r"(?m)^(?= ENERGY\| Total)", run)
        steps: dict[float, list[str]] = {}  # By energy, since that may be printed twice.
        for before, piece in zip([header, *pieces], pieces, strict=False):
            steps.setdefault(float(piece.partition("\n")[0].split()[-1]), [before]).append(piece)
        if not steps:  # Unless told otherwise, CP2K stops at an SCF that does not converge.
            yield _UNCONVERGED if "SCF run NOT converged" in run else _INCOMPLETE
        project = re.search(r"Project name +(\S+)", header)
        saved = path.with_name(f"{project and project[1]}-pos-1.xyz")
        moved = list(formats.iread(saved, ":")) if len(steps) > 1 and saved.exists() else []
        energies = np.array([atoms.info["E"] for atoms in moved])
        for number, (energy, (before, *after)) in enumerate(steps.items()):
            verdicts = re.findall(r"SCF run (?:NOT|converged)|SCF loop (?:FAILED|conv)", before)
            same = np.flatnonzero(abs(energies - energy) < 1e-9)  # The trajectory has 10 decimals.
            forces = [piece for piece in after if re.search(r"ATOMIC FORCES|FORCES\|", piece)]
            if verdicts and re.search("NOT|FAILED", verdicts[-1]):
                yield _UNCONVERGED
            elif not forces or (number and not len(same)):
                yield _INCOMPLETE if not forces else f"{saved.name} lacks the positions"
            else:
                atoms = _cp2k_step(header, forces[-1])
                if number:
                    atoms.positions = moved[same[0]].positions
                yield atoms


def _cp2k_step(header: str, step: str) -> Atoms:
    # dpdata starts at the first of these lines, and reads nothing without the second.
    (atoms,) = _parsed("cp2k/output", f"Multiplication driver\nSCF run converged\n{header}{step}")
    # The cell's vectors have three decimals, and their lengths six.
    if len(lengths := re.findall(rf"CELL\| Vector.*=\s*{_NUMBER}", header)) == 3:
        atoms.cell *= np.array(lengths, float)[:, None] / atoms.cell.lengths()[:, None]
    if axes := re.search(r"POISSON\| Periodicity +(\w+)", header):
        atoms.pbc = [axis in axes[1] for axis in "XYZ"]
    if unit := re.search(r"STRESS\| \w+ stress tensor \[(GPa|bar)\]", step):  # Since CP2K 8.
        rows = re.findall(r"STRESS\| +[xyz]" + rf" +{_NUMBER}" * 3, step)[:3]
        atoms.info["stress"] = -np.array(rows, float) * getattr(units, unit[1])
    return atoms


def _pieces(lines: Iterable[str], end: str) -> Iterator[tuple[str, bool]]:
    """Cut a text after each whole line that holds ``end``, and say whether a piece ends so."""
    piece = []
    for line in lines:
        piece.append(line)
        if end in line and line.endswith(("\n", end)):
            yield "".join(piece), True
            piece = []
    yield "".join(piece), False


def _parsed(file_format: str, text: str, **options: Any) -> list[Atoms]:
    """dpdata's frames for a text, which it reads only from a file."""
    with writing_scratch(), tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(text, "ascii", "replace")
        return _from_dpdata(file_format, f"{folder}/step", **options)


def _from_dpdata(file_format: str, location: str, **options: Any) -> list[Atoms]:
    import dpdata  # It is slow to import.

    # Its `LabeledSystem` would rotate the cell, and its warnings would miscount the steps.
    reader = dpdata.format.Format.get_formats()[file_format]()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The following|incomplete|no energy|cannot find|Struct")
        data = reader.from_labeled_system(location, **options)
    frames = []
    for frame, energy in enumerate(data["energies"]):
        names = np.array(data["atom_names"])[data["atom_types"]]
        # A kind such as Fe1 or O_w is its element, unless the model has a type of that name.
        numbers = [atomic_numbers.get(re.split("[^A-Za-z]", n)[0].capitalize(), 0) for n in names]
        atoms = Atoms(numbers, data["coords"][frame], info={"energy": energy})
        atoms.arrays[NAMES] = names
        if not data.get("nopbc"):
            atoms.cell, atoms.pbc = data["cells"][frame], True
        if len(data.get("forces", ())):
            atoms.info["forces"] = data["forces"][frame]
        if "virials" in data:  # Its other readers give a left-handed cell a negative volume.
            sign = 1 if file_format == "abacus/scf" else atoms.cell.handedness
            atoms.info["virial"] = sign * data["virials"][frame]
        frames.append(atoms)
    return frames
