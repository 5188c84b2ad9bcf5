"""Write-behind: one task that makes every change to the disk, in an order that survives a crash.

Old rows leave the catalog before their space is overwritten, and new rows enter it after their
bytes are synced. A block counts as on disk only after that.
"""

import asyncio
import math
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.blocks import Extent, Handles, Tier, distinct
from tierd.index.node import IN_RAM, ON_DISK, SKIPPED, UNWRITTEN, Namespace, NodeIndex
from tierd.store.disk.ledger import Ledger
from tierd.store.disk.tier import DiskTier
from tierd.store.disk.wear import Wear
from tierd.store.level import Level
from tierd.store.meter import Meter
from tierd.tasks import Signal, spawn
from tierd.tiers.checksum import namespace_seed
from tierd.tiers.disk.drive import DiskError
from tierd.tiers.places import Places
from tierd.turns import Turns

_BATCH_BYTES = 64 << 20
_BATCH_BLOCKS = 2048
_JOB_BYTES = 4 << 20
_YIELD_SECONDS = 0.05  # that a batch waits for reads to finish
_PROBE_SECONDS = 1.0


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
        self._failed_write: list[Extent] = []
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def unwritten_bytes(self) -> int:
        return sum(self.unwritten)

    @property
    def settled(self) -> bool:
        """Whether the disk has every block and every removal."""
        return not self.unwritten_bytes and self.ledger.settled

    def max_unwritten(self, tenant: int) -> int:
        """Unwritten blocks get half of RAM, so a flood cannot push out what is hot."""
        return self._ram.shares.assured[tenant] // 2

    def save(self, namespace: Namespace, handles: Handles, demanded: bool = False) -> None:
        """Queues those blocks that are only in RAM. Unless `demanded`, some may be skipped."""
        if not self._disk.writable or namespace.stride > self._limit(namespace):
            return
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
        self._catching_up = spawn(self._catch_up())

    async def run(self) -> None:
        while True:
            try:
                if self._disk.health.error:
                    await self._probe()
                elif self.settled:
                    await self._disk.work.wait()
                else:
                    await self._write_batch()
            except DiskError as error:
                self._fail(f"cannot write to {self._disk.settings.path}: {error}", readable=True)

    async def watch(self) -> None:
        """Marks the disk failed when a thread is stuck in it."""
        path, timeout = self._disk.settings.path, self._disk.settings.timeout
        while True:
            await asyncio.sleep(timeout / 10)
            if self._disk.is_stuck():
                self._fail(f"{path} has not answered for {timeout:g}s", readable=False)

    def _limit(self, namespace: Namespace) -> int:
        return self._disk.level.shares.limits[namespace.tenant]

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
        jobs = self._next_jobs()
        try:
            await self.ledger.remove_stale()
            if jobs:
                await self._write(jobs)
        except DiskError:
            self._failed_write = [extent for job in jobs for extent in job.target.extents()]
            for job in jobs:
                self._disk.level.cancel(job.namespace, job.target)
            raise
        finally:
            for job in jobs:
                self._done(job.namespace, job.handles)
        if self.queue and not jobs:  # eviction needs another turn, or reads hold every block
            await asyncio.sleep(0.001)

    def _next_jobs(self) -> list[_Job]:
        jobs: list[_Job] = []
        # A batch evicts before it writes, so a small disk gets small batches and stays full.
        room = min(_BATCH_BYTES, self._disk.level.space.capacity // 32)
        blocks = min(_BATCH_BLOCKS, self._index.max_blocks // 4)  # a hung disk keeps its batch
        while self.queue and room > 0 and blocks > 0:
            namespace, handles = self.queue.take()
            if namespace.purged:
                self._done(namespace, handles)
                continue
            most = min(room, _JOB_BYTES, self._limit(namespace) // 32)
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

    async def _write(self, jobs: list[_Job]) -> None:
        with self._meter.moving(sum(job.target.size for job in jobs)):
            # Wait for every write, even after an error: none may outlive its holds.
            results = await asyncio.gather(*map(self._start, jobs), return_exceptions=True)
            for job, result in zip(jobs, results):
                if isinstance(result, BaseException):
                    raise result
                self._disk.checksums[job.handles] = result
            await self.ledger.commit(jobs)
        for namespace, handles, target in jobs:
            if namespace.purged:
                self.ledger.removed(namespace, target)
            self._disk.level.admit(namespace, handles, target)

    def _start(self, job: _Job) -> asyncio.Future[NDArray[np.uint64]]:
        namespace, handles, target = job
        seed, keys = namespace_seed(namespace.id, namespace.salt), self._index.keys(handles)
        source = self._ram.places(namespace, handles)
        return self._disk.writers.run(self._disk.drive.write, seed, keys, source, target)

    def _done(self, namespace: Namespace, handles: Handles) -> None:
        self.unwritten[namespace.tenant] -= len(handles) * namespace.stride
        self._index.unmark(handles, UNWRITTEN)
        self._ram.release(handles)

    def _fail(self, error: str, readable: bool) -> None:
        self._disk.health.fail(error, readable)
        while self.queue:  # RAM carries on alone
            self._done(*self.queue.take())
        self._disk.work.fire()

    async def _probe(self) -> None:
        """Repeats the write that failed, as zeros. Nothing else has used that space since."""
        await asyncio.sleep(_PROBE_SECONDS)
        if not self._disk.is_stuck():
            await self.ledger.remove_stale()
            await self._disk.writers.run(self._disk.drive.probe, self._failed_write)
            self._failed_write = []
            self._disk.health.recover()
            self.catch_up()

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
                    room = min(own, level.space.free_bytes) - self.unwritten_bytes
                    self.save(namespace, handles[: max(0, room // namespace.stride)])
                await asyncio.sleep(0)
