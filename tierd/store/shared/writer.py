"""Write-behind to the shared tier.

Beside a working disk it holds nothing in RAM but the batch in flight, so it never makes a put wait.
What it cannot keep up with stays marked as owed, and is made up later from RAM or disk. With no
disk it is the only tier below, and holds blocks in RAM until they are written, as the disk does.
"""

import asyncio
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from tierd.core.blocks import Extent, Handles, Tier, distinct
from tierd.index.node import (
    ON_SHARED,
    OWED_TO_SHARED,
    QUEUED_FOR_SHARED,
    STORED,
    Namespace,
    NodeIndex,
)
from tierd.runtime import metrics
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal
from tierd.store.borrow import borrow
from tierd.store.disk.tier import DiskTier
from tierd.store.level import Level
from tierd.store.shared.tier import SharedTier
from tierd.tiers.shared.base import Object
from tierd.tiers.shared.objects import Objects

_BATCH_BYTES = 32 << 20
_BATCH_BLOCKS = 64
_TOUCH_KEYS = 256
_MAX_QUEUED = 65_536


class _Run(NamedTuple):
    namespace: Namespace
    handles: Handles  # retained
    held: bool  # in RAM, too


class SharedWriter:
    def __init__(
        self, shared: SharedTier, ram: Level, disk: DiskTier, index: NodeIndex, changed: Signal
    ) -> None:
        self.stamps = shared.stamps
        self.queue: deque[_Run] = deque()
        self.unwritten_bytes = 0
        self.held = Counter[int]()  # bytes of RAM, by tenant
        self._shared, self._link = shared, shared.link
        self._ram, self._disk, self._index, self._changed = ram, disk, index, changed
        self._meter = Meter("write", Tier.SHARED, guess=0.5e9)
        self._queued = 0
        self._max_queued = min(_MAX_QUEUED, index.max_blocks // 8)
        self._behind = self._catching_up = False
        self._work = Signal()

    @property
    def settled(self) -> bool:
        return not (self._queued or self._behind or self._catching_up)

    def takes(self, namespace: Namespace) -> bool:
        return namespace.stride <= self._shared.settings.size // 4

    def used(self, namespace: Namespace, chain: Handles, force: bool = False) -> None:
        if self._link.writable:
            self.stamps.used(namespace, chain, force)
            self._work.fire()

    def save(self, namespace: Namespace, chain: Handles) -> None:
        """Blocks that the backend turns out to have cost only a question."""
        chain = chain[self._index.has(chain, STORED)]
        if len(chain) and self.takes(namespace):
            chain = chain[distinct(chain)]
            self.stamps.stored(namespace, chain)
            self._index.unmark(chain, ON_SHARED)
            self._index.mark(chain, OWED_TO_SHARED)
            if not self._enqueue(namespace, chain):
                metrics.SHARED_DEFERRED.inc(len(chain))

    async def run(self) -> None:
        while True:
            if self._link.writable and (self.queue or self.stamps.touches):
                with suppress(OSError):  # the link has noted it
                    await self._touch()
                    while self.queue and not await self._write_next():
                        await asyncio.sleep(0)
            else:
                await self._work.wait(time.monotonic() + 0.1)

    async def catch_up(self) -> None:
        """Lets go of the queue while the tier is failed, and refills it from what is owed."""
        while True:
            await asyncio.sleep(0.1)
            while self.queue and not self._link.writable:
                metrics.SHARED_DEFERRED.inc(len(self.queue[0].handles))
                self._done(self.queue.popleft())
            if self._behind and self._link.writable:
                self._behind, self._catching_up = False, True
                for namespace in list(self._index.namespaces.values()):
                    await self._make_up(namespace)
                self._catching_up = False
                self._changed.fire()

    async def _make_up(self, namespace: Namespace) -> None:
        step = self._batch_blocks(namespace)
        for keys in namespace.scan():
            handles = namespace.find(keys)
            owed = self._index.keys(handles[self._index.has(handles, OWED_TO_SHARED)])
            for start in range(0, len(owed), step):
                while self._queued and self._link.writable:
                    await self._changed.wait()
                handles = namespace.find(owed[start : start + step])
                self._enqueue(namespace, handles[self._index.has(handles, STORED)])
            await asyncio.sleep(0)

    def _enqueue(self, namespace: Namespace, handles: Handles) -> bool:
        held = not self._disk.writable
        handles = handles[~self._index.has(handles, QUEUED_FOR_SHARED)]
        if not self._link.writable or (not held and self._queued > self._max_queued):
            self._behind = True
            return False
        if len(handles):
            self._index.mark(handles, QUEUED_FOR_SHARED)
            (self._ram.hold if held else self._index.retain)(handles)
            self.queue.append(run := _Run(namespace, handles, held))
            self._count(run, 1)
            self._work.fire()
        return True

    def _count(self, run: _Run, sign: int) -> None:
        size = sign * len(run.handles) * run.namespace.stride
        self._queued += sign * len(run.handles)
        self.unwritten_bytes += size
        self.held[run.namespace.tenant] += size * run.held

    def _done(self, run: _Run) -> None:
        owed = self._index.has(run.handles, OWED_TO_SHARED) & self._index.has(run.handles, STORED)
        self._behind |= bool(owed.any()) and not run.namespace.purged
        self._count(run, -1)
        self._index.unmark(run.handles, QUEUED_FOR_SHARED)
        (self._ram.release if run.held else self._index.release)(run.handles)
        self._changed.fire()

    def _batch_blocks(self, namespace: Namespace) -> int:
        size = min(
            _BATCH_BYTES,
            self._ram.shares.assured[namespace.tenant] // 8,
            self._shared.settings.size // 16,
        )
        return max(1, min(size // namespace.stride, _BATCH_BLOCKS, self._max_queued))

    async def _touch(self) -> None:
        if self.stamps.touches:
            namespace, keys, top = self.stamps.touches.popleft()
            if namespace.generation:
                names = Objects(namespace.id, namespace.generation).names(keys)
                stamps = list(zip(names, range(top, 0, -1)))
                for start in range(0, len(stamps), _TOUCH_KEYS):
                    await self._link.call(
                        "write", self._link.backend.touch(stamps[start : start + _TOUCH_KEYS])
                    )

    async def _write_next(self) -> bool:
        """False if the next batch had nothing left to write."""
        namespace, runs = self.queue[0].namespace, []
        room = self._batch_blocks(namespace)
        while room and self.queue and self.queue[0].namespace is namespace:
            run = self.queue.popleft()
            if len(run.handles) > room:
                self.queue.appendleft(run._replace(handles=run.handles[room:]))
            runs.append(run._replace(handles=run.handles[:room]))
            room -= len(runs[-1].handles)
        try:
            handles = np.concatenate([run.handles for run in runs])
            # Asking about blocks that have left this node would keep a backlog from ever ending.
            if not namespace.purged and len(handles := handles[self._index.has(handles, STORED)]):
                await self._write(namespace, handles)
                return True
            return False
        finally:
            for run in runs:
                self._done(run)

    async def _write(self, namespace: Namespace, handles: Handles) -> None:
        link, purges = self._link, self._shared.purges
        while not (generation := (await purges.current([namespace.id]))[0]):
            if not link.writable:
                return
            await self._changed.wait(time.monotonic() + 0.1)  # for a purge to be recorded
        objects = Objects(namespace.id, generation)
        there = await self._shared.has(objects, self._index.keys(handles))
        if there.any():
            names = objects.names(self._index.keys(handles[there]))
            await link.call(
                "write",
                link.backend.touch(list(zip(names, self.stamps.of[handles[there]].tolist()))),
            )
            self._written(handles[there])
        with ExitStack() as holds:
            handles = handles[~there]
            had, places = await borrow(
                self._ram, self._disk, self._index, namespace, handles, holds
            )
            if len(handles := handles[had]) and not namespace.purged:
                blocks = places.each_payload(namespace.block_bytes)
                with self._meter.moving(len(handles) * namespace.block_bytes):
                    await self._upload(namespace, objects, handles, blocks)
                self._written(handles)

    async def _upload(
        self, namespace: Namespace, objects: Objects, handles: Handles, blocks: list[list[Extent]]
    ) -> None:
        link, arena = self._link, self._shared.arena
        keys, parents = self._index.keys(handles), self._index.keys(self._index.parent[handles])
        buffers = await self._shared.hashers.run(
            lambda: [objects.buffers(*each, arena) for each in zip(keys, parents, blocks)]
        )
        names, stamps = objects.names(keys), self.stamps.of[handles].tolist()
        evicted = await link.call(
            "write", link.backend.write(list(map(Object, names, buffers, stamps)))
        )
        metrics.EVICTIONS.labels("shared", "full").inc(evicted)
        self._shared.is_evicting |= bool(evicted)
        if namespace.purged:  # meanwhile, so the purge may have missed these
            for name in names:
                await link.call("write", link.backend.delete(name))

    def _written(self, handles: Handles) -> None:
        self._index.unmark(handles, OWED_TO_SHARED)
        self._index.mark(handles, ON_SHARED)
