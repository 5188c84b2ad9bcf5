"""The disk tier as the store sees it, and the life of its drives: opening, checking and probing."""

import asyncio
import errno
import gc
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path

from tierd.core.blocks import Handles, Mask, Places, Tier
from tierd.core.columns import trim_heap
from tierd.core.errors import StartError
from tierd.index.events import Events
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime import metrics
from tierd.runtime.health import PROGRESS
from tierd.runtime.keyring import Keyring
from tierd.runtime.tasks import spawn, spawn_vital
from tierd.settings.schema import DiskSettings
from tierd.tiers.base import LocalTier, TierStatus, WritableTier
from tierd.tiers.disk.drive import (
    Codec,
    DiskError,
    Drive,
    Gone,
    Unusable,
    check_parent,
    data_bytes,
    read_format,
)
from tierd.tiers.disk.drives import AsyncDrive, Drives
from tierd.tiers.disk.encrypted import EncryptingCodec
from tierd.tiers.disk.purges import DiskPurges
from tierd.tiers.disk.recovery import Recovery
from tierd.tiers.disk.rekey import Rekeyer
from tierd.tiers.disk.wipe import Wiper
from tierd.tiers.disk.writer import DiskWriter
from tierd.tiers.ram.tier import RamTier

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_USES_PER_SECOND = 4096  # The catalogs get the times of last use of about this many blocks.
_USES_AT_STOP_SECONDS = 3.0


class DiskTier(LocalTier, WritableTier):
    """One or more drives. A broken drive costs only its own blocks."""

    name, title = Tier.DISK, "disk"
    purges: DiskPurges

    def __init__(
        self,
        settings: DiskSettings,
        quotas: Sequence[int | None],
        ram: RamTier,
        index: NodeIndex,
        events: Events,
        log: PurgeLog,
        keeps_generations: bool,
        keyring: Keyring,
    ) -> None:
        self._settings, self._index, self._keyring = settings, index, keyring
        codec = EncryptingCodec(keyring) if keyring.keys else Codec(keyring)
        self._drives = drives = Drives(settings, quotas, ram, index, events, codec)
        self._writer = writer = DiskWriter(drives, ram, index)
        self._rekeyers, self._wipers = list[Rekeyer](), list[Wiper]()
        self.residency, self.health, self.meter = drives.residency, drives.health, drives.meter
        self.purges = DiskPurges(drives, writer.catalogs, index, log, keeps_generations)
        self._saving = {drive: asyncio.Lock() for drive in drives.each}
        self.ram_held, self.wrote = writer.unwritten, writer.catalogs.progress
        metrics.QUEUE_DEPTH.labels("disk_read").set_function(lambda: drives.pending_reads)
        metrics.QUEUE_DEPTH.labels("disk_write").set_function(
            lambda: len(writer.queue) + sum(drive.writers.pending for drive in drives.each)
        )

    async def start(self) -> None:
        PROGRESS.step = "opening the drives"
        await self._open_drives()
        opened = self._drives.opened
        gc.freeze()  # Otherwise a full collection would walk the index's growing list of keys.
        await Recovery(self._drives, self._writer.catalogs, self._index).run()
        await asyncio.to_thread(trim_heap)
        spawn_vital(self._writer.run())
        for drive in opened:
            spawn_vital(Upkeep(drive, self._drives, self._writer).run())
            self._wipers.append(Wiper(drive, self._drives, self._writer.catalogs, self._index))
            spawn_vital(self._wipers[-1].run())
        for drive in opened if self._keyring.keys else ():
            self._rekeyers.append(
                rekeyer := Rekeyer(drive, self._drives, self._writer, self._index)
            )
            await rekeyer.count()
            spawn_vital(rekeyer.run())
        spawn_vital(self._keep_recording_uses())
        await self.purges.replay()

    def has(self, handles: Handles) -> Mask:
        return self._drives.loadable(handles)

    def read(self, namespace: Namespace, handles: Handles, target: Places) -> Awaitable[Mask]:
        self.residency.hold(handles)
        return self._drives.read_and_release(namespace, handles, target)

    def save(self, namespace: Namespace, chain: Handles, demanded: bool = False) -> None:
        self._writer.save(namespace, chain, demanded)

    def owes(self, handles: Handles) -> Mask:
        return self._writer.queued[handles]

    def is_safe(self, handles: Handles) -> Mask:
        return self.residency.here[handles]

    @property
    def is_settled(self) -> bool:
        return self._writer.is_settled

    @property
    def makes_puts_wait(self) -> bool:
        return self._settings.when_behind != "skip"

    def catch_up(self) -> None:
        if self.health.writable:
            self._writer.catch_up()

    async def flush(self, deadline: float) -> bool:
        is_done = await super().flush(deadline)
        until = min(deadline, time.monotonic() + _USES_AT_STOP_SECONDS)
        while time.monotonic() < until and self._writer.catalogs.record_uses(_USES_PER_SECOND):
            await super().flush(until)
        return is_done

    @property
    def last_purge(self) -> int:
        return self._writer.catalogs.purges.latest

    @property
    def state_room(self) -> int:
        """An eighth of a drive's room for metadata, since a catalog leaves more than twice that."""
        size = self._settings.size // len(self._drives.each)
        return (size - data_bytes(size, self._index.max_blocks)) // 8

    @property
    def state_is_stale(self) -> bool:
        working = [drive for drive in self._drives.each if drive.health.writable]
        return any(drive.state_covers < self.last_purge for drive in working)

    async def load_states(self) -> list[bytes]:
        states = []
        for drive in self._drives.opened:
            try:
                with suppress(OSError):
                    states.append(await drive.at_start(drive.blocking.load_state))
            except ValueError as error:
                log.warning("ignoring the state file in %s: %s", drive.path, error)
        return states

    async def save_state(self, state: bytes, last_purge: int) -> bool:
        """Every drive gets a copy, so that none is needed for the others' sake."""

        async def save(drive: AsyncDrive) -> bool:
            async with self._saving[drive]:  # Two at once would share one draft.
                write = drive.writers.run(drive.blocking.save_state, state)
                if is_saved := await drive.answers(write) and not write.exception():
                    drive.state_covers = max(drive.state_covers, last_purge)
                return is_saved

        saves = [spawn(save(each)) for each in self._drives.each if each.health.writable]
        return any(await asyncio.shield(asyncio.gather(*saves)))

    def status(self) -> TierStatus:
        return TierStatus(
            capacity_bytes=self._settings.size,
            used_bytes=self.residency.used_bytes,
            blocks=self.residency.blocks,
            unwritten_bytes=self._writer.unwritten_bytes,
            error=self.health.error or self.purges.file_error,
            detail="; ".join(drive.detail for drive in self._drives.each),
            key_id=self._keyring.current_id,
            old_blocks=sum(rekeyer.left for rekeyer in self._rekeyers),
            unwiped_bytes=sum(wiper.bytes_left for wiper in self._wipers),
        )

    async def _keep_recording_uses(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._writer.catalogs.record_uses(_USES_PER_SECOND)

    async def _open_drives(self) -> None:
        """A broken drive is only marked failed. A setting that is wrong for all stops the start."""
        drives, claimed = self._drives.each, dict[tuple[int, int], Path]()
        size, max_blocks = self._settings.size // len(drives), self._index.max_blocks

        async def open_one(drive: AsyncDrive) -> Exception | None:
            try:
                parts = drive.path, size, max_blocks, self._drives.codec, claimed
                drive.blocking = await drive.at_start(Drive, *parts)
            except (Unusable, *DiskError) as error:
                return error
            return None

        errors = await asyncio.gather(*map(open_one, drives))
        if all(mistakes := list(map(_mistake, drives, errors))):
            raise StartError("; ".join(mistakes))
        for drive, error in zip(drives, errors):
            drive.opened = not error
            drive.lose(error) if error else drive.health.recover()


def check_paths(paths: Sequence[Path], keyring: Keyring) -> None:
    """Raises StartError for a wrong key, or if no drive is usable. Warns of each unusable one."""
    problems = []
    for path in paths:
        try:
            check_parent(path)
            with suppress(OSError):
                read_format(path, keyring)
        except Unusable as error:
            problems.append(str(error))
    if len(problems) == len(paths):
        raise StartError("; ".join(problems))
    for problem in problems:
        log.warning("%s", problem)


def _mistake(drive: AsyncDrive, error: Exception | None) -> str:
    """What to say if the error points at the setting rather than at the hardware."""
    if getattr(error, "errno", 0) in (errno.EACCES, errno.EEXIST, errno.ENOTDIR):
        return f"cannot use disk.path {drive.path}: {error}"
    return str(error) if isinstance(error, Unusable) else ""


class Upkeep:
    """Notices that a drive has hung or gone, tells the routers, and brings a failed one back."""

    def __init__(self, drive: AsyncDrive, drives: Drives, writer: DiskWriter) -> None:
        self._drive, self._blocking, self._health = drive, drive.blocking, drive.health
        self._drives, self._writer = drives, writer

    async def run(self) -> None:
        drive = self._drive
        spawn_vital(self._watch())
        spawn_vital(self._announce(self._health.readable_changes))
        while drive.opened:
            await asyncio.sleep(_CHECK_SECONDS)
            is_there = not drive.is_stuck() and await self._check()
            if is_there and self._health.error and not drive.busy:
                drive.busy = True
                try:
                    await self._probe()
                except Exception as error:
                    drive.write_failed(error)
                drive.busy = False
        await self._drives.drop_all_on(drive)
        self._writer.catch_up()
        while drive.busy or drive.readers.pending or drive.writers.pending:
            await asyncio.sleep(_CHECK_SECONDS)
        with suppress(*DiskError):
            await drive.writers.run(self._blocking.close)

    async def _watch(self) -> None:
        while (drive := self._drive).opened:
            timeout = self._drives.settings.timeout
            if drive.is_stuck():
                self._health.fail(f"{drive.path} has not answered for {timeout:g}s", readable=False)
            await asyncio.sleep(min(timeout / 10, _CHECK_SECONDS))

    async def _announce(self, announced: int) -> None:
        """A drive that cannot be read keeps its blocks, but nobody should be sent to them."""
        while self._drive.opened:
            while announced == self._health.readable_changes:
                await self._health.changed.wait()
            announced = self._health.readable_changes
            await self._drives.announce(self._drive)

    async def _check(self) -> bool:
        """Whether the drive is there and can be read."""
        drive = self._drive
        try:
            await drive.writers.run(self._blocking.check)
        except Gone as error:
            drive.lose(error)
        except Exception as error:
            if drive.opened:
                self._health.fail(f"cannot read from {drive.path}: {error}", readable=False)
        else:
            if drive.opened and not self._health.readable and not drive.is_stuck():
                self._health.fail(self._health.error, readable=True)
            return drive.opened
        return False

    async def _probe(self) -> None:
        """Repeats the write that failed, as zeros. Nothing else has used that space since."""
        drive, catalog = self._drive, self._blocking.catalog
        if catalog.failures:
            await drive.writers.run(self._blocking.mend_catalog)
        if catalog.is_new:
            await self._drives.drop_all_on(drive)  # A restart would not find these blocks.
            self._writer.catalogs.start_over(drive)
            catalog.is_new = False
        await self._writer.catalogs.settle(drive)
        await drive.writers.run(self._blocking.check_writes, drive.failed_write)
        drive.failed_write = []
        if drive.opened:
            self._health.recover()
            self._writer.catch_up()
