"""Arrays on disk, in ``.npy``, HDF5 and text files. None of the user's files stays open."""

import contextlib
import functools
import io
import math
import re
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from jaxops.deepmd._errors import InputError

_MOST_READ_WHOLE = 2**13  # Up to this many numbers, reading all is cheaper than mapping them.
# A spreadsheet's error values, such as #N/A and #DIV/0!, are no comments.
_COMMENT = re.compile(r"#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?).*")
_SEPARATORS = str.maketrans(',;"', "   ")
_FORTRAN_EXPONENT = str.maketrans("dD", "ee")
_HEADER_FIX = "delete it, or save with header=False and index=False"
_COMMA_HINT = " (a comma separates numbers, so decimals take a point, and no cell may be empty)"


class StoredArray(NamedTuple):
    """An array whose rows can be read without loading the rest."""

    name: str
    shape: tuple[int, ...]
    rows: Callable[[np.ndarray | slice], np.ndarray]
    hint: str = ""  # A likely reason, should the shape be wrong.

    def frames(self, index: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """These frames of one ``shape`` in float64, however many rows each takes."""
        width, row_size = math.prod(shape), math.prod(self.shape[1:])
        with reading(self.name, "the file that it was at the start"):
            if row_size > width:  # One row holds all frames.
                rows = self.rows(slice(1)).reshape(-1, width)[index]
            else:
                per_frame = width // row_size
                rows = self.rows((index[:, None] * per_frame + np.arange(per_frame)).ravel())
        return np.array(rows, np.float64).reshape(-1, *shape)


class Scratch:
    """Numbers in a nameless temporary file, so that parsed text need not fit in memory."""

    def __init__(self) -> None:
        self.size, self._mapped = 0, np.zeros(0)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, values: np.ndarray) -> None:
        left = np.asarray(values, np.float64).tobytes()
        with writing_scratch():
            while left:  # A disk that fills up takes a part, and refuses only the next write.
                left = left[self._file.write(left) :]
        self.size += values.size

    def values(self) -> np.ndarray:
        """All that was appended."""
        if len(self._mapped) < self.size:
            self._mapped = np.asarray(np.memmap(self._file, np.float64, "r"))
        return self._mapped


def npy_array(name: str, path: str) -> StoredArray:
    with reading(name, "a whole .npy file of numbers"), io.FileIO(path) as file:
        start = file.read(2**13)  # More than any header, which is 12 bytes and then one line.
        header = start[: start.find(b"\n", 12) + 1]
        shape, is_fortran, dtype = _npy_layout(header)
    return _mapped_array(name, path, dtype, len(header), shape, "F" if is_fortran else "C")


@functools.lru_cache(maxsize=1024)  # Headers repeat, and parsing all doubles a large start-up.
def _npy_layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file, npy = io.BytesIO(header), np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)


def hdf5_array(name: str, path: str, dataset: h5py.Dataset) -> StoredArray:
    """A dataset of the file at ``path``, which can be read once that is closed."""
    shape, offset, key = dataset.shape or (), dataset.id.get_offset(), dataset.name
    # Mapping the bytes spares each read the cost of opening a file of thousands of groups.
    mapped = _mapped_array(name, path, dataset.dtype, offset, shape, "C")
    if offset is not None and dataset.id.get_storage_size() == dataset.nbytes:
        return mapped

    def rows(index: Any) -> np.ndarray:
        ascending, order = np.unique(np.arange((shape or (1,))[0])[index], return_inverse=True)
        first, last = ascending[0], ascending[-1]
        selection = slice(first, last + 1) if last - first < len(ascending) else ascending
        with h5py.File(path) as file:
            return np.atleast_1d(file[key][selection if shape else ()])[order]

    return mapped._replace(rows=rows)


def _mapped_array(
    name: str, path: str, dtype: np.dtype, offset: int, shape: tuple[int, ...], order: Any
) -> StoredArray:
    if dtype.kind not in "fiu":
        raise InputError(f"{name}: holds {dtype} values, but real numbers are needed")
    layout, size = shape or (1,), math.prod(shape)

    def rows(index: Any) -> np.ndarray:
        if size > _MOST_READ_WHOLE:
            return np.memmap(path, dtype, "r", offset, layout, order)[index]
        return np.fromfile(path, dtype, size, offset=offset).reshape(layout, order=order)[index]

    return StoredArray(name, shape, rows)


def text_array(name: str, scratch: Scratch) -> StoredArray:
    """Parse a ``.raw`` file into ``scratch``."""
    start, width, hint, first = scratch.size, 0, "", ""
    last_rows: deque[list[str]] = deque(maxlen=8)  # Enough to show the format of the numbers.
    with reading(name), Path(name).open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not (entries := words(line)):
                continue
            where, is_ended = f"{name}, line {number}", line[-1].isspace()
            hint = hint or _COMMA_HINT * ("," in line)
            if not width:
                width, first = len(entries), f"line {number}"
            if len(entries) != width:
                raise InputError(f"{where}: {len(entries)} numbers, but {first} has {width}{hint}")
            # pandas heads a table with 0, 1, 2, ..., which would pass for a frame.
            if len(last_rows) == 1 and last_rows[0] == list(map(str, range(width))):
                hint = f" (if {first} is pandas' column numbers, {_HEADER_FIX})"
                if width > 1 and "." in line:
                    raise InputError(
                        f"{name}, {first}: 0, 1, ... looks like pandas' header of column numbers; "
                        f"{_HEADER_FIX}. If it is data, write its 0 as 0.0"
                    )
            last_rows.append(entries[-16:] if last_rows else entries)
            if not is_ended:
                check_last_number([entry for row in last_rows for entry in row], where)
            scratch.append(numbers(entries, where))
    stop = scratch.size
    shape = ((stop - start) // (width or 1), width)
    return StoredArray(name, shape, lambda i: scratch.values()[start:stop].reshape(shape)[i], hint)


def words(text: str) -> list[str]:
    """The entries of a text, without its comments."""
    return _COMMENT.sub("", text).translate(_SEPARATORS).split()


def numbers(entries: list[str], where: str) -> np.ndarray:
    """Convert entries, in which Fortran may have written 1.0D-3."""
    line = " ".join(entries).translate(_FORTRAN_EXPONENT)
    try:
        return np.loadtxt([line], comments=None, ndmin=1) if entries else np.zeros(0)
    except ValueError:
        if len(entries) > 1:  # Convert them one by one, to name the wrong one.
            return np.concatenate([numbers([entry], where) for entry in entries])
        rule = "Numbers must be ASCII, in UTF-8 text in which a title or comment starts with #"
        raise InputError(f"{where}: {entries[0][:40]!r} is not a number. {rule}") from None


def check_last_number(entries: list[str], where: str) -> None:
    """Refuse the last entries of a file with no line end, if the very last lacks some digits."""
    # The look of each number from its point on, such as .000e00
    *others, own = (re.sub(r"\d", "0", re.sub(r"^[^.]*|[-+]", "", entry)) for entry in entries)
    usual = others[0] if len(set(others)) == 1 else ""
    # Numbers of up to five decimals may be typed by hand, and then differ in length.
    if len(usual) > 6 and own != usual and usual.startswith(own):
        sign = f"since it ends in {entries[-1][:40]} after numbers like {entries[-2][:40]}"
        raise InputError(f"{where}: the file seems cut short, {sign}. If it is whole, end the line")


@contextlib.contextmanager
def reading(name: str, expected: str = "UTF-8 text") -> Iterator[None]:
    """Turn a failure to read ``name`` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror or error})") from None
    except (ValueError, KeyError, EOFError, RuntimeError) as error:
        raise InputError(f"{name}: not {expected} ({error})") from None


@contextlib.contextmanager
def writing_scratch() -> Iterator[None]:
    """Turn a failure to write a temporary file into an `InputError`."""
    try:
        yield
    except OSError as error:
        fault = f"cannot keep the parsed frames in {tempfile.gettempdir()} ({error.strerror})"
        raise InputError(f"{fault}; make room there, or name another folder with TMPDIR") from None


def some(names: Sequence[str], most: int = 20) -> str:
    """List the first names, and count the others."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
