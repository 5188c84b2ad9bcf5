"""The RAM tier. Every put lands here, and every get is served from here."""

import asyncio
import ctypes
import errno
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tierd.core.blocks import PAGE, Tier
from tierd.core.columns import column
from tierd.core.errors import StartError
from tierd.core.units import format_size
from tierd.index.events import Events
from tierd.index.node import NodeIndex
from tierd.policy import POLICIES
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import spawn_vital
from tierd.runtime.workers import Workers
from tierd.settings.schema import RamSettings
from tierd.tiers.ram.holds import Pins, PrefetchHolds, keep_expiring
from tierd.tiers.residency import Residency, Space

_READY_BYTES = 4 << 30  # Waiting for all of a large arena's pages would take a quarter of an hour.
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


class Arena:
    """RAM's bytes: one private mapping, on huge pages where the kernel offers them."""

    def __init__(self, size: int) -> None:
        self.size = size // PAGE * PAGE
        try:
            memory = mmap.mmap(-1, self.size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise StartError(f"cannot map {format_size(size)} for ram.size: {error}") from None
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP):
            with suppress(OSError):  # It is only advice.
                memory.madvise(advice)
        base = np.frombuffer(memory, np.uint8).ctypes.data
        skip = -base % _HUGE_PAGE
        self.address = base + skip
        self.view = memoryview(memory)[skip : skip + self.size]

    def fault(self, start: int, stop: int) -> None:
        """Backs a range with pages and leaves its bytes alone. A first touch is 10 times slower."""
        # In small steps: each holds a lock that any thread needs to map or unmap memory.
        for at in range(start, min(stop, self.size), _HUGE_PAGE):
            length = ctypes.c_size_t(min(_HUGE_PAGE, self.size - at))
            failed = _libc.madvise(ctypes.c_void_p(self.address + at), length, _MADV_POPULATE_WRITE)
            # Before Linux 5.14 the advice is unknown, and pages arrive on first use instead.
            if failed and (code := ctypes.get_errno()) != errno.EINVAL:
                raise OSError(code, os.strerror(code))


class RamTier(Residency):
    """The arena, the blocks in it, and the pins and prefetches that hold them."""

    def __init__(
        self, settings: RamSettings, quotas: Sequence[int | None], index: NodeIndex, events: Events
    ) -> None:
        self.arena = Arena(settings.size)
        space = Space(self.arena.size, [(0, self.arena.size)])
        super().__init__(Tier.RAM, space, POLICIES[settings.policy], quotas, index, events)
        self.reads = Meter("read", Tier.RAM, guess=8e9)
        self.writes = Meter("write", Tier.RAM, guess=8e9)
        self.origin = column(np.uint8, index.length)  # The tier credited with a block's next get.
        self.pins = Pins(self, index, settings.pin_percent)
        self.prefetches = PrefetchHolds(self, index, settings.hold)

    def start(self) -> asyncio.Future[None]:
        """Backs the arena with pages. The future ends once there are enough to start serving."""
        spawn_vital(keep_expiring(self.pins, self.prefetches))
        faulter = Workers("fault", 1)
        ready = faulter.run(self.arena.fault, 0, _READY_BYTES)
        faulter.run(self.arena.fault, _READY_BYTES, self.arena.size)
        return ready
