"""Arrays on disk with a row for each frame. None holds a file open between reads."""

import contextlib
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import h5py
import numpy as np

from jaxops.deepmd._errors import InputError

COMMA_HINT = " (a comma separates numbers, so decimals take a point)"
_SEPARATORS = str.maketrans(',;"', "   ")


class Table(Protocol):
    """An array whose rows can be read without loading the rest."""

    name: str
    shape: tuple[int, ...]

    def rows(self, index: np.ndarray) -> np.ndarray:
        """The rows at these distinct positions, in the order asked for."""


@dataclass
class MappedTable:
    """An array that lies whole in a file. It is mapped anew for each read."""

    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    order: Literal["C", "F"] = "C"

    def rows(self, index: np.ndarray) -> np.ndarray:
        with reading(self.name, "the file that it was at the start"), self.path.open("rb") as file:
            mapped = np.memmap(file, self.dtype, "r", self.offset, self.shape or (1,), self.order)
            return np.asarray(mapped)[index]


@dataclass
class ChunkedTable:
    """An HDF5 dataset that only the library can read, such as a compressed one."""

    name: str
    path: Path
    shape: tuple[int, ...]
    key: str

    def rows(self, index: np.ndarray) -> np.ndarray:
        ascending, original_order = np.unique(index, return_inverse=True)
        first, last = ascending[0], ascending[-1]
        selection = slice(first, last + 1) if last - first < len(index) else ascending
        with open_hdf5(self.path) as file:
            dataset = file[self.key]
            return np.atleast_1d(dataset[selection if self.shape else ()])[original_order]


class TextTable:
    """A ``.raw`` file. One pass notes where the rows are, and each is parsed when it is needed."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self.has_commas = False
        spans, offset, width = array("q"), 0, 0
        # Latin-1 and untranslated line ends make a line's length its size in bytes.
        with reading(self.name), path.open(encoding="latin-1", newline="") as file:
            for number, line in enumerate(file, 1):
                # Most lines start with a number, and then need not be split to be known as rows.
                if (width and line[0] in "-0123456789") or _words_of(line.encode("latin-1")):
                    spans.extend((number, offset, len(line)))
                    self.has_commas |= "," in line
                    width = width or len(self._parse(line.encode("latin-1"), number))
                offset += len(line)
        self._spans = np.array(spans).reshape(-1, 3)
        self.shape: tuple[int, ...] = (len(self._spans), width)

    def rows(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), self.shape[1]))
        with reading(self.name), self._path.open("rb") as file:
            for row, frame in enumerate(index):
                number, offset, size = self._spans[frame]
                file.seek(offset)
                line = file.read(size)
                values = self._parse(line, number)
                if len(values) != self.shape[1]:
                    raise InputError(
                        f"{self.name}, line {number} (frame {frame}): {len(values)} numbers, "
                        f"but the first frame has {self.shape[1]}{COMMA_HINT * (b',' in line)}"
                    )
                rows[row] = values
        return rows

    def _parse(self, line: bytes, number: int) -> list[float]:
        return numbers(_words_of(line), f"{self.name}, line {number}")


def npy_table(path: Path) -> Table:
    """Read the header of a ``.npy`` file."""
    with reading(str(path), "a whole .npy file of numbers"):
        mapped = np.lib.format.open_memmap(path, mode="r")
    _check_numeric(str(path), mapped.dtype)
    order: Literal["C", "F"] = "C" if mapped.flags.c_contiguous else "F"
    return MappedTable(str(path), path.absolute(), mapped.shape, mapped.dtype, mapped.offset, order)


def hdf5_table(name: str, dataset: h5py.Dataset) -> Table:
    """Describe a dataset so that it can be read after its file is closed."""
    _check_numeric(name, dataset.dtype)
    path, shape = Path(dataset.file.filename).absolute(), dataset.shape or ()
    offset = dataset.id.get_offset()
    if offset is None or dataset.id.get_storage_size() != dataset.nbytes:
        return ChunkedTable(name, path, shape, dataset.name)
    # Mapping spares each training step the cost of opening the file with the library.
    return MappedTable(name, path, shape, dataset.dtype, offset)


def words(line: str) -> list[str]:
    """The entries on a line of a ``.raw`` file, up to any comment."""
    return line.partition("#")[0].translate(_SEPARATORS).split()


def numbers(entries: list[str], where: str) -> list[float]:
    """Convert entries of a ``.raw`` file, in which Fortran may have written 1.0D-3."""
    with contextlib.suppress(ValueError):
        return list(map(float, entries))
    values = []
    for entry in entries:
        try:
            values.append(float(entry.lower().replace("d", "e")))
        except ValueError:
            raise InputError(
                f"{where}: {entry[:40]!r} is not a number. The file must be UTF-8 text, "
                "in which a title or comment starts with #"
            ) from None
    return values


def frame_count(table: Table, width: int) -> int | None:
    """How many frames of ``width`` numbers the table holds, or None if its shape does not fit."""
    size = math.prod(table.shape)
    if size in (0, width):  # A lone frame may lack the frame axis.
        return size // width
    return table.shape[0] if math.prod(table.shape[1:]) == width and table.shape else None


@contextlib.contextmanager
def reading(name: str, expected: str = "UTF-8 text") -> Iterator[None]:
    """Turn a failure to read ``name`` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror or error})") from None
    except (ValueError, KeyError, EOFError) as error:
        raise InputError(f"{name}: not {expected} ({error})") from None


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open an HDF5 file for reading, with any damage to it reported as an `InputError`."""
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read as an HDF5 file ({error})") from None


def _words_of(line: bytes) -> list[str]:
    return words(line.decode("utf-8-sig", errors="replace"))


def _check_numeric(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "fiu":
        raise InputError(f"{name}: holds {dtype} values, but real numbers are needed")
