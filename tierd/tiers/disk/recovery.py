"""Rebuilds the index from the drives' catalogs, before the daemon serves.

It reads no block, since the checksum catches a row that is wrong. Only if disk.size has shrunk
does it move the blocks that lie outside the new size. Long steps run on the drives' threads.
"""

import asyncio
import math
import mmap
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import (
    PAGE,
    Handles,
    Mask,
    NamespaceId,
    Places,
    distinct,
    runs,
    sorted_extents,
)
from tierd.index.node import MAX_NAMESPACES_AT_ONCE, Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.health import PROGRESS
from tierd.tiers.disk import catalog
from tierd.tiers.disk.catalog import OFFSET_BITS, BlockRows, NamespaceRow, PurgeTimes
from tierd.tiers.disk.drive import Checks, DiskError
from tierd.tiers.disk.drives import AsyncDrive, Drives, DriveSpaces
from tierd.tiers.disk.writer import CatalogWriter
from tierd.tiers.residency import OLDEST, TICKS_PER_SECOND, Space

_BATCH = 2048
_MOVE_BYTES = 4 << 20
Numbers = NDArray[np.int64]


class _Batch(NamedTuple):
    """Blocks whose index entries exist and are held, but that the tier has not admitted yet."""

    namespace: Namespace
    handles: Handles
    places: Places
    checks: Checks
    written: NDArray[np.uint32]


class Recovery:
    """One run of recovery, over all the drives that have opened."""

    def __init__(self, drives: Drives, catalogs: CatalogWriter, index: NodeIndex) -> None:
        self._drives, self._residency = drives, drives.residency
        self._catalogs, self._index = catalogs, index
        self._namespaces: dict[int, Namespace] = {}  # The keys are salts.
        self._admitted = defaultdict[AsyncDrive, list[tuple[Namespace, Handles]]](list)
        self._latest = time.time() + 1  # No row's time should be later than this.

    async def run(self) -> None:
        with ExitStack() as stack:
            for row in await self._live_namespaces():
                namespace = stack.enter_context(self._index.open(row.id, row.salt))
                namespace.model, namespace.key_scheme = row.model, row.key_scheme
                namespace.born, namespace.generation = row.born, row.generation
                namespace.used_at = -math.inf  # `_admit` raises it to its last use.
                self._namespaces[row.salt] = namespace
            for drive in self._drives.opened:
                await self._load(drive)
            for namespace in self._namespaces.values():
                self._catalogs.removed(namespace, Places.over([], namespace.stride))
        PROGRESS.step = f"ordering the disk's {self._residency.blocks:,} blocks"
        await self._order_by_age()
        await self._evict_excess()
        await self._find_holes()
        if any(drive.blocking.oversized for drive in self._drives.opened):
            PROGRESS.step = "moving blocks to fit the smaller disk.size"
            await self._shrink()
            await self._find_holes()

    async def _live_namespaces(self) -> list[NamespaceRow]:
        """Opens the catalogs, and returns the namespaces that were not purged.

        A drive that was away may have an older namespace of the same name. The later one wins.
        """
        drives, PROGRESS.step = self._drives.opened, "checking the disk's catalogs"
        purges = PurgeTimes(entry for drive in drives for entry in drive.blocking.purges.entries())
        self._catalogs.purges = purges
        latest: dict[NamespaceId, NamespaceRow] = {}
        found = await asyncio.gather(*map(self._open_catalog, drives))
        for drive, rows in zip(drives, found):  # By now, no drive can refuse the keys.
            await _step(drive, partial(_adopt_key, rows))
            state, own = self._catalogs.states[drive], drive.blocking.purges
            state.recorded = purges.latest if own.entries() == purges.entries() else -1
            for row in rows:
                state.namespaces[row.salt] = row.id
                if purges.missed(own, row.id):
                    state.dead.add(row.salt)
                else:
                    latest[row.id] = max(row, latest.get(row.id, row), key=_age)
        live = {row.salt: row for row in list(latest.values())[:MAX_NAMESPACES_AT_ONCE]}
        for state in self._catalogs.states.values():
            state.dead |= state.namespaces.keys() - live.keys()
        return list(live.values())

    async def _open_catalog(self, drive: AsyncDrive) -> list[NamespaceRow]:
        try:
            # The checks of all the catalogs may have to share one core.
            size = sum(each.blocking.catalog_bytes for each in self._drives.opened)
            return await drive.at_start(drive.blocking.open_catalog, size=size)
        except DiskError as error:
            drive.lose(error)
            return []

    async def _load(self, drive: AsyncDrive) -> None:
        batches: list[_Batch] = []
        try:
            try:
                lengths = await drive.at_start(drive.blocking.files.lengths)
                chunks = drive.blocking.catalog.blocks(drive.blocking.codec.decode)
                while rows := await drive.at_start(next, chunks, None):
                    await self._enter_all(drive, rows, lengths, batches)
                    PROGRESS.step = f"reading the catalogs, {self._index.count:,} blocks so far"
            except catalog.Damaged as error:
                await drive.at_start(drive.blocking.replace_catalog, error)
                self._catalogs.start_over(drive)
            else:
                await self._admit(drive, batches)
            drive.blocking.catalog.is_new = False
        except DiskError as error:
            drive.lose(error)
        for batch in batches:
            self._index.release(batch.handles)
            await asyncio.sleep(0)

    async def _enter_all(
        self, drive: AsyncDrive, rows: BlockRows, lengths: list[int], batches: list[_Batch]
    ) -> None:
        state, index = self._catalogs.states[drive], self._index
        entered = np.zeros(len(rows.places), bool)
        order = np.flatnonzero(rows.valid)
        salts = rows.salts[order := order[np.argsort(rows.salts[order], kind="stable")]]
        for start, stop in runs(salts[1:] == salts[:-1]) if len(order) else ():
            if (salt := int(salts[start])) not in state.namespaces or salt in state.dead:
                continue
            namespace, rest = self._namespaces[salt], order[start:stop]
            while len(rest) and (room := min(_BATCH, (index.max_blocks - index.count) // 2)):
                chosen, rest = rest[:room], rest[room:]  # Parents may need the other half.
                places = Places(namespace.stride, rows.places[chosen], rows.splits(chosen))
                whole = lies_whole(places, lengths)
                metrics.CORRUPT_BLOCKS.labels("disk").inc(int((~whole).sum()))
                if len(chosen := chosen[whole]):
                    entered[chosen] = True
                    handles = self._enter(namespace, rows, chosen)
                    sums, written = rows.checksums[chosen], rows.written[chosen]
                    batches.append(_Batch(namespace, handles, places[whole], sums, written))
                await asyncio.sleep(0)
        state.add_stale(rows.places[~entered])

    def _enter(self, namespace: Namespace, rows: BlockRows, chosen: NDArray[np.int64]) -> Handles:
        index, keys, parent_keys = self._index, rows.keys(chosen), rows.parents(chosen)
        handles = index.enter(namespace, keys)
        # Most blocks lie right after their parent.
        apart = [at for at, key in enumerate(parent_keys) if not at or key != keys[at - 1]]
        named = [at for at in apart if parent_keys[at]]
        parents = np.roll(handles, 1)
        parents[apart] = 0
        parents[named] = index.enter(namespace, [parent_keys[at] for at in named])
        index.link(handles[parents != 0], parents[parents != 0], checked=False)
        index.release(parents[named])
        for owner, positions in rows.owners(chosen).items():
            index.owners.set(handles[positions], owner)
        return handles

    async def _admit(self, drive: AsyncDrive, batches: list[_Batch]) -> None:
        all_places = [batch.places for batch in batches]
        clear = await drive.at_start(clear_of_others, all_places, size=drive.blocking.catalog_bytes)
        await asyncio.to_thread(self._index.cut_cycles)
        now, epoch = time.monotonic(), time.time() - time.monotonic()
        for (namespace, handles, places, sums, written), good in zip(batches, clear):
            namespace.used_at = max(namespace.used_at, min(now, int(written.max()) - epoch))
            good &= distinct(handles) & ~self._residency.here[handles]
            self._catalogs.states[drive].add_stale(places.offsets[~good])
            self._drives.set_checks(handles[good], sums[good])
            kept = self._residency.admit(namespace, handles[good], places[good].shifted(drive.base))
            self._admitted[drive].append((namespace, kept))
            ages = (self._latest - written[good]) * TICKS_PER_SECOND
            self._residency.set_ages(kept, ages.clip(0, OLDEST).astype(np.uint32))
            await asyncio.sleep(0)

    async def _order_by_age(self) -> None:
        def newest_first() -> Handles:
            handles = self._index.where(self._residency.here)
            return handles[np.argsort(self._residency.ages(handles), kind="stable")]

        handles = await asyncio.to_thread(newest_first)
        for start in reversed(range(0, len(handles), _BATCH)):
            self._residency.reorder(handles[start : start + _BATCH])
            await asyncio.sleep(0)

    async def _evict_excess(self) -> None:
        residency, drives = self._residency, self._drives.opened
        self._set_spaces({drive: Space(drive.blocking.capacity, []) for drive in drives})
        while residency.evict_over_quota():
            await asyncio.sleep(0)
        while (excess := residency.used_bytes - residency.space.capacity) > 0:
            residency.evict(excess, sys.maxsize, "full", residency.shares.donors()[0])
            await asyncio.sleep(0)

    async def _find_holes(self) -> None:
        used: dict[AsyncDrive, list[Places]] = {drive: [] for drive in self._drives.each}
        for batches in self._admitted.values():
            for namespace, handles in batches:
                places = self._residency.places(namespace, handles[self._residency.here[handles]])
                for drive, mine in self._drives.by_drive(places):
                    used[drive].append(places[mine].shifted(-drive.base))
                await asyncio.sleep(0)
        spaces = {
            drive: await asyncio.to_thread(Space.around, drive.blocking.files.regions, used[drive])
            for drive in self._drives.opened
        }
        self._set_spaces(spaces)

    def _set_spaces(self, spaces: dict[AsyncDrive, Space]) -> None:
        each = [spaces.get(drive) or Space(0, []) for drive in self._drives.each]
        self._drives.space = DriveSpaces(each)
        self._residency.set_space(self._drives.space)

    async def _shrink(self) -> None:
        """Moves the blocks that lie outside disk.size to any drive with room, and trims the files.

        The tier's free space must be found anew afterwards.
        """
        drives, space, lost = self._drives, self._drives.space, []
        for drive in drives.each:
            await _step(drive, self._catalogs.settle)
        for drive, batches in self._admitted.items():
            for namespace, handles in batches if drive.opened else ():
                handles, stride = handles[self._residency.here[handles]], namespace.stride
                places = self._residency.places(namespace, handles).shifted(-drive.base)
                lengths = [length for _, length in drive.blocking.files.regions]
                rest = handles[~lies_whole(places, lengths)]
                while len(rest) and drive.opened:
                    space.usable = [each.number for each in drives.opened]
                    most = max(space.spaces[number].free_bytes for number in space.usable)
                    if not (count := min(most, max(_MOVE_BYTES, stride)) // stride):
                        break
                    lost.append(await self._move(drive, namespace, rest[:count]))
                    rest = rest[count:]
                lost.append(rest)
        for handles in lost:
            self._residency.drop(handles, "full")
        for drive in drives.each:
            await _step(drive, self._catalogs.settle)
            await _step(drive, lambda d: d.at_start(d.blocking.trim, size=d.blocking.catalog_bytes))

    async def _move(self, drive: AsyncDrive, namespace: Namespace, handles: Handles) -> Handles:
        """Copies blocks from the drive to free space. Returns those that it could not move."""
        drives, intact = self._drives, np.zeros(len(handles), bool)
        old = self._residency.places(namespace, handles).shifted(-drive.base)
        new = Places.over(drives.space.take(size := old.size), namespace.stride)
        ((to, _),) = drives.by_drive(new)
        memory, scratch = memoryview(mmap.mmap(-1, size)), Places.over([(0, size)], old.stride)
        blocks, checks = drives.blocks(namespace, handles, memory, scratch), drives.checks[handles]

        async def read(drive: AsyncDrive) -> None:
            reading = drive.blocking.read_checked
            intact[:] = await drive.at_start(reading, blocks, checks, old, size=size)

        async def write(to: AsyncDrive) -> None:
            moved, target = handles[intact], new[intact]
            writing = to.blocking.write, blocks.only(intact), target.shifted(-to.base)
            checks = await to.at_start(*writing, size=size)
            await self._catalogs.commit(to, [(namespace, moved, target, checks)])
            self._residency.relocate(namespace, moved, target)
            drives.set_checks(moved, checks)

        is_moved = await _step(drive, read) and await _step(to, write)
        return handles[~intact] if is_moved else handles


async def _adopt_key(rows: list[NamespaceRow], drive: AsyncDrive) -> None:
    await drive.at_start(drive.blocking.adopt_key, rows, size=drive.blocking.catalog_bytes)


def _age(row: NamespaceRow) -> tuple[int, bool]:
    return row.born, row.generation is not None


async def _step(drive: AsyncDrive, work: Callable[[AsyncDrive], Awaitable[None]]) -> bool:
    """Does the work if the drive is open, and gives the drive up on an error. Says if it worked."""
    try:
        if drive.opened:
            await work(drive)
    except DiskError as error:
        drive.lose(error)
    return drive.opened


def lies_whole(places: Places, lengths: Sequence[int]) -> Mask:
    """Says which blocks are made of whole pages inside files of these lengths."""
    limits = np.array([*lengths, 0])

    def inside(start: Numbers, length: Numbers | int) -> Mask:
        number, offset = np.divmod(start, 1 << OFFSET_BITS)
        fits: Mask = offset + length <= limits[np.clip(number, -1, len(lengths))]
        fits &= (start % PAGE == 0) & (length % PAGE == 0) & (length > 0)
        return fits

    whole = inside(places.offsets, places.stride)
    for at in np.flatnonzero(np.isin(places.offsets, list(places.splits))):
        start, length = np.array(places.splits[places.offsets[at]], np.uint64).astype(np.int64).T
        adds_up = start[0] == places.offsets[at] and length.sum() == places.stride
        whole[at] = adds_up and inside(start, length).all()
    return whole


def clear_of_others(batches: Sequence[Places]) -> list[Mask]:
    """Says, for each batch, which blocks do not start inside another."""
    owner, start, end = sorted_extents(batches)
    overlapping = owner[1:][start[1:] < np.maximum.accumulate(end)[:-1]]
    return [~np.isin(places.offsets, overlapping) for places in batches]
