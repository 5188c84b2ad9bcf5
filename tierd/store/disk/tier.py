"""The disk tier as the store sees it: what is on it, and reads from it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tierd import metrics
from tierd.blocks import Handles, Mask, Tier
from tierd.columns import column
from tierd.index.events import Events
from tierd.index.node import ON_DISK, Namespace, NodeIndex
from tierd.policy.lru import Lru
from tierd.settings.schema import DiskSettings
from tierd.store.health import Health
from tierd.store.level import Level
from tierd.store.meter import Meter
from tierd.tasks import Signal
from tierd.tiers.checksum import namespace_seed
from tierd.tiers.disk.drive import Drive
from tierd.tiers.places import Places
from tierd.tiers.space import Space
from tierd.workers import Workers


class DiskTier:
    drive: Drive  # once opened

    def __init__(
        self,
        settings: DiskSettings,
        quotas: Sequence[int | None],
        index: NodeIndex,
        events: Events,
        changed: Signal,
    ) -> None:
        self.settings = settings
        self.level = Level(Tier.DISK, Space(0, []), Lru, quotas, index, events, changed)
        self.health = Health(Tier.DISK, changed)
        self.checksums = column(np.uint64, index.length)
        self.meter = Meter("read", Tier.DISK, guess=1e9)
        self.readers = Workers("disk-read", settings.read_threads)
        # Apart from the readers: the disk would idle while they hash, since reads end in bunches.
        self._hashers = Workers("disk-hash", max(2, settings.read_threads // 2))
        self.writers = Workers("disk-write", 4)
        self.work = Signal()  # for the writer
        self.opened = False
        self._index = index

    @property
    def writable(self) -> bool:
        return self.opened and not self.health.error

    @property
    def detail(self) -> str:
        io = "" if not self.opened else ", O_DIRECT" if self.drive.files.direct else ", buffered"
        return f"{self.settings.path}{io}"

    @property
    def folders(self) -> list[Path]:
        """Those that this daemon has locked."""
        return [self.drive.path] if self.opened else []

    def loadable(self, handles: Handles) -> Mask:
        """Which blocks are on a disk that can be read."""
        return self._index.has(handles, ON_DISK * self.health.readable)

    def is_stuck(self) -> bool:
        return max(self.readers.longest_job(), self.writers.longest_job()) > self.settings.timeout

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        """Reads blocks that the caller holds into the arena, and says which arrived intact.

        It ends those holds, and drops the damaged blocks.
        """
        try:
            with self.meter.moving(target.size):
                source = self.level.places(namespace, handles)
                intact = await self.readers.run(self.drive.read, source, target)
                seed, keys = namespace_seed(namespace.id, namespace.salt), self._index.keys(handles)
                sums = await self._hashers.run(self.drive.checksums, seed, keys, target)
                intact &= sums == self.checksums[handles]
        finally:
            self.level.release(handles)
        if not intact.all():
            metrics.CORRUPT_BLOCKS.labels("disk").inc(int((~intact).sum()))
            self.level.drop(handles[~intact], "damaged")
        return intact
