"""Allocates columns: arrays indexed by block handle, which replace an object per block."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MAP_NORESERVE = 0x4000


def column(dtype: DTypeLike, length: int, hashed: bool = False) -> NDArray[Any]:
    """Returns an array of zeros that takes memory only where it is written, so it need never grow.

    Pass hashed=True for huge pages, which speed up a hash table's scattered writes, and O_DIRECT.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, np.dtype(dtype).itemsize * length, flags)
    if hashed:
        with suppress(OSError):  # A kernel without huge pages refuses, which is harmless.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)


def trim_heap() -> None:
    """Returns the heap's free pages to the system, as is useful after a large job. It blocks."""
    with suppress(AttributeError):  # Only glibc has malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)
