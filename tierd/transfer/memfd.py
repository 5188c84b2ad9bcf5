"""Maps a client's memfd, after checking that it cannot hurt the daemon."""

import errno
import fcntl
import mmap
import os

from tierd.core.errors import Invalid, OverLimit
from tierd.v1 import wire

_GET_SEALS, _SEAL_SHRINK = 1034, 2  # conda's Python is built without these constants.


def map_memfd(fd: int, size: int) -> mmap.mmap:
    """Maps the control page and `size` bytes, and faults them in. It blocks."""
    length = wire.CONTROL_BYTES + size
    try:
        # Shrinking the file, or punching a hole in huge pages, would SIGBUS the daemon.
        if not fcntl.fcntl(fd, _GET_SEALS) & _SEAL_SHRINK:
            raise Invalid("the memfd is not sealed against shrinking: add F_SEAL_SHRINK")
        if os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
            raise Invalid("the memfd is on huge pages: create it without MFD_HUGETLB")
        stat = os.fstat(fd)
        if stat.st_size < length:
            raise Invalid(f"the memfd has {stat.st_size} bytes, but the window needs {length}")
        # Pages are billed to the container that first touches them.
        if stat.st_blocks * 512 < length:
            raise Invalid("the memfd's pages are not allocated: map it with MAP_POPULATE first")
        return mmap.mmap(fd, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise OverLimit(
                f"the daemon has no descriptors or address space left for a window: {error}"
            ) from None
        raise Invalid(f"the descriptor is not a writable, sealed memfd: {error}") from None
