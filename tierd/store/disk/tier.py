"""The disk tier as the store sees it: what is on its drives, and reads from them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, Places, Tier, checksum, namespace_seed, unique
from tierd.core.columns import column
from tierd.index.events import Change, Event, Events
from tierd.index.node import ON_DISK, Namespace, NodeIndex
from tierd.policy.lru import Lru
from tierd.runtime import metrics
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, pause
from tierd.runtime.workers import Workers
from tierd.settings.schema import DiskSettings
from tierd.store.disk.bay import Bay
from tierd.store.health import Health
from tierd.store.level import Level
from tierd.tiers.disk.files import PLACE_BITS
from tierd.tiers.disk.spread import Spread
from tierd.tiers.space import Space


class _Pools(NamedTuple):
    each: list[Workers]

    @property
    def pending(self) -> int:
        return sum(workers.pending for workers in self.each)


class DiskTier:
    arena: memoryview  # once opened

    def __init__(
        self,
        settings: DiskSettings,
        quotas: Sequence[int | None],
        index: NodeIndex,
        events: Events,
        changed: Signal,
    ) -> None:
        self.settings = settings
        paths = enumerate(settings.path or ())
        self.bays = [Bay(number, path, settings, self._sum_up) for number, path in paths]
        self.spread = Spread([Space(0, []) for _ in self.bays])
        self.level = Level(Tier.DISK, self.spread, Lru, quotas, index, events, changed)
        self.health = Health(Tier.DISK, changed)  # has an error while any drive has one
        self.checksums = column(np.uint64, index.length)
        self.meter = Meter("read", Tier.DISK, guess=1e9)
        self.readers = _Pools([bay.readers for bay in self.bays])
        self.writers = _Pools([bay.writers for bay in self.bays])
        self.work = Signal()  # for the writer
        self.opened = False
        # Hears of a read into the arena that is left to a hung drive.
        self.on_abandoned: Callable[[Places, asyncio.Future[Any]], None] = lambda *_: None
        # Apart from the readers: a drive would idle while they hash, since reads end in bunches.
        threads = min(16, max(2, len(self.bays) * settings.read_threads // 2))
        self._hashers = Workers("disk-hash", threads)
        self._readable = np.ones(len(self.bays), bool)
        self._index, self._events = index, events

    @property
    def writable(self) -> bool:
        """Whether any drive is."""
        return self.opened and any(bay.writable for bay in self.bays)

    @property
    def detail(self) -> str:
        def describe(bay: Bay) -> str:
            io = "" if not bay.opened else ", O_DIRECT" if bay.drive.files.direct else ", buffered"
            return f"{bay.path}{io}"

        return "; ".join(map(describe, self.bays))

    def loadable(self, handles: Handles) -> Mask:
        """Which blocks are on a drive that can be read."""
        found = self._index.has(handles, ON_DISK)
        if self.health.error:
            found &= self._readable[self.level.offsets(handles) >> PLACE_BITS]
        return found

    def by_bay(self, places: Places) -> Iterator[tuple[Bay, Mask | slice]]:
        numbers = places.offsets >> PLACE_BITS
        for number in (present := unique(numbers).tolist()):
            yield self.bays[number], numbers == number if len(present) > 1 else slice(None)

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        """Reads blocks that the caller holds into reserved RAM, and says which arrived intact.

        It ends those holds, and drops the damaged blocks.
        """
        intact, damaged = np.zeros((2, len(handles)), bool)
        source = self.level.places(namespace, handles)

        async def read_from(bay: Bay, mine: Mask | slice) -> None:
            if bay.readable:
                good = await self._read(bay, namespace, handles[mine], source[mine], target[mine])
                if good is not None:
                    intact[mine], damaged[mine] = good, ~good

        try:
            with self.meter.moving(target.size):
                reads = [read_from(*each) for each in self.by_bay(source)]
                await (reads[0] if len(reads) == 1 else asyncio.gather(*reads))
        finally:
            self.level.release(handles)
        if damaged.any():
            metrics.CORRUPT_BLOCKS.labels("disk").inc(int(damaged.sum()))
            self.level.drop(handles[damaged], "damaged")
        return intact

    async def drop_all_on(self, bay: Bay) -> None:
        """While nothing is written there. Blocks that are being read go once that has ended."""
        left = True
        while left:
            left = False
            for _, handles in self._blocks_on(bay):
                left |= bool(self.level.holds[handles].any())
                self.level.drop(handles, "damaged")
                await pause()
            await asyncio.sleep(0.05 * left)

    async def announce(self, bay: Bay) -> None:
        """Tells watchers and the fleet index whether the drive's blocks can be loaded."""
        for namespace, handles in self._blocks_on(bay) if self._events.watchers else ():
            if len(handles) and not namespace.purged:
                change, keys = (
                    Change.STORED if bay.readable else Change.REMOVED,
                    self._index.keys(handles),
                )
                self._events.publish(Event(change, namespace.id, Tier.DISK, keys))
            await pause()

    def _blocks_on(self, bay: Bay) -> Iterator[tuple[Namespace, Handles]]:
        for namespace, handles in self._index.scan(list(self._index.namespaces.values())):
            here = self.level.offsets(handles) >> PLACE_BITS == bay.number
            yield namespace, handles[here & self._index.has(handles, ON_DISK)]

    async def _read(
        self, bay: Bay, namespace: Namespace, handles: Handles, source: Places, target: Places
    ) -> Mask | None:
        """None if the drive hung or failed."""
        read = bay.readers.run(bay.drive.read, self.arena, source.shifted(-bay.base), target)
        if not await bay.answers(read):
            self.on_abandoned(target, read)
            return None
        if error := read.exception():
            if bay.opened:
                bay.fail(f"cannot read from {bay.path}: {error!r}", readable=False)
            return None
        sums = await self._hashers.run(self.hasher(namespace, handles, self.arena, target))
        intact: Mask = read.result() & (sums == self.checksums[handles])
        return intact

    def hasher(
        self, namespace: Namespace, handles: Handles, memory: memoryview, places: Places
    ) -> Callable[[], NDArray[np.uint64]]:
        """A job for a thread, which returns the checksums of blocks in `memory`."""
        seed, keys = namespace_seed(namespace.id, namespace.salt), self._index.keys(handles)
        return lambda: np.array(
            [checksum(seed, key, memory, block) for key, block in zip(keys, places.each())],
            np.uint64,
        )

    def _sum_up(self) -> None:
        self._readable[:] = [bay.readable for bay in self.bays]
        if errors := [bay.error for bay in self.bays if bay.error]:
            if working := len(self.bays) - len(errors):
                errors.append(f"{working} of {len(self.bays)} drives still work")
            self.health.fail("; ".join(errors), bool(self._readable.any()))
        else:
            self.health.recover()
        self.work.fire()
