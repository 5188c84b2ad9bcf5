"""The RAM tier's bytes: one private mapping, on huge pages where the kernel offers them."""

import ctypes
import errno
import mmap
import os
from contextlib import suppress

import numpy as np

from tierd.core.blocks import PAGE
from tierd.core.errors import StartError
from tierd.core.units import format_size

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


class Arena:
    def __init__(self, size: int) -> None:
        self.size = size // PAGE * PAGE
        try:
            memory = mmap.mmap(-1, self.size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise StartError(f"cannot map {format_size(size)} for ram.size: {error}") from None
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP):
            with suppress(OSError):  # only advice
                memory.madvise(advice)
        base = np.frombuffer(memory, np.uint8).ctypes.data
        skip = -base % _HUGE_PAGE
        self.address = base + skip
        self.view = memoryview(memory)[skip : skip + self.size]

    def fault(self, start: int, stop: int) -> None:
        """Backs a range with pages and leaves its bytes alone. A first touch is 10 times slower."""
        # In small steps: each holds a lock that any thread needs to map or unmap memory.
        for at in range(start, min(stop, self.size), _HUGE_PAGE):
            length = ctypes.c_size_t(min(_HUGE_PAGE, self.size - at))
            failed = _libc.madvise(ctypes.c_void_p(self.address + at), length, _MADV_POPULATE_WRITE)
            # Before Linux 5.14 the advice is unknown, and pages arrive on first use instead.
            if failed and (code := ctypes.get_errno()) != errno.EINVAL:
                raise OSError(code, os.strerror(code))
