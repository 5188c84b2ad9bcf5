"""Per-block state lives in columns, indexed by handle, instead of in an object per block."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MAP_NORESERVE = 0x4000


def column(dtype: DTypeLike, length: int, hashed: bool = False) -> NDArray[Any]:
    """Zeros that take memory only as they are written, so a column never has to grow.

    A `hashed` one is written all over, so it asks for huge pages, which make that quicker.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, np.dtype(dtype).itemsize * length, flags)
    if hashed:
        with suppress(OSError):  # only advice
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)


def trim_heap() -> None:
    """Returns to the system what a large job has freed among objects that stay. It blocks."""
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
