"""The file:// backend, for a volume that many nodes mount. It needs atomic rename and flock.

Each object is read or written in one job on the backend's own threads. A library of async files
would cross to a thread for every system call, and on a hung mount its threads would keep the daemon
from exiting.
"""

import asyncio
import errno
import os
import stat
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from tierd.core.errors import StartError
from tierd.runtime.workers import Workers
from tierd.tiers.shared.base import Backend, Object, Samples
from tierd.tiers.shared.file import layout
from tierd.tiers.shared.file.layout import Layout, charge, stat_file
from tierd.tiers.shared.file.limit import SizeLimit

T = TypeVar("T")

_MAX_BUFFERS = 1024  # One preadv or pwritev takes at most this many.


class FileBackend(Backend):
    """Stores each object as a file. Each kind of job has threads of its own."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        parts = urlsplit(url)
        if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
            raise StartError(
                "shared.url needs an absolute path after file://, as in file:///mnt/kv"
            )
        if parts.query or parts.fragment:
            raise StartError("shared.url: in a path, write ? as %3F and # as %23")
        self._layout = Layout(Path(unquote(parts.path)))
        self._limit = SizeLimit(self._layout, size)
        self._lookups = Workers("shared-look", 8)
        self._readers = Workers("shared-read", 4)
        self._writers = Workers("shared-write", 4)
        self._reserver = Workers("shared-room", 1)
        self._cleaner = Workers("shared-clean", 1)

    async def open(self) -> None:
        await self._lookups.run(self._layout.create)

    async def sizes(self, names: Sequence[str]) -> list[int]:
        files = map(stat_file, map(self._layout.path, names))
        return await self._lookups.run(lambda: [file.st_size if file else 0 for file in files])

    async def read(self, name: str, buffers: Sequence[memoryview]) -> int:
        return await self._readers.run(self._read, self._layout.path(name), buffers)

    async def write(self, objects: Sequence[Object]) -> int:
        charges = [charge(sum(map(len, each.buffers))) for each in objects]
        folder, evicted = await self._run(self._reserver, self._limit.reserve, sum(charges))
        writes = (self._writers.run(self._write, folder, each) for each in objects)
        results = await asyncio.gather(*writes, return_exceptions=True)
        unused = sum(size for size, result in zip(charges, results) if result is not True)
        await self._run(self._writers, self._limit.finish, folder, unused)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return evicted

    async def touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        await self._run(self._writers, self._touch, stamps)

    async def delete(self, name: str) -> None:
        await self._run(self._writers, self._limit.delete, [self._layout.path(name)])

    async def delete_prefix(self, prefix: str) -> None:
        await self._run(self._cleaner, self._delete_prefix, prefix)

    async def samples(self, prefix: str) -> list[str]:
        return await self._run(self._cleaner, self._samples, prefix)

    async def all_names(self) -> AsyncIterator[list[str]]:
        for bucket in layout.BUCKETS:
            yield await self._run(self._cleaner, self._names, bucket)

    async def generations(self, scopes: Sequence[str]) -> list[int]:
        return await self._run(self._lookups, lambda: list(map(self._generation, scopes)))

    async def raise_generation(self, scope: str, at_least: int) -> None:
        await self._run(self._lookups, self._raise_generation, scope, at_least)

    async def used_bytes(self) -> int:
        return await self._run(self._lookups, self._limit.used_bytes)

    async def newest_stamp(self) -> int:
        return await self._run(self._lookups, self._limit.newest_stamp)

    async def _run(self, workers: Workers, function: Callable[..., T], *args: Any) -> T:
        """Runs a job only while the volume is mounted. Reads of blocks need no such check."""

        def job() -> T:
            self._layout.check()
            return function(*args)

        return await workers.run(job)

    def _read(self, path: str, buffers: Sequence[memoryview]) -> int:
        try:
            # The flags keep a pipe with this name from blocking, and a link from being followed.
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENXIO):
                return 0
            raise
        try:
            return _transfer(os.preadv, fd, buffers) if stat.S_ISREG(os.fstat(fd).st_mode) else 0
        except OSError as error:
            if error.errno == errno.ESTALE:  # On NFS, another node has evicted the file meanwhile.
                return 0
            raise
        finally:
            os.close(fd)

    def _write(self, folder: Path, item: Object) -> bool:
        """Writes an object in `folder` and renames it into place.

        Returns whether that used its reserved room, which it does not if another writer was first.
        """
        draft, path = folder / item.name, self._layout.path(item.name)
        size = sum(map(len, item.buffers))
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if _transfer(os.pwritev, fd, item.buffers) < size:
                raise OSError(errno.EIO, "the volume took no bytes")
            os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.utime(fd, ns=(item.stamp * 1000,) * 2)
        finally:
            os.close(fd)
        if (old := stat_file(path)) and old.st_size != size:
            self._limit.delete([path])
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        try:
            os.rename(draft, path)
        except (IsADirectoryError, NotADirectoryError):
            return False  # tierd did not make what is in the way, so the block stays a miss.
        return not old or old.st_size != size

    def _touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        for name, stamp in stamps:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                os.utime(self._layout.path(name), ns=(stamp * 1000,) * 2, follow_symlinks=False)

    def _delete_prefix(self, prefix: str) -> None:
        for bucket in layout.BUCKETS:
            files = self._limit.files(bucket)
            self._limit.delete(
                [path for path in files if os.path.basename(path).startswith(prefix)]
            )

    def _samples(self, prefix: str) -> list[str]:
        samples = Samples()
        for bucket in layout.BUCKETS:
            samples.add(name for name in self._names(bucket) if name.startswith(prefix))
        return samples.names

    def _names(self, bucket: str) -> list[str]:
        return list(map(os.path.basename, self._limit.files(bucket)))

    def _generation(self, scope: str) -> int:
        path = self._layout.purges / scope
        try:
            text = path.read_bytes().strip()
        except FileNotFoundError:
            return 0
        # A damaged file must not read as "never purged", so its modification time stands in.
        return int(text) if text.isdigit() and len(text) < 19 else path.stat().st_mtime_ns // 1000

    def _raise_generation(self, scope: str, at_least: int) -> None:
        with layout.lock(self._layout.purges / "lock"):
            if self._generation(scope) < at_least:
                self._layout.replace(self._layout.purges / scope, str(at_least))


def _transfer(
    call: Callable[[int, Sequence[memoryview], int], int], fd: int, buffers: Sequence[memoryview]
) -> int:
    """Repeats preadv or pwritev until the buffers or the file end. Returns the bytes moved."""
    rest, done = list(buffers), 0
    while rest and (moved := call(fd, rest[:_MAX_BUFFERS], done)):
        done += moved
        while rest and moved >= len(rest[0]):
            moved -= len(rest.pop(0))
        if moved:
            rest[0] = rest[0][moved:]
    return done
