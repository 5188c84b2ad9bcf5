"""The shared tier as the store sees it: asking what it has, and reads from it.

Other nodes write and evict there too, so this node keeps no index of it, and asks each time.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from tierd.core.blocks import Extent, Handles, Mask, NamespaceId, Places, Tier
from tierd.core.errors import StartError
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, answer_by, spawn, spawn_vital
from tierd.runtime.workers import Workers
from tierd.settings.schema import SharedSettings
from tierd.store.generations import Generations
from tierd.store.shared.link import Link
from tierd.store.shared.purges import SharedPurges
from tierd.store.shared.stamps import Stamps
from tierd.tiers.shared.objects import TRAILER_BYTES, Objects, views

_ASK_KEYS = 32
_ASKS_AT_ONCE = 8  # for one call
_MAX_ASKS = 512  # for all
_START_SECONDS = 2
_FIRST_PUT_SECONDS = 0.25
_STAMP_SECONDS = 5
_MAX_STAMP = 1 << 52  # in the year 2112; a later one is damage


class SharedTier:
    def __init__(
        self,
        settings: SharedSettings,
        generations: Generations,
        index: NodeIndex,
        arena: memoryview,
        changed: Signal,
    ) -> None:
        self.settings = settings
        self.link = Link(settings, changed)
        self.health = self.link.health
        self.purges = SharedPurges(self.link, generations, index, changed)
        self.stamps = Stamps(index)
        self.meter = Meter("read", Tier.SHARED, guess=0.5e9)
        self.hashers = Workers("shared-hash", 2)
        self.used_bytes = 0
        self.is_evicting = True  # or may be, since the newest stamp was last asked for
        self.arena = arena
        self._index = index
        self._stamp_asked_at = -math.inf

    async def start(self) -> None:
        """Learns of the purges that this node missed, but a hung mount does not hold it up."""
        for work in (self.link.watch, self.link.probe, self.purges.run, self._measure):
            spawn_vital(work())
        done, _ = await asyncio.wait([spawn(self._open())], timeout=_START_SECONDS)
        for task in done:
            if problem := task.result():
                raise problem

    async def find(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float, to_first_miss: bool = False
    ) -> Mask:
        """Which keys it has. No answer by the deadline, or after a silence, is a miss."""
        found, silence = np.zeros(len(keys), bool), self.settings.lookup_timeout
        if len(keys) and self._answers(silence):
            starts, progress = list(range(0, len(keys), _ASK_KEYS))[::-1], Signal()
            asking = spawn(self._ask(id, keys, starts, found, to_first_miss, progress))
            asking.add_done_callback(lambda _: progress.fire())
            while not asking.done():
                limit = min(deadline, time.monotonic() + silence)
                if not await progress.wait(limit) or time.monotonic() >= limit:
                    break
            starts.clear()
        return found.copy()

    async def ask_generation(self, id: NamespaceId, deadline: float) -> None:
        """Settles the namespace's generation, unless the backend is slow to tell it."""
        silence = min(self.settings.lookup_timeout, _FIRST_PUT_SECONDS)
        if self._answers(silence):
            deadline = min(deadline, time.monotonic() + silence)
            with suppress(OSError):
                await answer_by(self.purges.current([id]), deadline)

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        """Reads blocks into the arena, and says which arrived intact."""
        assert namespace.generation
        objects, keys = Objects(namespace.id, namespace.generation), self._index.keys(handles)
        blocks = target.each_payload(namespace.block_bytes)
        with self.meter.moving(target.size):
            parents = await asyncio.gather(*map(partial(self._read, objects), keys, blocks))
        # A get's keys need not be a chain, so the parent comes from the object.
        known = namespace.find([parent or b"" for parent in parents])
        self._index.link(handles[known != 0], known[known != 0])
        return np.array([parent is not None for parent in parents])

    def _answers(self, silence: float) -> bool:
        looks = self.link.calls["look"]
        return self.link.readable and len(looks) <= _MAX_ASKS and looks.longest <= silence

    async def _open(self) -> StartError | None:
        try:
            await self.link.open()
            await self.purges.refresh()
            await self._ask_newest_stamp()
        except StartError as error:
            self.health.fail(str(error), readable=False)  # in case the daemon has started
            return error
        except OSError:
            pass  # the tier is marked failed, and will be probed
        return None

    async def _measure(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self.link.readable:
                with suppress(OSError):
                    self.used_bytes = await self.link.call("look", self.link.backend.used_bytes())
                    await self._ask_newest_stamp()

    async def _ask_newest_stamp(self) -> None:
        """At the start and while it evicts, since this node's stamps must not lag behind others."""
        if self.is_evicting and time.monotonic() > self._stamp_asked_at + _STAMP_SECONDS:
            newest = await self.link.call("write", self.link.backend.newest_stamp())
            self.stamps.go_on_from(newest if newest < _MAX_STAMP else 0)
            self.is_evicting, self._stamp_asked_at = False, time.monotonic()

    async def _ask(
        self,
        id: NamespaceId,
        keys: Sequence[bytes],
        starts: list[int],
        found: Mask,
        to_first_miss: bool,
        progress: Signal,
    ) -> None:
        async def ask_in_turn(objects: Objects) -> None:
            with suppress(OSError):
                while starts:
                    part = slice(start := starts.pop(), start + _ASK_KEYS)
                    found[part] = await self.has(objects, keys[part])
                    if to_first_miss and not found[part].all():
                        starts.clear()
                    progress.fire()

        with suppress(OSError):
            if generation := (await self.purges.current([id]))[0]:
                askers = range(min(len(starts), _ASKS_AT_ONCE))
                await asyncio.gather(*(ask_in_turn(Objects(id, generation)) for _ in askers))

    async def has(self, objects: Objects, keys: Sequence[bytes]) -> Mask:
        """Raises OSError. A torn object does not count."""
        sizes = await self.link.call("look", self.link.backend.sizes(objects.names(keys)))
        whole: Mask = np.array(sizes, np.int64) >= objects.id.block_bytes + TRAILER_BYTES
        return whole

    async def _read(self, objects: Objects, key: bytes, block: list[Extent]) -> bytes | None:
        """The block's parent, or None for a miss."""
        backend, (name,), trailer = (
            self.link.backend,
            objects.names([key]),
            bytearray(TRAILER_BYTES),
        )
        buffers = [*views(self.arena, block), memoryview(trailer)]
        try:
            if not await self.link.call("read", backend.read(name, buffers)):
                return None
        except OSError:
            return None
        parent = await self.hashers.run(objects.parent, key, trailer, self.arena, block)
        if parent is None:
            metrics.CORRUPT_BLOCKS.labels("shared").inc()
            metrics.EVICTIONS.labels("shared", "damaged").inc()
            with suppress(OSError):  # so that the next lookup misses, and a put heals it
                await self.link.call("write", backend.delete(name))
        return parent
