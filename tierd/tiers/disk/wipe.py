"""Removes what a purge, or a change of key, has left behind on a drive.

It wipes all of the drive's free space, and not only what the purge freed, since evicted blocks of
the same tenant may lie there too. It then rewrites the catalog, whose free pages still have old
rows. The file `wiped` records what has been covered, so a crash only repeats the work.
"""

import asyncio
import logging
import time

from tierd.index.node import NodeIndex
from tierd.runtime.workers import Workers
from tierd.tiers.disk.drive import Gone
from tierd.tiers.disk.drives import AsyncDrive, Drives
from tierd.tiers.disk.writer import CatalogWriter

log = logging.getLogger(__name__)

_STEP_BYTES, _STEP_HOLES = 64 << 20, 256
_WAIT_SECONDS = 0.2  # Purges often come several at a time, and one pass covers them all.
_RETRY_SECONDS = 5.0
_CATALOG_TIME_SHARE = 0.05  # The drive takes no writes while its catalog is rewritten.
_CATALOG_BYTES_PER_SECOND = 1e6  # On average, so that frequent purges do not wear the drive.


class Wiper:
    """Wipes one drive in passes. A pass goes through the free space in order of place."""

    def __init__(
        self, drive: AsyncDrive, drives: Drives, catalogs: CatalogWriter, index: NodeIndex
    ) -> None:
        self._drive, self._blocking, self._drives = drive, drive.blocking, drives
        self._catalogs, self._index = catalogs, index
        self._left: int | None = None  # The free space that the running pass has yet to wipe.
        self._rested_at = 0.0  # The catalog is not rewritten again before this time.
        self._thread: Workers | None = None
        self._error = ""
        if not self._is_due:
            drive.state_covers = catalogs.purges.latest

    @property
    def bytes_left(self) -> int:
        """It is 0 only when nothing is left to do. Any thread may read it."""
        drive, left = self._drive, self._left
        if not drive.opened or (left is None and not self._is_due):
            return 0
        return drive.purged_bytes + (left or 0) + max(1, self._blocking.catalog.length)

    @property
    def _mark(self) -> str:
        return self._blocking.wipe_mark(self._catalogs.purges.latest)

    @property
    def _is_due(self) -> bool:
        return bool(self._drive.purged_bytes) or self._mark != self._blocking.wiped

    async def run(self) -> None:
        drive = self._drive
        while drive.opened:
            if not self._is_due:
                await self._drives.wipe_due.wait()
                continue
            await asyncio.sleep(_WAIT_SECONDS)
            try:
                if drive.health.writable and self._has_all_space():
                    await self._pass()
                    self._error = ""
            except Exception as error:  # The cache can work on, so this does not fail the drive.
                if isinstance(error, Gone):
                    drive.lose(error)
                elif self._error != (problem := f"cannot wipe {drive.path}: {error}"):
                    self._error = problem
                    log.warning("%s; trying again", problem)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _pass(self) -> None:
        """If it ends early or raises, another pass is due."""
        drive, purged = self._drive, self._drive.purged_bytes
        mark, purge = self._mark, self._catalogs.purges.latest
        self._left, drive.purged_bytes = purged, 0
        is_done = False
        try:
            if await self._wipe_free_space():
                self._left = 0
                is_done = await self._rewrite_catalog() and await self._record(mark, purge)
        finally:
            drive.purged_bytes += 0 if is_done else max(1, purged)
            self._left = None

    def _has_all_space(self) -> bool:
        """Whether every purged block has left the tier. One that is being read stays."""
        purged = self._index.purged_namespaces()
        return not any(each.blocks[self._drives.residency] for each in purged)

    async def _wipe_free_space(self) -> bool:
        drive, files = self._drive, self._blocking.files
        space, start = self._drives.space.spaces[drive.number], 0
        written = await drive.writers.run(files.written_regions)
        self._left = max(0, space.free_bytes - space.capacity + sum(size for _, size in written))
        for first, size in written:
            while (start := max(start, first)) < first + size:
                async with self._drives.turn(drive) as is_writable:
                    if not is_writable:
                        return False
                    if not (holes := space.holes(start, first + size, _STEP_BYTES, _STEP_HOLES)):
                        break
                    await self._catalogs.settle(drive)  # Rows leave before their bytes change.
                    await drive.writers.run(files.wipe, holes)
                start = sum(holes[-1])
                self._left = max(0, self._left - sum(length for _, length in holes))
        return True

    async def _rewrite_catalog(self) -> bool:
        """It has a thread of its own, since a large catalog may take longer than `disk.timeout`."""
        drive, size = self._drive, self._blocking.catalog.length
        await asyncio.sleep(self._rested_at - time.monotonic())
        self._thread = self._thread or Workers("disk-wipe", 1)
        async with self._drives.turn(drive) as is_writable:
            if not is_writable:
                return False
            await self._catalogs.settle(drive)
            began, job = time.monotonic(), self._thread.run(self._blocking.wipe_metadata)
            await asyncio.wait([job], timeout=(seconds := drive.patience(size)))
            if not job.done():
                drive.write_failed(OSError(f"it has not answered for {seconds:.0f}s"))
            await job
            took = time.monotonic() - began
        self._rested_at = began + max(took / _CATALOG_TIME_SHARE, size / _CATALOG_BYTES_PER_SECOND)
        return True

    async def _record(self, mark: str, purge: int) -> bool:
        """Waits until the state file, too, is newer than the purge."""
        drive = self._drive
        while drive.state_covers < purge and drive.health.writable:
            await asyncio.sleep(_WAIT_SECONDS / 4)
        # A write of purged blocks may have ended during this pass, behind what it had wiped.
        if drive.state_covers >= purge and not drive.purged_bytes:
            await drive.writers.run(self._blocking.record_wiped, mark)
        return self._blocking.wiped == mark
