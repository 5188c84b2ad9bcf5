"""A drive's bytes: a few large files, read and written straight from the arena.

A place on it is one integer: the file's number above the offset in it. Files grow as they are
written, so starting needs no `fallocate`. Every method blocks.
"""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from tierd.core.blocks import Extent, pair

FILE_BYTES = 256 << 30
OFFSET_BITS = 40  # wider than a file, so that no extent spans two
PLACE_BITS = 53  # wider than a drive


class DataFiles:
    def __init__(self, folder: Path, capacity: int) -> None:
        self.direct = True
        self.regions: list[Extent] = [
            (number << OFFSET_BITS, min(FILE_BYTES, capacity - start))
            for number, start in enumerate(range(0, capacity, FILE_BYTES))
        ]
        self._folder = folder
        self._written: set[int] = set()
        count = len(self.regions)
        while self._path(count).exists():  # left by a larger disk.size
            count += 1
        self._fds = [self._open(number) for number in range(count)]

    def lengths(self) -> list[int]:
        return [os.fstat(fd).st_size for fd in self._fds]

    def in_place(self) -> bool:
        """Whether the files are still where a restart will look for them."""
        try:
            named = [os.stat(self._path(number)) for number in range(len(self._fds))]
            return all(map(os.path.samestat, named, map(os.fstat, self._fds)))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def read(self, places: Iterable[Extent], memory: memoryview, extents: Iterable[Extent]) -> None:
        for place, start, length in pair(places, extents):
            number, offset = divmod(place, 1 << OFFSET_BITS)
            if os.preadv(self._fds[number], [memory[start : start + length]], offset) < length:
                raise OSError(errno.ENODATA, "the file ends early")
            if not self.direct:
                os.posix_fadvise(self._fds[number], offset, length, os.POSIX_FADV_DONTNEED)

    def write(
        self, places: Iterable[Extent], memory: memoryview, extents: Iterable[Extent]
    ) -> None:
        for place, start, length in pair(places, extents):
            number, offset = divmod(place, 1 << OFFSET_BITS)
            self._written.add(number)
            rest = memory[start : start + length]
            while rest:
                if not (written := os.pwritev(self._fds[number], [rest], offset)):
                    raise OSError(errno.EIO, "the disk took no bytes")
                rest, offset = rest[written:], offset + written

    def sync(self) -> None:
        """Syncs what finished writes have left."""
        while self._written:
            number = self._written.pop()
            os.fdatasync(self._fds[number])
            if not self.direct:
                os.posix_fadvise(self._fds[number], 0, 0, os.POSIX_FADV_DONTNEED)

    def oversized(self) -> bool:
        allowed = [length for _, length in self.regions]
        return len(self._fds) > len(allowed) or any(map(int.__gt__, self.lengths(), allowed))

    def trim(self) -> None:
        """Gives back whatever lies outside the regions."""
        while len(self._fds) > len(self.regions):
            os.close(self._fds.pop())
            self._path(len(self._fds)).unlink()
        for fd, length, (_, allowed) in zip(self._fds, self.lengths(), self.regions):
            if length > allowed:
                os.ftruncate(fd, allowed)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _path(self, number: int) -> Path:
        return self._folder / f"blocks-{number:04}"

    def _open(self, number: int) -> int:
        flags = os.O_RDWR | os.O_CREAT
        try:
            return os.open(self._path(number), flags | os.O_DIRECT, 0o600)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        self.direct = False
        fd = os.open(self._path(number), flags, 0o600)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would leave pages behind
        return fd
