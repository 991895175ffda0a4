"""The text of ``.raw`` files, as programs and people write it."""

import contextlib
import math
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxops.deepmd._data.stored_arrays import reading
from jaxops.deepmd._errors import InputError

_COMMA_HINT = " (a comma separates numbers, so decimals take a point)"
_HEADER_FIX = "delete it, or save with header=False and index=False"
# Old Windows tools end a file with Ctrl-Z.
_SEPARATORS = str.maketrans(',;"\x1a', "    ")
_NUMBER_SPELLINGS = str.maketrans(
    "d\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "e---."
)
# A spreadsheet's error values, such as #N/A and #DIV/0!, are no comments.
_COMMENT = re.compile(r"#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?)")
_EMPTY_CELL = re.compile(rb"(^|[,;])\s*[,;]")
_PYTHON_LIST = re.compile(r"(?:\w+ ?[=:] ?)?[\[(](.*)[\])]")
# Word processors curl quotes.
_QUOTED = re.compile(r"^['\u2018\u2019\u201c\u201d](.+)['\u2018\u2019\u201c\u201d]$")
_ROWS_THAT_SHOW_THE_FORMAT = 8


class TextArray:
    """A ``.raw`` file. One pass notes where the rows are, and each is parsed when it is needed."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        spans, offset, width = array("q"), 0, 0
        # Latin-1 and untranslated line ends make a line's length its size in bytes.
        with reading(self.name), path.open(encoding="latin-1", newline="") as file:
            for number, line in enumerate(file, 1):
                # Most lines start with a number, and then need not be split to be known as rows.
                if (width and line[0] in "-0123456789") or _words_of(line.encode("latin-1")):
                    spans.extend((number, offset, len(line)))
                    width = width or len(self._parse(line.encode("latin-1"), number))
                offset += len(line)
        self._spans = np.array(spans).reshape(-1, 3)
        self.shape: tuple[int, ...] = (len(self._spans), width)
        self._may_have_header = False
        if len(self._spans) > 1:
            self._check_first_row()
        if len(self._spans):
            self._check_last_number()

    def rows(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), self.shape[1]))
        for row, (number, line) in enumerate(self._lines(index)):
            values = self._parse(line, number)
            if len(values) != self.shape[1]:
                raise InputError(
                    f"{self.name}, line {number}: {len(values)} numbers, but line "
                    f"{self._spans[0, 0]} has {self.shape[1]}{_hint(line, self.shape[1])}"
                )
            rows[row] = values
        return rows

    def hint(self, width: int) -> str:
        """A likely reason why the file is not one row of ``width`` numbers for each frame."""
        if self._may_have_header:
            return f" (if line {self._spans[0, 0]} is pandas' column numbers, {_HEADER_FIX})"
        return "".join(_hint(line, width) for _, line in self._lines(slice(1)))

    def _lines(self, index: np.ndarray | slice) -> Iterator[tuple[int, bytes]]:
        with reading(self.name), self._path.open("rb") as file:
            for number, offset, size in self._spans[index]:
                file.seek(offset)
                yield number, file.read(size)

    def _parse(self, line: bytes, number: int) -> list[float]:
        return numbers(_words_of(line), f"{self.name}, line {number}")

    def _check_first_row(self) -> None:
        """pandas heads a table with 0, 1, 2, ..., which would pass for a frame."""
        (number, first), (_, second) = self._lines(slice(2))
        self._may_have_header = _words_of(first) == list(map(str, range(self.shape[1])))
        if self._may_have_header and self.shape[1] > 1 and b"." in second:
            raise InputError(
                f"{self.name}, line {number}: 0, 1, ... looks like pandas' header of column "
                f"numbers; {_HEADER_FIX}. If it is data, write its 0 as 0.0"
            )

    def _check_last_number(self) -> None:
        """A copy that stopped inside the last number leaves another number, and no line end."""
        ((number, line),) = self._lines(slice(-1, None))
        if line[-1:].isspace():
            return
        tail = self._lines(slice(-_ROWS_THAT_SHOW_THE_FORMAT, None))
        entries = [word for _, row in tail for word in _words_of(row)]
        check_last_number(entries, f"{self.name}, line {number}")


def check_last_number(entries: list[str], where: str) -> None:
    """Refuse the last entries of a file with no line end, if the very last lacks some digits."""
    *others, last = entries
    formats = set(map(_number_format, others))
    if len(formats) != 1:
        return
    usual, own = formats.pop(), _number_format(last)
    # Short numbers may be typed by hand, and then differ in length.
    if len(usual) > 6 and own != usual and usual.startswith(own):
        raise InputError(
            f"{where}: the file seems cut short, since it ends in {last[:40]} after numbers like "
            f"{others[-1][:40]}. If it is whole, end the line"
        )


def words(line: str) -> list[str]:
    """The entries on a line of a ``.raw`` file, up to any comment."""
    return _COMMENT.split(line, maxsplit=1)[0].translate(_SEPARATORS).split()


def listed_words(text: str) -> list[str]:
    """All the entries of a small file, which may be typed as a Python list.

    >>> listed_words("['O', 'H']"), listed_words("Fe(III) C'")
    (['O', 'H'], ['Fe(III)', "C'"])
    """
    entries = " ".join(word for line in text.splitlines() for word in words(line))
    if inside := _PYTHON_LIST.fullmatch(entries):
        entries = inside[1]
    return [_QUOTED.sub(r"\1", word) for word in entries.split()]


def numbers(entries: list[str], where: str) -> list[float]:
    """Convert entries of a ``.raw`` file, in which Fortran may have written 1.0D-3."""
    with contextlib.suppress(ValueError):
        values = list(map(float, entries))
        if math.isfinite(sum(values)):
            return values
    return [_number(entry, where) for entry in entries]


def _number(entry: str, where: str) -> float:
    try:
        value = float(entry.lower().translate(_NUMBER_SPELLINGS))
    except ValueError:
        raise InputError(
            f"{where}: {entry[:40]!r} is not a number. The file must be UTF-8 text, "
            "in which a title or comment starts with #"
        ) from None
    if math.isinf(value) and "inf" not in entry.lower():
        shown = entry if len(entry) <= 40 else f"{entry[:20]}... ({len(entry)} characters)"
        raise InputError(f"{where}: the number {shown} is too large for float64")
    return value


def _words_of(line: bytes) -> list[str]:
    return words(line.decode("utf-8-sig", errors="replace"))


def _hint(line: bytes, width: int) -> str:
    """A likely reason why a line has more or fewer than ``width`` numbers."""
    count = len(_words_of(line))
    if count < width and _EMPTY_CELL.search(line):
        return " (a cell is empty)"
    return _COMMA_HINT * (b"," in line and width < count <= 2 * width)


def _number_format(entry: str) -> str:
    """The look of a number from its point on.

    >>> _number_format("-12.345e+07")
    '.000e00'
    """
    return re.sub(r"\d", "0", re.sub(r"^[^.]*|[-+]", "", entry))
