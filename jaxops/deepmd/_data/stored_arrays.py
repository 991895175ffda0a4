"""Arrays on disk with a row for each frame. None holds a file open between reads."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO, FileIO
from pathlib import Path
from typing import Literal, Protocol

import h5py
import numpy as np

from jaxops.deepmd._errors import InputError

_MOST_BYTES_READ_WHOLE = 2**16  # Up to here, reading all of an array is cheaper than mapping it.
_MOST_HEADER_BYTES = 2**13
_NPY_PREFIX_BYTES = 12  # The magic string, the version and the header's length.


class StoredArray(Protocol):
    """An array whose rows can be read without loading the rest."""

    name: str
    shape: tuple[int, ...]

    def rows(self, index: np.ndarray) -> np.ndarray:
        """The rows at these positions, in the order asked for."""


@dataclass
class ContiguousArray:
    """An array that lies in one piece in a file, which is opened anew for each read."""

    name: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    order: Literal["C", "F"] = "C"

    def rows(self, index: np.ndarray) -> np.ndarray:
        shape, size = self.shape or (1,), math.prod(self.shape) * self.dtype.itemsize
        with reading(self.name, "the file that it was at the start"), FileIO(self.path) as file:
            if size > _MOST_BYTES_READ_WHOLE:
                mapped = np.memmap(file, self.dtype, "r", self.offset, shape, self.order)
                return np.asarray(mapped)[index]
            file.seek(self.offset)
            whole = np.frombuffer(file.read(size), self.dtype)
            return whole.reshape(shape, order=self.order)[index]


@dataclass
class ChunkedArray:
    """An HDF5 dataset that only the library can read, such as a compressed one."""

    name: str
    path: Path
    shape: tuple[int, ...]
    key: bytes

    def rows(self, index: np.ndarray) -> np.ndarray:
        ascending, original_order = np.unique(index, return_inverse=True)
        first, last = ascending[0], ascending[-1]
        selection = slice(first, last + 1) if last - first < len(ascending) else ascending
        with open_hdf5(self.path) as file:
            dataset = file[self.key]
            return np.atleast_1d(dataset[selection if self.shape else ()])[original_order]


@dataclass
class FrameRows:
    """An array read by frames of ``width`` numbers, however many of its rows each one takes."""

    array: StoredArray
    width: int

    def rows(self, index: np.ndarray) -> np.ndarray:
        row_size = math.prod(self.array.shape[1:])
        if row_size == self.width:
            return self.array.rows(index).reshape(-1, self.width)
        if row_size > self.width:  # One row holds a number for each frame.
            return self.array.rows(np.array([0])).reshape(-1, self.width)[index]
        per_frame = self.width // row_size
        rows = index[:, None] * per_frame + np.arange(per_frame)
        return self.array.rows(rows.ravel()).reshape(-1, self.width)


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


def npy_array(name: str, path: str) -> StoredArray:
    """Read the header of the ``.npy`` file at an absolute path."""
    with reading(name, "a whole .npy file of numbers"), FileIO(path) as file:
        start = file.read(_MOST_HEADER_BYTES)
        header = start[: start.find(b"\n", _NPY_PREFIX_BYTES) + 1]  # It ends with its only line.
        shape, is_fortran, dtype = _parse_npy_header(header or start)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        missing = len(header) + math.prod(shape) * dtype.itemsize - file.seek(0, os.SEEK_END)
        if missing > 0:
            raise ValueError(f"its last {missing} bytes are missing")
    _check_numeric(name, dtype)
    return ContiguousArray(name, path, shape, dtype, len(header), "F" if is_fortran else "C")


@functools.lru_cache(maxsize=1024)  # Parsing costs more than reading, and headers repeat.
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file, npy = BytesIO(header), np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)


def hdf5_array(name: str, path: str, dataset: h5py.h5d.DatasetID) -> StoredArray:
    """Describe a dataset of the file at ``path``, so that it can be read once that is closed."""
    dtype, shape, offset = dataset.dtype, dataset.shape or (), dataset.get_offset()
    _check_numeric(name, dtype)
    if offset is None or dataset.get_storage_size() != math.prod(shape) * dtype.itemsize:
        return ChunkedArray(name, Path(path), shape, h5py.h5i.get_name(dataset))
    # Reading the bytes spares each training step the cost of opening the file with the library.
    return ContiguousArray(name, path, shape, dtype, offset)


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
