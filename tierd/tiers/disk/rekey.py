"""Rewrites, in the background, the blocks that are not stored under the current key.

Eviction alone would never finish the job, since the blocks that are used most stay for good. Each
block is copied to free space on its drive, and its old row leaves only after the new one is synced,
so a crash loses nothing.
"""

import asyncio
import logging
import time

import numpy as np

from tierd.core.blocks import Handles, Mask, Places
from tierd.core.columns import column
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.tasks import pause
from tierd.tiers.disk.drives import AsyncDrive, Drives
from tierd.tiers.disk.writer import DiskWriter

log = logging.getLogger(__name__)

_STEP_BYTES = 16 << 20
_RETRY_SECONDS = 0.5
_COUNT_SECONDS = 1.0
_DAMAGE_SECONDS = 1.5  # In this time, a drive that fails all its reads is marked failed.


class Rekeyer:
    """Works until every open drive has only blocks of the current key, and says so in `FORMAT`."""

    def __init__(self, drives: Drives, writer: DiskWriter, index: NodeIndex) -> None:
        self.left = 0  # It falls to 0 only once a start would no longer ask for the old keys.
        self._drives, self._residency, self._index = drives, drives.residency, index
        self._writer, self._catalogs = writer, writer.catalogs
        self._counted_at = 0.0
        self._memory = memoryview(b"")

    async def count(self) -> int:
        """Counts the old blocks, and updates `left` unless there are none."""
        old, here, self._counted_at = self._drives.is_old, self._residency.here, time.monotonic()
        count = await asyncio.to_thread(lambda: int(np.count_nonzero(old & here)))
        self.left = count or self.left
        return count

    async def run(self) -> None:
        if had := self.left:
            log.info("rewriting %d blocks on disk, which have another key or none", had)
        while await self.count():
            await self._rewrite_all()
            if await self.count():
                await asyncio.sleep(_RETRY_SECONDS)
        self._memory = memoryview(b"")
        await asyncio.gather(*map(self._finish, self._drives.opened))
        self.left = 0
        if had:
            log.info("no block on disk needs an old key any more")

    async def _finish(self, drive: AsyncDrive) -> None:
        while drive.opened and drive.blocking.has_old_keys:
            async with self._drives.turn(drive) as is_writable:
                try:
                    if is_writable:
                        await self._catalogs.settle(drive)
                        await drive.writers.run(drive.blocking.forget_old_keys)
                        self._drives.wipe_due.fire()
                        return
                except Exception as error:
                    drive.write_failed(error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _rewrite_all(self) -> None:
        """It passes keys on, since blocks may go, and their handles be reused, while it waits."""
        drives, index = self._drives, self._index
        for namespace, handles in index.scan(list(index.namespaces.values())):
            keys = index.keys(handles[drives.is_old[handles] & drives.loadable(handles)])
            step = max(1, _STEP_BYTES // namespace.stride)
            for start in range(0, len(keys), step):
                for drive in drives.opened:
                    await self._rewrite(drive, namespace, keys[start : start + step])
                if time.monotonic() > self._counted_at + _COUNT_SECONDS:
                    await self.count()
            await pause()

    async def _rewrite(self, drive: AsyncDrive, namespace: Namespace, keys: list[bytes]) -> None:
        while len(handles := self._movable(drive, namespace, keys)):
            if not self._writer.has_spare_budget:
                await asyncio.sleep(_COUNT_SECONDS)
                await self.count()
                continue
            async with self._drives.turn(drive):
                handles = self._with_room(drive, namespace, self._movable(drive, namespace, keys))
                if not len(handles):
                    return
                self._writer.spend_budget(len(handles) * namespace.stride)
                had_damage = await self._move(drive, namespace, handles)
            await asyncio.sleep(_DAMAGE_SECONDS * had_damage)

    def _movable(self, drive: AsyncDrive, namespace: Namespace, keys: list[bytes]) -> Handles:
        """The drive's old blocks among these, less those that are being read."""
        handles = namespace.find(keys if drive.health.writable and not namespace.purged else [])
        mine = self._drives.is_old[handles] & self._drives.is_on(drive, handles)
        mine &= self._residency.holds[handles] == 0
        return handles[mine]

    def _with_room(self, drive: AsyncDrive, namespace: Namespace, handles: Handles) -> Handles:
        """As many as the drive has free space for. A full drive evicts, for one block."""
        residency, space = self._residency, self._drives.space
        space.usable = [drive.number]
        if len(handles) and space.shortfall(namespace.stride):
            if (room := residency.reserve(namespace, 1)) is not None:
                residency.cancel(namespace, room)
            handles = handles[residency.here[handles]]
        return handles[: space.free_bytes // namespace.stride]

    async def _move(self, drive: AsyncDrive, namespace: Namespace, handles: Handles) -> bool:
        """Drops the blocks that turn out to be damaged, and says if there were any."""
        residency, space = self._residency, self._drives.space
        old = residency.places(namespace, handles)
        new = Places.over(space.take(old.size), namespace.stride)
        moved, damaged = np.zeros((2, len(handles)), bool)
        with residency.holding(handles):
            try:
                moved, damaged = await self._copy(drive, namespace, handles, new)
            except Exception as error:
                drive.failed_write = new.shifted(-drive.base).extents()
                drive.write_failed(error)
            self._catalogs.removed(namespace, new[~moved])
            space.free([*new[~moved].extents(), *old[moved].extents()])
        metrics.CORRUPT_BLOCKS.labels("disk").inc(int(damaged.sum()))
        residency.drop(handles[damaged], "damaged")
        return bool(damaged.any())

    async def _copy(
        self, drive: AsyncDrive, namespace: Namespace, handles: Handles, new: Places
    ) -> tuple[Mask, Mask]:
        """Returns which blocks now lie at their new places, and which are damaged."""
        drives, residency, run = self._drives, self._residency, drive.writers.run
        if len(self._memory) < new.size:
            self._memory = column(np.uint8, max(new.size, _STEP_BYTES), hashed=True).data
        scratch = Places.over([(0, new.size)], namespace.stride)
        blocks = drives.blocks(namespace, handles, self._memory, scratch)
        old = residency.places(namespace, handles).shifted(-drive.base)
        await self._catalogs.settle(drive)
        intact = await run(drive.blocking.read_checked, blocks, drives.checks[handles], old)
        handles, new = handles[intact], new[intact]
        checks = await run(drive.blocking.write, blocks.only(intact), new.shifted(-drive.base))
        await self._catalogs.commit(drive, [(namespace, handles, new, checks)])
        # A read that has started meanwhile needs the old bytes, so its block waits for a later try.
        idle = (residency.holds[handles] == 1) & (not namespace.purged)
        residency.relocate(namespace, handles[idle], new[idle])
        drives.set_checks(handles[idle], checks[idle])
        moved = intact.copy()
        moved[intact] = idle
        return moved, ~intact
