"""Checksums on model files and checkpoints, in places that other programs pass over.

Neither is part of the data, so a program that rewrites a file leaves no stale checksum behind. A
flipped bit that hides a checksum has hit nothing else.
"""

import hashlib
import json
import re
from typing import Any

_MARK = b"\njaxops sha256 "
_TRAILER_SIZE = len(_MARK) + 64
_COMMENT = "# jaxops sha256 {} (delete this line if you edit the file)\n"


def with_trailer(content: bytes) -> bytes:
    """An HDF5 file and then its checksum. HDF5 ignores that, and cuts it off on writing."""
    return content + _MARK + hashlib.sha256(content).hexdigest().encode()


def has_trailer(content: bytes) -> bool:
    return content[-_TRAILER_SIZE:].startswith(_MARK)


def check_trailer(content: bytes) -> None:
    """Call this before HDF5 sees the content, as a damaged file can hang or crash it."""
    if has_trailer(content) and with_trailer(content[:-_TRAILER_SIZE]) != content:
        raise ValueError("it does not match its checksum")


def comment_for(tree: Any) -> bytes:
    """The first line of a YAML file. It covers the values, so any line ends or layout will do."""
    return _COMMENT.format(_digest(tree)).encode()


def check_comment(content: bytes, tree: Any) -> None:
    stored = re.search(rb"# jaxops sha256 ([0-9a-f]{64})", content)
    if stored and stored[1].decode() != _digest(tree):
        raise ValueError(
            "it does not match its checksum. If it was edited on purpose, delete the line that "
            "begins '# jaxops sha256'"
        )


def _digest(tree: Any) -> str:
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()
