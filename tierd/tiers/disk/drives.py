"""The drives as the event loop sees them: their threads, health and free space, and reads."""

import asyncio
import errno
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tierd.core.blocks import Extent, Handles, Mask, Places, Tier, unique
from tierd.core.columns import column
from tierd.index.events import Events
from tierd.index.node import Namespace, NodeIndex
from tierd.policy import POLICIES
from tierd.runtime import metrics
from tierd.runtime.health import Health
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, pause, wait_for_any
from tierd.runtime.workers import Workers
from tierd.settings.schema import DiskSettings
from tierd.tiers.disk.catalog import PLACE_BITS
from tierd.tiers.disk.drive import Blocks, Checks, Codec, Drive, Gone
from tierd.tiers.ram.tier import RamTier
from tierd.tiers.residency import Residency, Space

T = TypeVar("T")

_START_SECONDS = 5.0  # Each step of opening a drive gets at least this long.
_SLOWEST = 5e6  # A step that moves bytes gets longer, as if at this many bytes a second.
_TURN_SECONDS = 0.1
_MAX_REST_SECONDS = 1.0


class DriveSpaces:
    """The free space of all drives, as one. A place here has its drive's number in the top bits.

    Each request is met by one drive, and the drives that have room take turns.
    """

    def __init__(self, spaces: list[Space]) -> None:
        self.spaces = spaces
        self.usable = list(range(len(spaces)))  # Only these drives may be given new blocks.
        self.capacity = sum(space.capacity for space in spaces)
        self.chunk = max((space.chunk for space in spaces), default=0)
        self._last = -1

    @property
    def free_bytes(self) -> int:
        return sum(self.spaces[number].free_bytes for number in self.usable)

    def shortfall(self, size: int) -> int:
        return min(self.spaces[number].shortfall(size) for number in self.usable)

    def fits_well(self, size: int) -> bool:
        return any(self.spaces[number].fits_well(size) for number in self.usable)

    def take(self, size: int) -> list[Extent]:
        def rank(number: int) -> tuple[int, bool, bool, int]:
            space = self.spaces[number]
            return space.shortfall(size), not space.fits_well(size), number <= self._last, number

        number = self._last = min(self.usable, key=rank)
        base = number << PLACE_BITS
        return [(base + start, length) for start, length in self.spaces[number].take(size)]

    def free(self, extents: Iterable[Extent]) -> None:
        for place, length in extents:
            number, start = divmod(place, 1 << PLACE_BITS)
            self.spaces[number].free(((start, length),))


class AsyncDrive:
    """One drive, with threads of its own, so that a hung drive stalls no other."""

    blocking: Drive  # It is set once the drive has opened. Call it only on the drive's threads.

    def __init__(
        self, number: int, path: Path, settings: DiskSettings, on_change: Callable[[], None]
    ) -> None:
        self.number, self.path = number, path
        self.base = number << PLACE_BITS  # This is the drive's first place in `DriveSpaces`.
        self.readers = Workers("disk-read", settings.read_threads)
        self.writers = Workers("disk-write", 4)
        self.health = Health(on_change=on_change)
        self.opened = False
        self.busy = False  # While one task changes the drive, no other may.
        self.failed_write: list[Extent] = []  # The probe writes to these extents again.
        self.purged_bytes = 0  # Purged blocks have freed this much since the last wipe began.
        self.state_covers = 0  # The state file has nothing that was purged up to this time.
        self._settings = settings

    @property
    def detail(self) -> str:
        if not self.opened:
            return str(self.path)
        return f"{self.path}, {'O_DIRECT' if self.blocking.files.direct else 'buffered'}"

    def is_stuck(self) -> bool:
        return max(self.readers.longest_job(), self.writers.longest_job()) > self._settings.timeout

    def write_failed(self, error: Exception) -> None:
        if isinstance(error, Gone):
            self.lose(error)
        elif self.opened:
            self.health.fail(f"cannot write to {self.path}: {error}", self.health.readable)

    def lose(self, cause: object) -> None:
        """Gives the drive up until the next start."""
        self.opened = False
        self.health.fail(f"cannot use {self.path}: {cause}; restart tierd once it is fixed", False)

    async def answers(self, job: asyncio.Future[Any]) -> bool:
        """Waits for the job, but not once the drive is marked unreadable. Says if the job ended."""
        ended = Signal()
        job.add_done_callback(lambda _: ended.fire())
        while self.health.readable and not job.done():
            await wait_for_any(math.inf, ended, self.health.changed)
        return job.done()

    def patience(self, size: int) -> float:
        """The seconds after which a long job that moves about `size` bytes counts as hung."""
        return max(self._settings.timeout, _START_SECONDS) + size / _SLOWEST

    async def at_start(self, function: Callable[..., T], *args: Any, size: int = 0) -> T:
        """Runs a step of opening that moves about `size` bytes. A hung one is left behind."""
        seconds = self.patience(size)
        job = self.writers.run(function, *args)
        await asyncio.wait([job], timeout=seconds)
        if job.cancel():
            raise OSError(errno.ETIMEDOUT, f"it has not answered for {seconds:.0f}s")
        return job.result()


class Drives:
    """All of the tier's drives, and the blocks that are on them."""

    def __init__(
        self,
        settings: DiskSettings,
        quotas: Sequence[int | None],
        ram: RamTier,
        index: NodeIndex,
        events: Events,
        codec: Codec,
    ) -> None:
        self.settings, self.arena, self.codec = settings, ram.arena.view, codec
        paths = enumerate(settings.path or ())
        self.each = [AsyncDrive(number, path, settings, self._sum_up) for number, path in paths]
        self.space = DriveSpaces([Space(0, []) for _ in self.each])
        policy = POLICIES[settings.policy]
        self.residency = Residency(Tier.DISK, self.space, policy, quotas, index, events)
        self.health = Health(Tier.DISK)  # It has an error while any drive has one.
        self.checks = column(codec.dtype, index.length)
        self.is_old: Mask = column(bool, index.length)  # These lack the current key.
        self.meter = Meter("read", Tier.DISK, guess=1e9)
        self.work = Signal()  # It fires when the writer may have something to do.
        self.wipe_due = Signal()  # It fires when a drive may need a wipe.
        # Reads end in bunches, so a drive would idle if its own readers did the hashing.
        threads = min(16, max(2, len(self.each) * settings.read_threads // 2))
        self._hashers = Workers("disk-hash", threads)
        self._readable = np.zeros(len(self.each), bool)
        self._ram, self._index, self._events = ram, index, events

    @property
    def opened(self) -> list[AsyncDrive]:
        return [drive for drive in self.each if drive.opened]

    @property
    def pending_reads(self) -> int:
        return sum(drive.readers.pending for drive in self.each)

    def loadable(self, handles: Handles) -> Mask:
        """Says which blocks are on a drive that can be read."""
        found = self.residency.here[handles]
        if self.health.error:
            found &= self._readable[self.residency.offsets(handles) >> PLACE_BITS]
        return found

    def is_on(self, drive: AsyncDrive, handles: Handles) -> Mask:
        here: Mask = self.residency.offsets(handles) >> PLACE_BITS == drive.number
        return here & self.residency.here[handles]

    def blocks(
        self, namespace: Namespace, handles: Handles, memory: memoryview, places: Places
    ) -> Blocks:
        """Describes blocks in `memory` to a thread, which may not look at the index."""
        return Blocks(namespace.id, namespace.salt, self._index.keys(handles), memory, places)

    def set_checks(self, handles: Handles, checks: Checks) -> None:
        self.checks[handles] = checks
        if self.codec.keyring.keys:  # Otherwise the column stays untouched, and takes no memory.
            self.is_old[handles] = self.codec.is_old(checks)

    @asynccontextmanager
    async def turn(self, drive: AsyncDrive) -> AsyncIterator[bool]:
        """Makes the drive `busy` for a step of a background job, and says if it can be written.

        It then rests for as long as the step took, which leaves half of the time to the writer.
        """
        while drive.busy:
            await self.work.wait(time.monotonic() + _TURN_SECONDS)
        drive.busy, began = True, time.monotonic()
        try:
            yield drive.health.writable
        finally:
            drive.busy = False
            self.work.fire()
        await asyncio.sleep(min(time.monotonic() - began, _MAX_REST_SECONDS))

    def by_drive(self, places: Places) -> Iterator[tuple[AsyncDrive, Mask | slice]]:
        numbers = places.offsets >> PLACE_BITS
        for number in (present := unique(numbers).tolist()):
            yield self.each[number], numbers == number if len(present) > 1 else slice(None)

    async def read_and_release(
        self, namespace: Namespace, handles: Handles, target: Places
    ) -> Mask:
        """Reads blocks that the caller holds here, ends those holds, and drops damaged blocks."""
        intact, damaged = np.zeros((2, len(handles)), bool)
        source = self.residency.places(namespace, handles)

        async def read_from(drive: AsyncDrive, mine: Mask | slice) -> None:
            """The blocks of a drive that hangs or fails are neither intact nor damaged."""
            if not drive.health.readable:
                return
            blocks, stored, in_ram = handles[mine], source[mine].shifted(-drive.base), target[mine]
            wanted = self.blocks(namespace, blocks, self.arena, in_ram), self.checks[blocks]
            read = drive.readers.run(drive.blocking.read, *wanted, stored)
            if not await drive.answers(read):
                self._ram.abandon(in_ram, read)
            elif not (error := read.exception()):
                good = read.result()
                if not self.codec.verifies_as_it_reads:
                    good &= await self._hashers.run(self.codec.verify, *wanted)
                intact[mine], damaged[mine] = good, ~good
            elif drive.opened:
                drive.health.fail(f"cannot read from {drive.path}: {error!r}", readable=False)

        try:
            with self.meter.moving(target.size):
                reads = [read_from(*each) for each in self.by_drive(source)]
                await (reads[0] if len(reads) == 1 else asyncio.gather(*reads))
        finally:
            self.residency.release(handles)
        if damaged.any():
            metrics.CORRUPT_BLOCKS.labels("disk").inc(int(damaged.sum()))
            self.residency.drop(handles[damaged], "damaged")
        return intact

    async def drop_all_on(self, drive: AsyncDrive) -> None:
        """Drops the drive's blocks as their reads end. Nothing may be written there meanwhile."""
        left = True
        while left:
            left = False
            for _, handles in self._blocks_on(drive):
                left |= bool(self.residency.holds[handles].any())
                self.residency.drop(handles, "damaged")
                await pause()
            await asyncio.sleep(0.05 * left)

    async def announce(self, drive: AsyncDrive) -> None:
        """Tells watchers and the fleet index whether the drive's blocks can be loaded."""
        for namespace, handles in self._blocks_on(drive) if self._events.watchers else ():
            self.residency.announce(namespace, handles, drive.health.readable)
            await pause()

    def _blocks_on(self, drive: AsyncDrive) -> Iterator[tuple[Namespace, Handles]]:
        for namespace, handles in self._index.scan(list(self._index.namespaces.values())):
            yield namespace, handles[self.is_on(drive, handles)]

    def _sum_up(self) -> None:
        """Derives the tier's health from the drives', whenever one of those changes."""
        self._readable[:] = [drive.health.readable for drive in self.each]
        if errors := [drive.health.error for drive in self.each if drive.health.error]:
            if working := len(self.each) - len(errors):
                errors.append(f"{working} of {len(self.each)} drives still work")
            writable = any(drive.health.writable for drive in self.each)
            self.health.fail("; ".join(errors), bool(self._readable.any()), writable)
        else:
            self.health.recover()
        self.work.fire()
