"""One of the disk tier's drives as the event loop sees it: its own threads, and its health."""

import asyncio
import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tierd.core.blocks import Extent
from tierd.runtime.workers import Workers
from tierd.settings.schema import DiskSettings
from tierd.tiers.disk.drive import Drive, Gone
from tierd.tiers.disk.files import PLACE_BITS

T = TypeVar("T")

_START_SECONDS = 5.0  # at least, for a step of opening
_SLOWEST = 5e6  # bytes per second, for a step that has many to move


class Bay:
    drive: Drive  # while opened

    def __init__(
        self, number: int, path: Path, settings: DiskSettings, changed: Callable[[], None]
    ) -> None:
        self.number = number
        self.base = number << PLACE_BITS  # of its places
        self.path = path
        self.readers = Workers("disk-read", settings.read_threads)
        self.writers = Workers("disk-write", 4)
        self.opened = False
        self.busy = False  # a task is changing the drive, so no other may
        self.error = ""  # while set, nothing is written
        self.readable = True  # a full or read-only drive still serves what it has
        self.readable_changed = asyncio.Event()
        self.failed_write: list[Extent] = []
        self._timeout = settings.timeout
        self._changed = changed
        self._waiting: set[asyncio.Future[None]] = set()

    @property
    def writable(self) -> bool:
        return self.opened and not self.error

    def is_stuck(self) -> bool:
        return max(self.readers.longest_job(), self.writers.longest_job()) > self._timeout

    def fail(self, error: str, readable: bool) -> None:
        if readable != self.readable:
            self.readable_changed.set()
        self.error, self.readable = error, readable
        for waiter in () if readable else self._waiting:
            _wake(waiter)
        self._changed()

    def write_failed(self, error: Exception) -> None:
        if isinstance(error, Gone):
            self.lose(error)
        elif self.opened:
            self.fail(f"cannot write to {self.path}: {error}", self.readable)

    def lose(self, cause: object) -> None:
        """Gives the drive up until the next start."""
        self.opened = False
        self.fail(f"cannot use {self.path}: {cause}; restart tierd once it is fixed", False)

    def recover(self) -> None:
        self.fail("", readable=True)

    async def answers(self, job: asyncio.Future[Any]) -> bool:
        """Waits for the job, but not once the drive is marked unreadable."""
        waiter = asyncio.get_running_loop().create_future()
        job.add_done_callback(lambda _: _wake(waiter))
        self._waiting.add(waiter)
        try:
            await waiter
        finally:
            self._waiting.remove(waiter)
        return job.done()

    async def at_start(self, function: Callable[..., T], *args: Any, size: int = 0) -> T:
        """Runs a step of opening that moves about `size` bytes. A hung one is left behind."""
        seconds = max(self._timeout, _START_SECONDS) + size / _SLOWEST
        job = self.writers.run(function, *args)
        await asyncio.wait([job], timeout=seconds)
        if job.cancel():
            raise OSError(errno.ETIMEDOUT, f"it has not answered for {seconds:.0f}s")
        return job.result()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
