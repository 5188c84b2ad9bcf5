"""Write-behind: one task that makes every change to the disk, in an order that survives a crash.

Old rows leave the catalog before their space is overwritten, and new rows enter it after their
bytes are synced. A block counts as on disk only after that.
"""

import asyncio
import time
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.blocks import Extent, Handles, Tier, distinct
from tierd.index.node import IN_RAM, ON_DISK, UNWRITTEN, Namespace, NodeIndex
from tierd.store.disk.ledger import Ledger
from tierd.store.disk.tier import DiskTier
from tierd.store.level import Level
from tierd.store.meter import Meter
from tierd.tasks import Signal, spawn
from tierd.tiers.checksum import namespace_seed
from tierd.tiers.disk.drive import DiskError
from tierd.tiers.places import Places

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
        self.unwritten_bytes = 0
        self.queue: deque[tuple[Namespace, Handles]] = deque()  # held in RAM until written
        self._disk = disk
        self._ram = ram
        self._index = index
        self._changed = changed
        self._meter = Meter("write", Tier.DISK, guess=1e9)
        self._failed_write: list[Extent] = []
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def settled(self) -> bool:
        """Whether the disk has every block and every removal."""
        return not self.unwritten_bytes and self.ledger.settled

    def save(self, namespace: Namespace, handles: Handles) -> None:
        """Queues those of the blocks that are only in RAM."""
        if not self._disk.writable or namespace.stride > self._disk.level.space.capacity:
            return
        needed = self._index.flags[handles] & (IN_RAM | ON_DISK | UNWRITTEN) == IN_RAM
        handles = handles[needed & distinct(handles)]
        if len(handles):
            self._ram.hold(handles)
            self._index.mark(handles, UNWRITTEN)
            self.unwritten_bytes += len(handles) * namespace.stride
            self.queue.append((namespace, handles))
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
                self._disk.level.cancel(job.target)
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
            namespace, handles = self.queue[0]
            if namespace.purged:
                self._done(*self.queue.popleft())
                continue
            count = min(len(handles), blocks, max(1, min(room, _JOB_BYTES) // namespace.stride))
            if (target := self._disk.level.reserve(namespace, count)) is None:
                break
            jobs.append(_Job(namespace, handles[:count], target))
            room, blocks = room - target.size, blocks - count
            if count < len(handles):
                self.queue[0] = namespace, handles[count:]
            else:
                self.queue.popleft()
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
        self.unwritten_bytes -= len(handles) * namespace.stride
        self._index.unmark(handles, UNWRITTEN)
        self._ram.release(handles)

    def _fail(self, error: str, readable: bool) -> None:
        self._disk.health.fail(error, readable)
        while self.queue:  # RAM carries on alone
            self._done(*self.queue.popleft())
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
        share = self._ram.space.capacity // 8
        for namespace in list(self._index.namespaces.values()):
            step = max(1, share // namespace.stride)
            for keys in namespace.scan():
                for start in range(0, len(keys), step):
                    while self.unwritten_bytes > share:
                        await self._changed.wait()
                    handles = namespace.find(keys[start : start + step])
                    handles = handles[~self._index.has(handles, ON_DISK | UNWRITTEN)]
                    room = self._disk.level.space.free_bytes - self.unwritten_bytes
                    self.save(namespace, handles[: max(0, room // namespace.stride)])
                await asyncio.sleep(0)
