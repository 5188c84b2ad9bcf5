"""Rewrites, in the background, a drive's blocks that are not stored under the current key.

Eviction alone would never finish the job, since the blocks that are used most stay for good. Each
block is copied to free space, and its old row leaves only after the new one is synced, so a crash
loses nothing. It holds no block on the tier, so a drive that hangs delays no purge or eviction.
"""

import asyncio
import logging
import sys
import time

import numpy as np

from tierd.core.blocks import Handles, Mask, Places
from tierd.core.columns import column
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.tasks import pause
from tierd.tiers.disk.drive import Blocks
from tierd.tiers.disk.drives import AsyncDrive, Drives
from tierd.tiers.disk.writer import DiskWriter

log = logging.getLogger(__name__)

_STEP_BYTES = 16 << 20
_STEP_SHARE = 0.01  # A step moves at most this share of a drive, since a full one evicts as much.
_RETRY_SECONDS = 0.5
_COUNT_HANDLES = 1 << 18
_COUNT_SECONDS, _COUNT_SHARE = 1.0, 0.02  # Counting takes at most this share of the time.


class Rekeyer:
    """Works until its drive has only blocks of the current key, and says so in `FORMAT`."""

    def __init__(
        self, drive: AsyncDrive, drives: Drives, writer: DiskWriter, index: NodeIndex
    ) -> None:
        # It falls to 0 only once a start would no longer ask for the old keys.
        self.left = int(drive.blocking.has_old_keys)
        self._drive, self._drives, self._residency = drive, drives, drives.residency
        self._writer, self._catalogs, self._index = writer, writer.catalogs, index
        self._step_bytes = min(_STEP_BYTES, int(drive.blocking.capacity * _STEP_SHARE))
        self._count_due = 0.0
        self._memory = memoryview(b"")

    async def count(self) -> int:
        """Counts the old blocks, and updates `left` unless there are none."""
        drives, began = self._drives, time.monotonic()
        starts = range(0, self._index.length, _COUNT_HANDLES)
        count = await asyncio.to_thread(sum, map(self._count_from, starts))
        took = (time.monotonic() - began) * len(drives.each)
        self.left, self._count_due = (
            count or self.left,
            began + max(_COUNT_SECONDS, took / _COUNT_SHARE),
        )
        return count

    async def run(self) -> None:
        drive = self._drive
        if count := await self.count():
            log.info("rewriting %d blocks in %s, which have an old key or none", count, drive.path)
        while count and drive.opened and await self._wait_to_move(0):
            await self._rewrite_all()
            if count := await self.count():
                await asyncio.sleep(self._count_due - time.monotonic())
        self._memory = memoryview(b"")
        while drive.opened and drive.blocking.has_old_keys and not await self._finish():
            await asyncio.sleep(_RETRY_SECONDS)
        if drive.opened:  # A lost drive still has its old blocks.
            self.left = 0

    def _count_from(self, start: int) -> int:
        old = start + np.flatnonzero(self._drives.is_old[start : start + _COUNT_HANDLES])
        return int(self._drives.is_on(self._drive, old).sum())

    async def _finish(self) -> bool:
        async with self._drives.turn(drive := self._drive) as is_writable:
            try:
                if is_writable:
                    await self._catalogs.settle(drive)
                    await drive.writers.run(drive.blocking.forget_old_keys)
                    self._drives.wipe_due.fire()
            except Exception as error:
                drive.write_failed(error)
        return not drive.blocking.has_old_keys

    async def _rewrite_all(self) -> None:
        """It passes keys on, since blocks may go, and their handles be reused, while it waits."""
        for namespace, handles in self._index.scan(list(self._index.namespaces.values())):
            keys = self._index.keys(handles[self._is_movable(namespace, handles)])
            step = max(1, self._step_bytes // namespace.stride)
            for start in range(0, len(keys), step):
                part = keys[start : start + step]
                if not await self._wait_to_move(len(part) * namespace.stride):
                    return
                await self._rewrite(namespace, part)
                if not self._drive.health.writable:  # The next pass starts once it works again.
                    return
                if time.monotonic() > self._count_due:
                    await self.count()
            await pause()

    async def _wait_to_move(self, size: int) -> bool:
        """Waits until `size` bytes may move. Returns False if nothing is left to move by then."""
        while not self._may_move(size):
            await self._drives.health.changed.wait(time.monotonic() + _COUNT_SECONDS)
            is_due = time.monotonic() > self._count_due
            if not self._drive.opened or (is_due and not await self.count()):
                return False
        return True

    def _may_move(self, size: int) -> bool:
        spaces = self._drives.space.spaces
        has_room = any(
            each.health.writable and not spaces[each.number].shortfall(size)
            for each in self._drives.each
        )
        may_write = self._drive.health.writable and self._writer.has_spare_budget
        return may_write and (has_room or self._may_evict)

    @property
    def _may_evict(self) -> bool:
        """The policy picks from all drives, and could empty a failed one without making room."""
        return all(each.health.writable for each in self._drives.opened)

    def _is_movable(self, namespace: Namespace, handles: Handles) -> Mask:
        """Which are old blocks of this drive. One that is being read waits for a later try."""
        drives, may_move = self._drives, self._drive.health.writable and not namespace.purged
        movable: Mask = drives.is_old[handles] & (self._residency.holds[handles] == 0) & may_move
        return movable & drives.is_on(self._drive, handles)

    async def _rewrite(self, namespace: Namespace, keys: list[bytes]) -> None:
        handles = namespace.find(keys)
        with self._index.holding(handles := handles[self._is_movable(namespace, handles)]):
            if len(handles) and (read := await self._read(namespace, handles)):
                target = self._with_room(len(read[0]) * namespace.stride)
                async with self._drives.turn(target) as is_writable:
                    if is_writable:
                        await self._write(target, namespace, *read)

    async def _read(self, namespace: Namespace, handles: Handles) -> tuple[Handles, Blocks] | None:
        """Returns the intact blocks, and drops the damaged ones."""
        drive, drives, size = self._drive, self._drives, len(handles) * namespace.stride
        if len(self._memory) < size:
            self._memory = column(np.uint8, max(size, self._step_bytes), hashed=True).data
        scratch = Places.over([(0, size)], namespace.stride)
        blocks = drives.blocks(namespace, handles, self._memory, scratch)
        source = self._residency.places(namespace, handles).shifted(-drive.base)
        try:
            reading = drive.blocking.read_checked
            intact = await drive.writers.run(reading, blocks, drives.checks[handles], source)
        except Exception as error:
            if drive.opened:
                drive.health.fail(f"cannot read from {drive.path}: {error!r}", readable=False)
            return None
        # A block that was evicted meanwhile may have been overwritten, and is not damaged.
        damaged = handles[~intact & self._is_movable(namespace, handles)]
        metrics.CORRUPT_BLOCKS.labels("disk").inc(len(damaged))
        self._residency.drop(damaged, "damaged")
        return handles[intact], blocks.only(intact)

    def _with_room(self, size: int) -> AsyncDrive:
        """This drive or, if it is full, another. If all are full, the tier evicts as for a put."""
        residency, spaces = self._residency, self._drives.space.spaces
        while spaces[self._drive.number].shortfall(size):
            working = [each for each in self._drives.each if each.health.writable] or [self._drive]
            best = max(working, key=lambda each: spaces[each.number].free_bytes)
            needed = spaces[best.number].shortfall(size)
            if not (needed and self._may_evict) or all(
                residency.evict(needed, sys.maxsize, "full", tenant) is None
                for tenant in residency.shares.donors()
            ):
                return best
        return self._drive

    async def _write(
        self, target: AsyncDrive, namespace: Namespace, handles: Handles, blocks: Blocks
    ) -> None:
        """Moves as many of the blocks as are still there, and as the target still has room for."""
        residency, space = self._residency, self._drives.space
        space.usable, chosen = [target.number], self._is_movable(namespace, handles)
        chosen &= chosen.cumsum() <= space.free_bytes // namespace.stride
        if not len(handles := handles[chosen]):
            return
        new = Places.over(space.take(len(handles) * namespace.stride), namespace.stride)
        self._writer.spend_budget(new.size)
        moved, places = np.zeros(len(handles), bool), new.shifted(-target.base)
        try:
            await self._catalogs.settle(target)
            checks = await target.writers.run(target.blocking.write, blocks.only(chosen), places)
            await self._catalogs.commit(target, [(namespace, handles, new, checks)])
        except Exception as error:
            target.failed_write = places.extents()
            target.write_failed(error)
        else:
            moved = self._is_movable(namespace, handles) & target.health.writable
            old = residency.places(namespace, handles[moved])
            residency.relocate(namespace, handles[moved], new[moved])
            self._drives.set_checks(handles[moved], checks[moved])
            space.free(old.extents())
        self._catalogs.removed(namespace, new[~moved])
        space.free(new[~moved].extents())
        residency.freed.fire()
