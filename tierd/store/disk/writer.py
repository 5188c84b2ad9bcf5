"""Write-behind: deals blocks out to the drives, and writes in an order that survives a crash.

Old rows leave the catalog before their space is overwritten, and new rows enter it after their
bytes are synced. A block counts as on disk only after that.
"""

import asyncio
import math
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Places, Tier, distinct
from tierd.index.node import IN_RAM, ON_DISK, SKIPPED, UNWRITTEN, Namespace, NodeIndex
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, spawn_vital
from tierd.runtime.workers import Turns
from tierd.store.disk.bay import Bay
from tierd.store.disk.ledger import Ledger
from tierd.store.disk.tier import DiskTier
from tierd.store.disk.wear import Wear
from tierd.store.level import Level

_BATCH_BYTES = 64 << 20  # for each drive
_BATCH_BLOCKS = 2048
_JOB_BYTES = 4 << 20
_STRIPE_BYTES = 1 << 20  # a job's size with several drives
_YIELD_SECONDS = 0.05  # that a batch waits for reads to finish
_PATIENCE_SECONDS = 1.0  # after which the other drives go on without a slow one


class _Job(NamedTuple):
    namespace: Namespace
    handles: Handles
    target: Places


class DiskWriter:
    def __init__(self, disk: DiskTier, ram: Level, index: NodeIndex, changed: Signal) -> None:
        self.ledger = Ledger(disk, index, changed)
        self.unwritten = [0] * len(ram.policies)  # bytes, by tenant
        self.queue = Turns[tuple[Namespace, Handles]]()  # held in RAM until written
        self._wear = Wear(disk.settings.write_budget)
        self._disk = disk
        self._ram = ram
        self._index = index
        self._changed = changed
        self._meter = Meter("write", Tier.DISK, guess=1e9)
        self._writing: dict[Bay, list[_Job]] = {}
        self._catching_up: asyncio.Task[None] | None = None
        disk.on_abandoned = ram.abandon

    @property
    def unwritten_bytes(self) -> int:
        return sum(self.unwritten)

    @property
    def settled(self) -> bool:
        """Whether the drives that work have every block and every removal."""
        working = (bay for bay in self._disk.bays if bay.writable)
        return not self.unwritten_bytes and all(map(self.ledger.is_settled, working))

    def max_unwritten(self, tenant: int) -> int:
        """Unwritten blocks get half of RAM, so a flood cannot push out what is hot."""
        return self._ram.shares.assured[tenant] // 2

    def save(self, namespace: Namespace, handles: Handles, demanded: bool = False) -> None:
        """Queues those blocks that are only in RAM. Unless `demanded`, some may be skipped."""
        if not self._disk.writable or not self._fits(namespace):
            return
        if self._disk.health.error:  # a block that is out of reach goes to another drive
            again = self._index.has(handles, IN_RAM) & ~self._disk.loadable(handles)
            self._disk.level.drop(handles[again], "damaged")
        needed = self._index.flags[handles] & (IN_RAM | ON_DISK | UNWRITTEN) == IN_RAM
        handles = handles[needed & distinct(handles)]
        if len(handles) and not demanded:
            handles = self._worth_writing(namespace, handles)
        if len(handles):
            self._ram.hold(handles)
            self._index.mark(handles, UNWRITTEN)
            self._index.unmark(handles, SKIPPED)
            self._wear.spend(len(handles) * namespace.stride)
            self.unwritten[namespace.tenant] += len(handles) * namespace.stride
            self.queue.put(namespace.tenant, (namespace, handles))
            self._disk.work.fire()

    def catch_up(self) -> None:
        """Starts to write what is only in RAM, as far as the disk has free room for it."""
        if self._catching_up:
            self._catching_up.cancel()
        self._catching_up = spawn_vital(self._catch_up())

    async def run(self) -> None:
        while True:
            self._leave_failed()
            if any(self.queue or not self.ledger.is_settled(bay) for bay in self._idle()):
                await self._write_batch()
            else:
                await self._disk.work.wait()

    def _idle(self) -> list[Bay]:
        return [bay for bay in self._disk.bays if bay.writable and not bay.busy]

    def _leave_failed(self) -> None:
        """A write only reads the arena, so its blocks need not wait for one that hangs."""
        for bay in [bay for bay in self._writing if bay.error]:
            for namespace, handles, _ in reversed(self._writing.pop(bay)):
                self.queue.put_back(namespace.tenant, (namespace, handles))
        while self.queue and not self._disk.writable:  # RAM carries on alone
            self._done(*self.queue.take())

    def _limit(self, namespace: Namespace) -> int:
        return self._disk.level.shares.limits[namespace.tenant]

    def _fits(self, namespace: Namespace) -> bool:
        drive = max(space.capacity for space in self._disk.spread.spaces)
        return namespace.stride <= min(drive, self._limit(namespace))

    def _worth_writing(self, namespace: Namespace, handles: Handles) -> Handles:
        settings, tenant = self._disk.settings, namespace.tenant
        if not settings.write_budget and settings.when_behind == "wait":
            return handles
        limit = (
            max(self.max_unwritten(tenant), namespace.stride)
            if settings.when_behind == "skip"
            else math.inf
        )
        # A block is of no use on disk without its parent.
        orphan = self._index.flags[self._index.parent[handles[0]]] & SKIPPED
        chance = 0.0 if orphan else self._ram.policies[tenant].chance(handles)
        count = self._wear.admit(
            chance, len(handles), namespace.stride, limit - self.unwritten[tenant], limit
        )
        self._index.mark(handles[count:], SKIPPED)
        return handles[:count]

    async def _write_batch(self) -> None:
        patience = time.monotonic() + _YIELD_SECONDS
        while self._disk.readers.pending and await self._changed.wait(patience):
            pass
        batch: dict[Bay, list[_Job]] = {bay: [] for bay in self._idle()}
        self._disk.spread.usable = [bay.number for bay in batch]
        for job in self._next_jobs() if batch else ():
            ((bay, _),) = self._disk.by_bay(job.target)
            batch[bay].append(job)
        writes = []
        for bay, jobs in batch.items():
            if jobs or not self.ledger.is_settled(bay):
                bay.busy, self._writing[bay] = True, jobs
                writes.append(spawn_vital(self._write_to(bay, jobs)))
        if writes:
            await asyncio.wait(writes, timeout=min(_PATIENCE_SECONDS, self._disk.settings.timeout))
        else:  # eviction needs another turn, or reads hold every block
            await asyncio.sleep(0.001)

    def _next_jobs(self) -> list[_Job]:
        jobs: list[_Job] = []
        # A batch evicts before it writes, so a small disk gets small batches and stays full.
        spread = self._disk.spread
        room = sum(min(_BATCH_BYTES, spread.spaces[at].capacity // 32) for at in spread.usable)
        job_bytes = min(
            room // len(spread.usable), _STRIPE_BYTES if spread.usable[1:] else _JOB_BYTES
        )
        blocks = min(_BATCH_BLOCKS, self._index.max_blocks // 4)  # a hung disk keeps its batch
        while self.queue and room > 0 and blocks > 0:
            namespace, handles = self.queue.take()
            if namespace.purged:
                self._done(namespace, handles)
                continue
            most = min(room, job_bytes, self._limit(namespace) // 32)
            count = min(len(handles), blocks, max(1, most // namespace.stride))
            if (target := self._disk.level.reserve(namespace, count)) is None:
                self.queue.put_back(namespace.tenant, (namespace, handles))
                break
            jobs.append(_Job(namespace, handles[:count], target))
            room, blocks = room - target.size, blocks - count
            if count < len(handles):
                self.queue.put_back(namespace.tenant, (namespace, handles[count:]))
            if self._disk.level.shares.reserved[namespace.tenant] >= self._limit(namespace) // 32:
                break
        return jobs

    async def _write_to(self, bay: Bay, jobs: list[_Job]) -> None:
        """Once the drive is marked failed, the jobs' handles are no longer this task's to use."""
        try:
            await self.ledger.settle(bay)
            if jobs and not bay.error:
                with self._meter.moving(sum(job.target.size for job in jobs)):
                    await self._write(bay, jobs)
        except Exception as error:
            bay.write_failed(error)
        if bay.error:
            bay.failed_write = [
                at for job in jobs for at in job.target.shifted(-bay.base).extents()
            ]
            for namespace, _, target in jobs:
                self.ledger.removed(namespace, target)
                self._disk.level.cancel(namespace, target)
            self._leave_failed()
        else:
            for namespace, handles, target in self._writing.pop(bay):
                if namespace.purged:
                    self.ledger.removed(namespace, target)
                self._disk.level.admit(namespace, handles, target)
                self._done(namespace, handles)
        bay.busy = False
        self._disk.work.fire()

    async def _write(self, bay: Bay, jobs: list[_Job]) -> None:
        # Wait for every write, even after an error: none may outlive its space.
        writes = [self._start(bay, job) for job in jobs]
        results = await asyncio.gather(*writes, return_exceptions=True)
        if not bay.error:
            for job, result in zip(jobs, results):
                if isinstance(result, BaseException):
                    raise result
                self._disk.checksums[job.handles] = result
            await self.ledger.commit(bay, jobs)

    def _start(self, bay: Bay, job: _Job) -> asyncio.Future[NDArray[np.uint64]]:
        arena, source = self._disk.arena, self._ram.places(job.namespace, job.handles)
        # Padding still has what the arena held before, of any tenant. It is cleared here and not
        # by the thread, which may run after a hung drive's blocks have been given up.
        zeros = bytes(job.namespace.stride - job.namespace.block_bytes)
        for *_, (start, length) in source.each() if zeros else ():
            arena[start + length - len(zeros) : start + length] = zeros
        checksums = self._disk.hasher(job.namespace, job.handles, arena, source)

        def write() -> NDArray[np.uint64]:
            bay.drive.write(arena, source, job.target.shifted(-bay.base))
            return checksums()

        return bay.writers.run(write)

    def _done(self, namespace: Namespace, handles: Handles) -> None:
        self.unwritten[namespace.tenant] -= len(handles) * namespace.stride
        self._index.unmark(handles, UNWRITTEN)
        self._ram.release(handles)

    async def _catch_up(self) -> None:
        for namespace in list(self._index.namespaces.values()):
            share, level = self.max_unwritten(namespace.tenant) // 4, self._disk.level
            step = max(1, share // namespace.stride)
            for keys in namespace.scan():
                for start in range(0, len(keys), step):
                    while self.unwritten[namespace.tenant] > share:
                        await self._changed.wait()
                    handles = namespace.find(keys[start : start + step])
                    handles = handles[~self._index.has(handles, ON_DISK | UNWRITTEN | SKIPPED)]
                    own = self._limit(namespace) - level.shares.used[namespace.tenant]
                    spaces = zip(self._disk.bays, self._disk.spread.spaces)
                    free = sum(space.free_bytes for bay, space in spaces if bay.writable)
                    room = min(own, free) - self.unwritten_bytes
                    self.save(namespace, handles[: max(0, room // namespace.stride)])
                await asyncio.sleep(0)
