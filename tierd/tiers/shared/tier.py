"""The shared tier as the store sees it: asking what it has, and reads from it.

Other nodes write and evict there too, so this node keeps no index of it, and asks each time.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import numpy as np

from tierd.core.blocks import Extent, Handles, Mask, NamespaceId, Places, Tier
from tierd.core.errors import StartError
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime import metrics
from tierd.runtime.keyring import Keyring
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, spawn, spawn_vital
from tierd.runtime.workers import Workers
from tierd.settings.schema import SharedSettings
from tierd.tiers.base import Locations, RemoteTier, TierStatus, WritableTier
from tierd.tiers.hierarchy import Hierarchy
from tierd.tiers.shared.census import Census
from tierd.tiers.shared.link import Link
from tierd.tiers.shared.objects import Objects, views
from tierd.tiers.shared.purges import SharedPurges
from tierd.tiers.shared.writer import SharedWriter

_ASK_KEYS = 32
_ASKS_AT_ONCE = 8  # One call asks this many questions at once.
_START_SECONDS = 2
_STAMP_SECONDS = 5
_MAX_STAMP = 1 << 52  # That is in the year 2112. A later stamp must be damage.


class SharedTier(RemoteTier, WritableTier):
    """One object for each block, in a `Backend` that all nodes use.

    A block's location is the place, counted from 1, of the naming under which it was found.
    """

    name, title = Tier.SHARED, "shared tier"
    purges: SharedPurges

    def __init__(
        self,
        settings: SharedSettings,
        tiers: Hierarchy,
        index: NodeIndex,
        log: PurgeLog,
        keyring: Keyring,
    ) -> None:
        super().__init__(index)
        self._link = link = Link(settings, keyring, log)
        self._census = Census(link)
        self._tiers, self._index, self._arena = tiers, index, tiers.ram.arena.view
        self._hashers = Workers("shared-hash", 2)
        self._used_bytes, self._stamp_asked_at = 0, -math.inf
        self.health, self.meter = link.health, Meter("read", Tier.SHARED, guess=0.5e9)
        self.purges = SharedPurges(link, log, index)
        self._writer = SharedWriter(link, self.purges, self.locations, self._hashers, tiers, index)
        self.ram_held, self.wrote = self._writer.ram_held, self._writer.wrote
        metrics.QUEUE_DEPTH.labels("shared_read").set_function(link.calls["read"].__len__)
        metrics.QUEUE_DEPTH.labels("shared_write").set_function(self._writer.queue.__len__)

    async def start(self) -> None:
        """Learns of the purges that this node missed, but a hung mount does not hold it up."""
        for work in (self._link.watch, self._link.probe, self.purges.run, self._measure):
            spawn_vital(work())
        done, _ = await asyncio.wait([spawn(self._open())], timeout=_START_SECONDS)
        for task in done:
            if problem := task.result():
                raise problem
        spawn_vital(self._writer.run())
        spawn_vital(self._writer.catch_up())
        if self._link.keyring.keys:
            spawn_vital(self._census.run())

    async def find(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float, to_first_miss: bool = False
    ) -> Locations:
        return await self._find(
            id, keys, deadline, self._link.settings.lookup_timeout, to_first_miss
        )

    async def find_patiently(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float
    ) -> Locations:
        return await self._find(id, keys, deadline, math.inf, False)

    async def _find(
        self,
        id: NamespaceId,
        keys: Sequence[bytes],
        deadline: float,
        silence: float,
        to_first_miss: bool,
    ) -> Locations:
        """Keeps asking for as long as some answer comes within each `silence`, in seconds."""
        found = np.zeros(len(keys), np.uint32)
        starts, progress = list(range(0, len(keys), _ASK_KEYS))[::-1], Signal()

        async def ask_in_turn(choices: list[Objects]) -> None:
            with suppress(OSError):
                while starts:
                    part = slice(start := starts.pop(), start + _ASK_KEYS)
                    for location, objects in enumerate(choices, start=1):
                        if (missing := found[part] == 0).any():
                            there = await self._link.has(objects, [*compress(keys[part], missing)])
                            found[part][missing] = there * location
                            progress.fire()
                    if to_first_miss and not found[part].all():
                        starts.clear()

        async def ask() -> None:
            with suppress(OSError):
                if generation := (await self.purges.current([id]))[0]:
                    askers = range(min(len(starts), _ASKS_AT_ONCE))
                    choices = [each.objects(id, generation) for each in self._link.namings]
                    await asyncio.gather(*(ask_in_turn(choices) for _ in askers))

        if starts and self._link.answers_within(silence):
            asking = spawn(ask())
            asking.add_done_callback(lambda _: progress.fire())
            while not asking.done():
                limit = min(deadline, time.monotonic() + silence)
                if not await progress.wait(limit) or time.monotonic() >= limit:
                    break
            starts.clear()
        return found.copy()  # Late answers may still change the original.

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        assert namespace.generation
        namings, places = self._link.namings, np.maximum(self.locations[handles], 1) - 1
        choices = [each.objects(namespace.id, namespace.generation) for each in namings]
        objects, keys = [choices[at] for at in places.tolist()], self._index.keys(handles)
        blocks = target.each_payload(namespace.block_bytes)
        with self.meter.moving(target.size):
            parents = await asyncio.gather(*map(self._read, objects, keys, blocks))
        # A get's keys need not be a chain, so the parent comes from the object.
        known = namespace.find([parent or b"" for parent in parents])
        self._index.link(handles[known != 0], known[known != 0])
        intact = np.array([parent is not None for parent in parents])
        if namings[0].is_encrypted:  # The old objects stay for other nodes, until they are evicted.
            self._writer.rewrite(namespace, handles[intact & (places > 0)])
        return intact

    def used(self, namespace: Namespace, chain: Handles) -> None:
        self._writer.used(namespace, chain)

    def save(self, namespace: Namespace, chain: Handles, demanded: bool = False) -> None:
        self._writer.save(namespace, chain)

    def copy(self, namespace: Namespace, handles: Handles) -> None:
        self._writer.copy(namespace, handles)

    def forgo(self, handles: Handles) -> None:
        self._writer.owed[handles[~self.is_writing(handles)]] = False

    def is_writing(self, handles: Handles) -> Mask:
        return self._writer.is_queued[handles]

    def owes(self, handles: Handles) -> Mask:
        return self._writer.owed[handles]

    def is_safe(self, handles: Handles) -> Mask:
        return np.logical_and(self.has(handles), self.health.writable)

    @property
    def is_settled(self) -> bool:
        return self._writer.is_settled

    @property
    def makes_puts_wait(self) -> bool:
        """Below another tier it holds RAM only for older uploads, so it does as that tier does."""
        first = self._tiers.first_writable
        return first is None or first is self or first.makes_puts_wait

    @property
    def owed_since(self) -> float:
        return self._writer.owed_since

    async def resume(self, owed_since: float | None) -> None:
        await self._writer.resume(owed_since)

    def status(self) -> TierStatus:
        return TierStatus(
            capacity_bytes=self._link.settings.size,
            used_bytes=self._used_bytes,
            unwritten_bytes=self._writer.unwritten_bytes,
            error=self.health.error,
            detail=self._link.name + self._census.note,
            key_id=self._link.keyring.current_id,
            old_blocks=self._census.old,
            unreadable_blocks=self._census.unreadable,
        )

    async def _open(self) -> StartError | None:
        try:
            await self._link.open()
            await self.purges.refresh()
            await self._ask_newest_stamp()
        except StartError as error:
            self.health.fail(str(error), readable=False)  # The daemon may have started meanwhile.
            return error
        except OSError:
            pass  # The tier is marked failed, and will be probed.
        return None

    async def _measure(self) -> None:
        link = self._link
        while True:
            await asyncio.sleep(1)
            if self.health.readable:
                with suppress(OSError):
                    self._used_bytes = await link.call("look", link.backend.used_bytes())
                    await self._ask_newest_stamp()

    async def _ask_newest_stamp(self) -> None:
        """Asks at the start and while it evicts: this node's stamps must not lag behind others'."""
        stamps = self._writer.stamps
        if stamps.may_be_behind and time.monotonic() > self._stamp_asked_at + _STAMP_SECONDS:
            newest = await self._link.call("write", self._link.backend.newest_stamp())
            stamps.go_on_from(newest if newest < _MAX_STAMP else 0)
            stamps.may_be_behind, self._stamp_asked_at = False, time.monotonic()

    async def _read(self, objects: Objects, key: bytes, block: list[Extent]) -> bytes | None:
        """Reads one block into the arena. Returns its parent's key, or None for a miss."""
        backend, trailer = self._link.backend, bytearray(objects.trailer_bytes)
        (name,) = objects.names([key])
        buffers = [*views(self._arena, block), memoryview(trailer)]
        try:
            if not await self._link.call("read", backend.read(name, buffers)):
                return None
        except OSError:
            return None
        parent = await self._hashers.run(objects.parent, key, trailer, self._arena, block)
        if parent is None:
            metrics.CORRUPT_BLOCKS.labels("shared").inc()
            metrics.EVICTIONS.labels("shared", "damaged").inc()
            with suppress(OSError):  # Then the next lookup misses, and a put writes it again.
                await self._link.call("write", backend.delete(name))
        return parent
