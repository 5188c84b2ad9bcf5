"""Per-block state lives in columns, indexed by handle, instead of in an object per block."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MAP_NORESERVE = 0x4000


def column(dtype: DTypeLike, length: int) -> NDArray[Any]:
    """Zeros that take memory only as they are written, so a column never has to grow."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, np.dtype(dtype).itemsize * length, flags), dtype)
