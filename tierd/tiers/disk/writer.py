"""Write-behind to disk: spreads blocks over the drives, in an order that survives a crash.

Old rows leave the catalog before their space is overwritten, and new rows enter it after their
bytes are synced. A block counts as on disk only after that.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, NamespaceId, Places, Tier, distinct, every
from tierd.core.columns import column
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, spawn_vital
from tierd.runtime.workers import Turns
from tierd.settings.tenants import MAX_TENANTS
from tierd.tiers.disk.catalog import BlockRow, NamespaceRow, PurgeTimes
from tierd.tiers.disk.drive import Checks
from tierd.tiers.disk.drives import AsyncDrive, Drives
from tierd.tiers.disk.wear import WriteThrottle
from tierd.tiers.residency import TICKS_PER_SECOND, Residency

_BATCH_BYTES = 64 << 20  # A batch has at most this much for each drive.
_BATCH_BLOCKS = 2048
_JOB_BYTES = 4 << 20
_STRIPE_BYTES = 1 << 20  # With several drives, a job has at most this much.
_YIELD_SECONDS = 0.05  # A batch waits this long for reads to finish.
_PATIENCE_SECONDS = 1.0  # After this long, the other drives go on without a slow one.
_MAX_USES = 1 << 17  # A drive that is this far behind with them gets no more.


class CatalogState:
    """What one catalog holds, and what has yet to leave it."""

    def __init__(self, recorded: int = 0) -> None:
        self.namespaces: dict[int, NamespaceId] = {}  # The keys are salts.
        self.dead: set[int] = set()  # These are the salts of namespaces that must be removed.
        self.emptied: set[Namespace] = set()  # These go too, unless they get a block first.
        self.stale_places: deque[NDArray[np.int64]] = deque()  # These rows must be removed.
        self.uses: list[tuple[int, int]] = []  # These rows, by place, get these times of last use.
        self.recorded = recorded  # The drive has recorded every purge up to this time.

    def add_stale(self, places: NDArray[np.int64]) -> None:
        if len(places):
            self.stale_places.append(places)


class CatalogWriter:
    """Keeps each drive's catalog in step with the blocks on that drive.

    Only the task that has made a drive `busy` may await these methods for it.
    """

    def __init__(self, drives: Drives, index: NodeIndex) -> None:
        self.states = {drive: CatalogState() for drive in drives.each}
        self.purges = PurgeTimes()
        self.progress = Signal()  # It fires when blocks, removals or purges have been written.
        self._drives, self._index = drives, index
        self._used: deque[Handles] = deque()  # The rows of these blocks have an older time.
        self._is_noted: Mask = column(bool, index.length)  # This marks the blocks in `_used`.
        drives.residency.on_vacated, drives.residency.on_used = self.removed, self._note_use

    def is_settled(self, drive: AsyncDrive) -> bool:
        state = self.states[drive]
        pending = state.stale_places or state.dead or state.emptied or state.uses
        return not pending and state.recorded == self.purges.latest

    @property
    def has_purges(self) -> bool:
        """Whether a drive that works, or else every drive, has yet to record a purge."""
        behind = [drive for drive, own in self.states.items() if own.recorded != self.purges.latest]
        return any(drive.health.writable for drive in behind) or 0 < len(behind) == len(self.states)

    def purge(self, purged: list[str | NamespaceId], salts: set[int] | None = None) -> None:
        """Removes tenants and namespaces from every catalog, also from a drive that is away.

        Given `salts`, it spares namespaces of the same names that have other salts.
        """
        for each in purged:
            self.purges.add(each)
        doomed = set(purged)
        for state in self.states.values():
            named = (salt for salt, id in state.namespaces.items() if doomed & {id, id.tenant})
            state.dead.update(named if salts is None else state.namespaces.keys() & salts)
        self._drives.work.fire()
        self._drives.wipe_due.fire()

    def removed(self, namespace: Namespace, places: Places) -> None:
        """Notes that blocks have left these places, so that `settle` removes their rows."""
        for drive, mine in self._drives.by_drive(places):
            if drive.opened:
                self.states[drive].add_stale(offsets := places.offsets[mine] - drive.base)
                if namespace.purged:
                    drive.purged_bytes += len(offsets) * namespace.stride
                    self._drives.wipe_due.fire()
        if not namespace.blocks[self._drives.residency]:
            for state in self.states.values():
                if namespace.salt in state.namespaces:
                    state.emptied.add(namespace)
        self._drives.work.fire()

    def record_uses(self, most: int) -> bool:
        """Has `settle` write the times of about `most` used blocks. Says if any were waiting."""
        residency, batches = self._drives.residency, []
        while self._used and most > 0:
            batches.append(self._used.popleft())
            most -= len(batches[-1])
        if batches:
            self._is_noted[handles := np.concatenate(batches)] = False
            places = residency.offsets(handles := handles[residency.here[handles]])
            # A write's time is rounded down and a use's up, so that a use in that second is later.
            times = np.ceil(time.time() - residency.ages(handles) / TICKS_PER_SECOND).astype(int)
            for drive, mine in self._drives.by_drive(Places(0, places)):
                if drive.health.writable and len(uses := self.states[drive].uses) < _MAX_USES:
                    uses += zip((places[mine] - drive.base).tolist(), times[mine].tolist())
            self._drives.work.fire()
        return bool(batches)

    def start_over(self, drive: AsyncDrive) -> None:
        """Forgets what the drive's catalog held, after an empty one has replaced it."""
        self.states[drive] = CatalogState(self.states[drive].recorded)

    async def commit(
        self, drive: AsyncDrive, written: Iterable[tuple[Namespace, Handles, Places, Checks]]
    ) -> None:
        """Syncs the blocks' bytes, then records them."""
        namespaces, blocks = {}, []
        for namespace, handles, places, checks in written:
            if not namespace.purged:
                blocks += self._rows(namespace, handles, places.shifted(-drive.base), checks)
                self.states[drive].namespaces[namespace.salt] = namespace.id
                about = namespace.model, namespace.key_scheme, namespace.born, namespace.generation
                namespaces[namespace] = NamespaceRow(namespace.salt, namespace.id, *about)
        await drive.writers.run(drive.blocking.commit, list(namespaces.values()), blocks)

    async def settle(self, drive: AsyncDrive) -> None:
        """Removes the rows of everything that has left the drive so far, and records uses."""
        stale, catalog = self.states[drive].stale_places, drive.blocking.catalog
        left = len(stale)
        await self._remove_namespaces(drive)
        while left:
            places: list[int] = []
            while left and len(places) < catalog.rows_per_commit:
                places += stale.popleft().tolist()
                left -= 1
            try:
                await drive.writers.run(catalog.remove_blocks, places)
            except BaseException:
                stale.appendleft(np.array(places))
                raise
            await self._remove_namespaces(drive)  # A purge must not wait for all of these rows.
        if uses := (state := self.states[drive]).uses[:]:
            try:
                await drive.writers.run(catalog.touch, uses)
            finally:  # They are only hints, so a failed drive does not get them again.
                del state.uses[: len(uses)]
                self.progress.fire()

    def _note_use(self, handles: Handles) -> None:
        if not every(noted := self._is_noted[handles]):
            self._used.append(handles := handles[~noted])
            self._is_noted[handles] = True

    async def _remove_namespaces(self, drive: AsyncDrive) -> None:
        state, latest = self.states[drive], self.purges.latest
        purges = self.purges.encode() if state.recorded != latest else b""
        empty = [each for each in state.emptied if not each.blocks[self._drives.residency]]
        state.dead.update(each.salt for each in empty)
        state.emptied.clear()
        if salts := list(state.dead):
            await drive.writers.run(drive.blocking.catalog.remove_namespaces, salts)
            state.dead.difference_update(salts)
            for salt in salts:
                state.namespaces.pop(salt, None)
        if purges:  # This comes last: a drive that has recorded a purge is trusted to have done it.
            await drive.writers.run(drive.blocking.record_purges, purges)
            state.recorded = latest
        self.progress.fire()

    def _rows(
        self, namespace: Namespace, handles: Handles, places: Places, checks: Checks
    ) -> list[BlockRow]:
        """A block that only moves keeps the time of its last use."""
        index, salt, residency = self._index, namespace.salt, self._drives.residency
        ages = residency.ages(handles) * residency.here[handles] / TICKS_PER_SECOND
        return [
            BlockRow(place, salt, check, used, key, parent, owner, places.splits.get(place, []))
            for place, check, used, key, parent, owner in zip(
                places.offsets.tolist(),
                checks.tolist(),
                (time.time() - ages).clip(0).astype(int).tolist(),
                index.keys(handles),
                index.keys(index.parent[handles]),
                index.owners.get(handles),
            )
        ]


class _Job(NamedTuple):
    """Blocks that one thread writes to their reserved places on one drive."""

    namespace: Namespace
    handles: Handles
    target: Places


class DiskWriter:
    """Holds blocks in RAM from their put until they are on a drive, and writes them in batches."""

    def __init__(self, drives: Drives, ram: Residency, index: NodeIndex) -> None:
        self.catalogs = CatalogWriter(drives, index)
        self.unwritten = [0] * (MAX_TENANTS + 1)  # The bytes that each tenant has queued.
        self.queue = Turns[tuple[Namespace, Handles]]()
        self.queued: Mask = column(bool, index.length)  # It stays set while a block is written.
        self._skipped: Mask = index.new_column(bool)  # These were kept off the disk, to spare it.
        self._queued_by = column(np.uint8, index.length)  # The tenant's number when it was queued.
        self._throttle: WriteThrottle | None = None
        self._drives, self._ram, self._index = drives, ram, index
        self._meter = Meter("write", Tier.DISK, guess=1e9)
        self._writing: dict[AsyncDrive, list[_Job]] = {}
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def unwritten_bytes(self) -> int:
        return sum(self.unwritten)

    @property
    def is_settled(self) -> bool:
        """Whether the drives that work have every block and every removal."""
        working = (drive for drive in self._drives.each if drive.health.writable)
        return not self.unwritten_bytes and all(map(self.catalogs.is_settled, working))

    @property
    def has_spare_budget(self) -> bool:
        return not (throttle := self._current_throttle()) or throttle.is_calm

    def spend_budget(self, size: int) -> None:
        """Counts writes that do not come through the queue."""
        if throttle := self._current_throttle():
            throttle.spend(size)

    def save(self, namespace: Namespace, handles: Handles, demanded: bool = False) -> None:
        """Queues those blocks that are only in RAM. Unless `demanded`, some may be skipped."""
        drives, in_ram = self._drives, self._ram.here[handles]
        if not drives.health.writable or not self._fits(namespace):
            return
        if drives.health.error:  # A block on a drive that cannot be read goes to another one.
            drives.residency.drop(handles[in_ram & ~drives.loadable(handles)], "damaged")
        taken = drives.residency.here[handles] | self.queued[handles]
        handles = handles[in_ram & ~taken & distinct(handles)]
        if len(handles) and (throttle := self._current_throttle()):
            if not demanded:
                handles = self._admitted(throttle, namespace, handles)
            throttle.spend(len(handles) * namespace.stride)
            self._skipped[handles] = False
        if len(handles):
            self._ram.hold(handles)
            self.queued[handles], self._queued_by[handles] = True, namespace.tenant
            self.unwritten[namespace.tenant] += len(handles) * namespace.stride
            self.queue.put(namespace.tenant, (namespace, handles))
            drives.work.fire()

    def catch_up(self) -> None:
        """Starts to write what is only in RAM, as far as the disk has free room for it."""
        if self._catching_up:
            self._catching_up.cancel()
        self._catching_up = spawn_vital(self._catch_up())

    async def run(self) -> None:
        while True:
            self._leave_failed()
            if any(self.queue or not self.catalogs.is_settled(drive) for drive in self._idle()):
                await self._write_batch()
            else:
                await self._drives.work.wait()

    def _idle(self) -> list[AsyncDrive]:
        return [drive for drive in self._drives.each if drive.health.writable and not drive.busy]

    def _leave_failed(self) -> None:
        """Queues a failed drive's blocks again. That is safe since a hung write only reads RAM."""
        for drive in [drive for drive in self._writing if drive.health.error]:
            for namespace, handles, _ in reversed(self._writing.pop(drive)):
                self.queue.put_back(namespace.tenant, (namespace, handles))
        while self.queue and not self._drives.health.writable:  # RAM carries on alone.
            self._done(*self.queue.take())

    def _limit(self, namespace: Namespace) -> int:
        return self._drives.residency.shares.limits[namespace.tenant]

    def _fits(self, namespace: Namespace) -> bool:
        drive = max(space.capacity for space in self._drives.space.spaces)
        return namespace.stride <= min(drive, self._limit(namespace))

    def _current_throttle(self) -> WriteThrottle | None:
        """There is none until a setting has asked for one."""
        settings = self._drives.settings
        if self._throttle and self._throttle.budget != settings.write_budget:
            self._throttle.set_budget(settings.write_budget)
        elif not self._throttle and (settings.write_budget or settings.when_behind == "skip"):
            self._throttle = WriteThrottle(settings.write_budget)
        return self._throttle

    def _admitted(self, throttle: WriteThrottle, namespace: Namespace, handles: Handles) -> Handles:
        tenant, limit = namespace.tenant, math.inf
        if self._drives.settings.when_behind == "skip":
            limit = max(self._ram.shares.max_unwritten(tenant), namespace.stride)
        # A block is of no use on disk without its parent.
        is_orphan = self._skipped[self._index.parent[handles[0]]]
        chance = 0.0 if is_orphan else self._ram.policies[tenant].chance(handles)
        room = limit - self.unwritten[tenant]
        count = throttle.admit(chance, len(handles), namespace.stride, room, limit)
        self._skipped[handles[count:]] = True
        return handles[:count]

    async def _write_batch(self) -> None:
        patience = time.monotonic() + _YIELD_SECONDS
        while self._drives.pending_reads and await self._drives.residency.freed.wait(patience):
            pass
        batch: dict[AsyncDrive, list[_Job]] = {drive: [] for drive in self._idle()}
        self._drives.space.usable = [drive.number for drive in batch]
        for job in self._next_jobs() if batch else ():
            ((drive, _),) = self._drives.by_drive(job.target)
            batch[drive].append(job)
        writes = []
        for drive, jobs in batch.items():
            if jobs or not self.catalogs.is_settled(drive):
                drive.busy, self._writing[drive] = True, jobs
                writes.append(spawn_vital(self._write_to(drive, jobs)))
        if writes:
            seconds = min(_PATIENCE_SECONDS, self._drives.settings.timeout)
            await asyncio.wait(writes, timeout=seconds)
        else:  # Eviction needs another turn, or reads hold every block.
            await asyncio.sleep(0.001)

    def _next_jobs(self) -> list[_Job]:
        jobs: list[_Job] = []
        # A batch evicts before it writes, so a small disk gets small batches and stays full.
        space, residency = self._drives.space, self._drives.residency
        room = sum(min(_BATCH_BYTES, space.spaces[at].capacity // 32) for at in space.usable)
        drives = len(space.usable)
        job_bytes = min(room // drives, _STRIPE_BYTES if drives > 1 else _JOB_BYTES)
        blocks = min(_BATCH_BLOCKS, self._index.max_blocks // 4)  # A hung disk keeps its batch.
        while self.queue and room > 0 and blocks > 0:
            namespace, handles = self.queue.take()
            if namespace.purged or not self._fits(namespace):  # Its quota may have been lowered.
                self._done(namespace, handles)
                continue
            most = min(room, job_bytes, tenant_room := self._limit(namespace) // 32)
            count = min(len(handles), blocks, max(1, most // namespace.stride))
            if (target := residency.reserve(namespace, count)) is None:
                self.queue.put_back(namespace.tenant, (namespace, handles))
                break
            jobs.append(_Job(namespace, handles[:count], target))
            room, blocks = room - target.size, blocks - count
            if count < len(handles):
                self.queue.put_back(namespace.tenant, (namespace, handles[count:]))
            if residency.shares.reserved[namespace.tenant] >= tenant_room:
                break
        return jobs

    async def _write_to(self, drive: AsyncDrive, jobs: list[_Job]) -> None:
        """Once the drive is marked failed, the jobs' handles are no longer this task's to use."""
        try:
            await self.catalogs.settle(drive)
            if jobs and not drive.health.error:
                with self._meter.moving(sum(job.target.size for job in jobs)):
                    await self._write(drive, jobs)
        except Exception as error:
            drive.write_failed(error)
        if drive.health.error:
            drive.failed_write = []
            for namespace, _, target in jobs:
                drive.failed_write += target.shifted(-drive.base).extents()
                self.catalogs.removed(namespace, target)
                self._drives.residency.cancel(namespace, target)
            self._leave_failed()
        else:
            for namespace, handles, target in self._writing.pop(drive):
                if namespace.purged:
                    self.catalogs.removed(namespace, target)
                self._drives.residency.admit(namespace, handles, target)
                self._done(namespace, handles)
        drive.busy = False
        self._drives.work.fire()

    async def _write(self, drive: AsyncDrive, jobs: list[_Job]) -> None:
        # Wait for every write, even after an error: none may outlive its space.
        writes = [self._start(drive, job) for job in jobs]
        results = await asyncio.gather(*writes, return_exceptions=True)
        if not drive.health.error:
            written = []
            for job, result in zip(jobs, results):
                if isinstance(result, BaseException):
                    raise result
                self._drives.set_checks(job.handles, result)
                written.append((*job, result))
            await self.catalogs.commit(drive, written)

    def _start(self, drive: AsyncDrive, job: _Job) -> asyncio.Future[Checks]:
        arena, source = self._drives.arena, self._ram.places(job.namespace, job.handles)
        # Padding still has what the arena held before, of any tenant. It is cleared here and not
        # by the thread, which may run after a hung drive's blocks have been given up.
        zeros = bytes(job.namespace.stride - job.namespace.block_bytes)
        for *_, (start, length) in source.each() if zeros else ():
            arena[start + length - len(zeros) : start + length] = zeros
        blocks = self._drives.blocks(job.namespace, job.handles, arena, source)
        return drive.writers.run(drive.blocking.write, blocks, job.target.shifted(-drive.base))

    def _done(self, namespace: Namespace, handles: Handles) -> None:
        self.unwritten[self._queued_by[handles[0]]] -= len(handles) * namespace.stride
        self.queued[handles] = False
        self._ram.release(handles)
        self.catalogs.progress.fire()

    async def _catch_up(self) -> None:
        drives, residency = self._drives, self._drives.residency
        for namespace in list(self._index.namespaces.values()):
            share = self._ram.shares.max_unwritten(namespace.tenant) // 4
            step = max(1, share // namespace.stride)
            for keys in namespace.scan():
                for start in range(0, len(keys), step):
                    while self.unwritten[namespace.tenant] > share:
                        await self.catalogs.progress.wait()
                    handles = namespace.find(keys[start : start + step])
                    taken = residency.here[handles] | self.queued[handles] | self._skipped[handles]
                    own = self._limit(namespace) - residency.shares.used[namespace.tenant]
                    spaces = zip(drives.each, drives.space.spaces)
                    free = sum(space.free_bytes for each, space in spaces if each.health.writable)
                    room = min(own, free) - self.unwritten_bytes
                    self.save(namespace, handles[~taken][: max(0, room // namespace.stride)])
                await asyncio.sleep(0)
