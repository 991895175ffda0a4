"""Arrays on disk with a row for each frame. None holds a file open between reads."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import h5py
import numpy as np

from jaxops.deepmd._errors import InputError


class Table(Protocol):
    """An array whose rows can be read without loading the rest."""

    name: str
    shape: tuple[int, ...]

    def rows(self, index: np.ndarray) -> np.ndarray:
        """The rows at these positions, in the order asked for."""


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
        selection = slice(first, last + 1) if last - first < len(ascending) else ascending
        with open_hdf5(self.path) as file:
            dataset = file[self.key]
            return np.atleast_1d(dataset[selection if self.shape else ()])[original_order]


@dataclass
class FrameTable:
    """A table read by frames of ``width`` numbers, however many of its rows each one takes."""

    table: Table
    width: int

    def rows(self, index: np.ndarray) -> np.ndarray:
        row_size = math.prod(self.table.shape[1:])
        if row_size > self.width:  # One row holds a number for each frame.
            return self.table.rows(np.array([0])).reshape(-1, self.width)[index]
        per_frame = self.width // row_size
        rows = index[:, None] * per_frame + np.arange(per_frame)
        return self.table.rows(rows.ravel()).reshape(-1, self.width)


def frame_count(shape: tuple[int, ...], frame_shape: tuple[int, ...]) -> int | None:
    """How many frames an array holds, or None if its shape does not fit.

    A row is a frame, a vector of one, or a single number.

    >>> [frame_count(shape, (4, 3)) for shape in [(2, 12), (8, 3), (24,), (12, 2), (7, 3)]]
    [2, 2, 2, None, None]
    """
    size, width = math.prod(shape), math.prod(frame_shape)
    row_fits = math.prod(shape[1:]) in (width, *frame_shape[-1:], 1)
    is_one_row_of_scalars = width == 1 and shape[:1] == (1,)
    fits = size in (0, width) or (row_fits and size % width == 0) or is_one_row_of_scalars
    return size // width if fits else None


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


def _check_numeric(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "fiu":
        raise InputError(f"{name}: holds {dtype} values, but real numbers are needed")
