"""Write-behind to the shared tier.

Below a working disk it holds nothing in RAM but the batch in flight, so it never makes a put wait.
What it cannot keep up with stays marked as owed, and is written later from RAM or disk. When no
tier above it takes writes, it holds blocks in RAM until they are written, as the disk does.
"""

import asyncio
import math
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Extent, Handles, Mask, Tier, distinct, microseconds, some
from tierd.core.columns import column
from tierd.index.node import Holds, Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, wait_for_any
from tierd.runtime.workers import Workers
from tierd.tiers.base import Locations
from tierd.tiers.hierarchy import Hierarchy
from tierd.tiers.shared.base import Object
from tierd.tiers.shared.link import Link
from tierd.tiers.shared.objects import Objects, Outgoing
from tierd.tiers.shared.purges import SharedPurges
from tierd.v1 import wire

_FRESH = 5_000_000  # A chain is not stamped again within this many microseconds.
_MAX_TOUCHES = 64  # At most this many chains wait for new stamps, which are only hints.
_BATCH_BYTES = 32 << 20
_BATCH_BLOCKS = 64
_ROOM_BYTES = _BATCH_BYTES + (64 << 10)
_TOUCH_KEYS = 256
_MAX_QUEUED = 65_536
_SLACK_SECONDS = 3  # Times of last use can be this much too early after a restart.
_UNKNOWN_SECONDS = 3600  # Without a state file, the blocks of the last hour of use may be owed.


class Stamps:
    """The order in which the shared tier evicts: chains by last use, and each from its tail.

    Every node stamps what it writes and uses, a microsecond lower for each block down the chain. A
    stamp is the time, but never less than an earlier one. Otherwise a node whose clock has gone
    back would evict its new blocks first.
    """

    def __init__(self, index: NodeIndex) -> None:
        self.of = column(np.int64, index.length)
        self.touches: deque[tuple[Namespace, list[bytes], int]] = deque(maxlen=_MAX_TOUCHES)
        self._index = index
        self.may_be_behind = True  # It is set until the backend has told its newest stamp.
        self._origin = 0  # This is how far the stamps' clock is ahead of the monotonic one.

    def go_on_from(self, stamp: int) -> int:
        """Moves the stamps' clock up to `stamp` if it is behind. Returns the clock."""
        steady = time.monotonic_ns() // 1000
        self._origin = max(self._origin, stamp - steady)
        return self._origin + steady

    def stored(self, namespace: Namespace, chain: Handles, in_flight: bool) -> None:
        """Stamps new blocks. A chain that grows is in use, so its head gets a new stamp too."""
        top = self.go_on_from(microseconds())
        if parent := int(self._index.parent[chain[0]]):
            if self.of[parent] < top - _FRESH:
                self.used(namespace, self._path_to(parent), force=True)
            top = int(self.of[parent]) - 1
        self.of[chain] = top - np.arange(len(chain))
        if in_flight:  # That upload may carry an older stamp.
            self.touches.append((namespace, self._index.keys(chain), top))

    def used(self, namespace: Namespace, chain: Handles, force: bool = False) -> None:
        now = self.go_on_from(microseconds())
        if len(chain) and (force or self.of[chain[-1]] < now - _FRESH):
            self.of[chain] = now - np.arange(len(chain))
            self.touches.append((namespace, self._index.keys(chain), now))

    def resumed(self, handles: Handles, last_uses: NDArray[np.float64]) -> None:
        """Stamps blocks with their last uses. These stamps are negative, and only for an upload.

        An object that is there already may have a later stamp from another node, and keeps it.
        """
        self.of[handles] = -np.maximum(1, last_uses * 1e6 - np.arange(len(handles)))

    def _path_to(self, block: int) -> Handles:
        parent_of, path = self._index.parent.data, [block]
        while (block := parent_of[block]) and len(path) < wire.MAX_KEYS:
            path.append(block)
        return np.array(path[::-1], np.int64)


class _Run(NamedTuple):
    """Blocks of one namespace that were queued together, and what holds them meanwhile."""

    namespace: Namespace
    handles: Handles
    holder: Holds  # This is RAM if their bytes are held there, and otherwise the index.
    tenant: int  # This is the tenant's number when they were queued.


class SharedWriter:
    """Queues blocks, asks the backend which of them it lacks, and uploads those in batches."""

    def __init__(
        self,
        link: Link,
        purges: SharedPurges,
        locations: Locations,
        hashers: Workers,
        tiers: Hierarchy,
        index: NodeIndex,
    ) -> None:
        self.stamps = Stamps(index)
        self.queue: deque[_Run] = deque()
        self.owed: Mask = index.new_column(bool)  # These are yet to be written, queued or not.
        self.is_queued: Mask = column(bool, index.length)
        self.unwritten_bytes = 0
        self.ram_held = Counter[int]()
        self.wrote = Signal()
        self._link, self._health, self._purges = link, link.health, purges
        self._locations, self._hashers = locations, hashers
        self._tiers, self._ram, self._index = tiers, tiers.ram, index
        self._meter = Meter("write", Tier.SHARED, guess=0.5e9)
        self._queued = 0
        self._room = memoryview(b"")  # It has the ciphertext of the one batch that is in flight.
        self._max_queued = min(_MAX_QUEUED, index.max_blocks // 8)
        self._behind = self._catching_up = False
        self._settled_at = time.time()
        self._work = Signal()

    @property
    def owed_since(self) -> float:
        return time.time() if self.is_settled else self._settled_at

    @property
    def is_settled(self) -> bool:
        return not (self._queued or self._behind or self._catching_up)

    @property
    def _is_first(self) -> bool:
        """Whether no tier above takes writes, so that blocks must stay in RAM until uploaded."""
        return bool((first := self._tiers.first_writable) and first.health is self._health)

    def used(self, namespace: Namespace, chain: Handles) -> None:
        if self._health.writable:
            # A chain that comes from another node has no stamps here that could say it is fresh.
            self.stamps.used(namespace, chain, force=not self._index.copies[chain[-1]])
            self._work.fire()

    def save(self, namespace: Namespace, chain: Handles) -> None:
        """Queues the blocks. Those that the backend turns out to have are not uploaded again."""
        chain = chain[self._index.is_stored(chain)]
        if len(chain) and self._fits(namespace):
            chain = chain[distinct(chain)]
            self.stamps.stored(namespace, chain, in_flight=some(self.is_queued[chain]))
            self._owe(namespace, chain)

    def copy(self, namespace: Namespace, handles: Handles) -> None:
        """Like `save`, for distinct blocks of this node, which get the stamps of their last use.

        They go to the front of the queue, however long it is, so that puts cannot hold up a drain.
        """
        if self._fits(namespace):
            self.stamps.resumed(handles, self._tiers.last_uses(handles))
            self._owe(namespace, handles, urgent=True)

    def rewrite(self, namespace: Namespace, handles: Handles) -> None:
        """Uploads blocks that are about to enter RAM, because they were found under an old key.

        It is only worth a little RAM, so it skips blocks sooner than it would delay a call.
        """
        room = self._ram.shares.max_unwritten(namespace.tenant) // 2
        room -= self.ram_held[namespace.tenant]
        handles = handles[: max(0, room // namespace.stride)] if self._is_first else handles
        if len(handles) and self._fits(namespace):
            self._settled_at, self.owed[handles] = self.owed_since, True
            self._enqueue(namespace, handles)

    async def resume(self, owed_since: float | None) -> None:
        """Owes this node's blocks that were used since then. `catch_up` asks which are missing."""
        index, now, batches = self._index, time.time(), []
        for namespace, handles in index.scan(list(index.namespaces.values())):
            if self._fits(namespace) and len(handles):
                self.stamps.resumed(handles, used := self._tiers.last_uses(handles))
                batches.append((handles, used.max()))
            await asyncio.sleep(0)
        if owed_since is None:
            owed_since = max((newest for _, newest in batches), default=now) - _UNKNOWN_SECONDS
        since = (owed_since - _SLACK_SECONDS) * 1e6
        for handles in (handles for handles, newest in batches if newest * 1e6 >= since):
            owed = handles[(-self.stamps.of[handles] >= since) & index.is_stored(handles)]
            self.owed[owed], self._behind, self._settled_at = True, True, owed_since
            await asyncio.sleep(0)

    async def run(self) -> None:
        while True:
            if self._health.writable and (self.queue or self.stamps.touches):
                with suppress(OSError):  # The link has marked the tier failed.
                    await self._touch()
                    while self.queue and not await self._write_next():
                        await asyncio.sleep(0)
            else:
                await self._work.wait(time.monotonic() + 0.1)

    async def catch_up(self) -> None:
        """Lets go of the queue while the tier is failed, and refills it from what is owed."""
        while True:
            await asyncio.sleep(0.1)
            while self.queue and not self._health.writable:
                metrics.SHARED_DEFERRED.inc(len(self.queue[0].handles))
                self._done(self.queue.popleft())
            if self._behind and self._health.writable:
                self._behind, self._catching_up = False, True
                for namespace in list(self._index.namespaces.values()):
                    await self._queue_owed(namespace)
                self._catching_up = False
                self.wrote.fire()

    async def _queue_owed(self, namespace: Namespace) -> None:
        step = self._batch_blocks(namespace)
        for keys in namespace.scan():
            handles = namespace.find(keys)
            owed = self._index.keys(handles[self.owed[handles] & ~self.is_queued[handles]])
            for start in range(0, len(owed), step):
                while self._queued and self._health.writable:
                    await wait_for_any(math.inf, self.wrote, self._health.changed)
                handles = namespace.find(owed[start : start + step])
                handles = handles[self.owed[handles]]  # Some may have been written meanwhile.
                self._enqueue(namespace, handles[self._index.is_stored(handles)])
            await asyncio.sleep(0)

    def _fits(self, namespace: Namespace) -> bool:
        return namespace.stride <= self._link.settings.size // 4

    def _owe(self, namespace: Namespace, handles: Handles, urgent: bool = False) -> None:
        self._settled_at = self.owed_since
        self._locations[handles], self.owed[handles] = 0, True
        if not self._enqueue(namespace, handles, urgent):
            metrics.SHARED_DEFERRED.inc(len(handles))

    def _enqueue(self, namespace: Namespace, handles: Handles, urgent: bool = False) -> bool:
        is_first, handles = self._is_first, handles[~self.is_queued[handles]]
        has_room = is_first or urgent or self._queued <= self._max_queued
        if not (self._health.writable and has_room):
            self._behind = True
            return False
        if len(handles):
            self.is_queued[handles] = True
            run = _Run(namespace, handles, self._ram if is_first else self._index, namespace.tenant)
            self.queue.insert(0 if urgent else len(self.queue), run)
            run.holder.hold(handles)
            self._count(run, 1)
            self._work.fire()
        return True

    def _count(self, run: _Run, sign: int) -> None:
        size = sign * len(run.handles) * run.namespace.stride
        self._queued += sign * len(run.handles)
        self.unwritten_bytes += size
        self.ram_held[run.tenant] += size * (run.holder is self._ram)

    def _done(self, run: _Run) -> None:
        owed = self.owed[run.handles] & self._index.is_stored(run.handles)
        self._behind |= bool(owed.any()) and not run.namespace.purged
        self._count(run, -1)
        self.is_queued[run.handles] = False
        run.holder.release(run.handles)
        self.wrote.fire()

    def _batch_blocks(self, namespace: Namespace) -> int:
        in_ram = self._ram.shares.assured[namespace.tenant] // 8
        size = min(_BATCH_BYTES, in_ram, self._link.settings.size // 16)
        return max(1, min(size // namespace.stride, _BATCH_BLOCKS, self._max_queued))

    async def _touch(self) -> None:
        if self.stamps.touches:
            namespace, keys, top = self.stamps.touches.popleft()
            if namespace.generation:
                names = (
                    self._link.namings[0].objects(namespace.id, namespace.generation).names(keys)
                )
                stamps = list(zip(names, range(top, 0, -1)))
                for start in range(0, len(stamps), _TOUCH_KEYS):
                    batch = stamps[start : start + _TOUCH_KEYS]
                    await self._link.call("write", self._link.backend.touch(batch))

    async def _write_next(self) -> bool:
        """Writes one batch from the queue. Returns False if none of its blocks was left."""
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
            if not namespace.purged and len(handles := handles[self._index.is_stored(handles)]):
                await self._write(namespace, handles)
                return True
            return False
        finally:
            for run in runs:
                self._done(run)

    async def _write(self, namespace: Namespace, handles: Handles) -> None:
        link, purges = self._link, self._purges
        while not (generation := (await purges.current([namespace.id]))[0]):
            if not self._health.writable:
                return
            await purges.progress.wait(time.monotonic() + 0.1)  # A purge has yet to be recorded.
        objects = link.namings[0].objects(namespace.id, generation)
        there = await link.has(objects, self._index.keys(handles))
        if there.any():
            names = objects.names(self._index.keys(handles[there]))
            stamps = zip(names, self.stamps.of[handles[there]].tolist())
            if fresh := [(name, stamp) for name, stamp in stamps if stamp > 0]:
                await link.call("write", link.backend.touch(fresh))
            self._written(handles[there])
        with ExitStack() as holds:
            handles = handles[~there]
            had, places = await self._tiers.borrow(namespace, handles, holds)
            if len(handles := handles[had]) and not namespace.purged:
                blocks = places.each_payload(namespace.block_bytes)
                with self._meter.moving(len(handles) * namespace.block_bytes):
                    await self._upload(namespace, objects, handles, blocks)
                self._written(handles)

    async def _upload(
        self, namespace: Namespace, objects: Objects, handles: Handles, blocks: list[list[Extent]]
    ) -> None:
        link, arena = self._link, self._ram.arena.view
        keys, parents = self._index.keys(handles), self._index.keys(self._index.parent[handles])
        room, outgoing = self._room, list(map(Outgoing, keys, parents, blocks))
        if len(room) < (size := objects.room_for(len(keys))):
            room = np.empty(max(size, _ROOM_BYTES), np.uint8).data
            self._room = room if size <= _ROOM_BYTES else self._room
        buffers = await self._hashers.run(objects.build, outgoing, arena, room)
        names, stamps = objects.names(keys), abs(self.stamps.of[handles]).tolist()
        batch = list(map(Object, names, buffers, stamps))
        evicted = await link.call("write", link.backend.write(batch))
        metrics.EVICTIONS.labels("shared", "full").inc(evicted)
        self.stamps.may_be_behind |= bool(evicted)
        if namespace.purged:  # The purge came during the upload, and may have missed these.
            for name in names:
                await link.call("write", link.backend.delete(name))

    def _written(self, handles: Handles) -> None:
        self._locations[handles], self.owed[handles] = 1, False
