"""Keeping freed memory in the process, so that each compiled call need not map it again."""

import ctypes
import platform

# The parameters of mallopt, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc hands a block of over 32 MiB back to the system when it is freed.

    XLA allocates a step's working memory as one block, and faulting that in again can take half
    of the step. This lasts for the life of the process, so it is for programs, not the library.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(parameter, value)
