"""Notices that a drive has hung or gone, tells the routers, and brings a failed one back."""

import asyncio
from contextlib import suppress

from tierd.runtime.tasks import spawn_vital
from tierd.store.disk.bay import Bay
from tierd.store.disk.tier import DiskTier
from tierd.store.disk.writer import DiskWriter
from tierd.tiers.disk.drive import DiskError, Gone

_CHECK_SECONDS = 1.0


class Upkeep:
    def __init__(self, bay: Bay, disk: DiskTier, writer: DiskWriter) -> None:
        self._bay, self._drive = bay, bay.drive
        self._disk = disk
        self._writer = writer

    async def run(self) -> None:
        bay = self._bay
        spawn_vital(self._watch())
        spawn_vital(self._announce())
        while bay.opened:
            await asyncio.sleep(_CHECK_SECONDS)
            if not bay.is_stuck() and await self._check() and bay.error and not bay.busy:
                bay.busy = True
                try:
                    await self._probe()
                except Exception as error:
                    bay.write_failed(error)
                bay.busy = False
        await self._disk.drop_all_on(bay)
        self._writer.catch_up()
        while bay.busy or bay.readers.pending or bay.writers.pending:
            await asyncio.sleep(_CHECK_SECONDS)
        with suppress(*DiskError):
            await bay.writers.run(self._drive.close)

    async def _watch(self) -> None:
        bay, timeout = self._bay, self._disk.settings.timeout
        while bay.opened:
            if bay.is_stuck():
                bay.fail(f"{bay.path} has not answered for {timeout:g}s", readable=False)
            await asyncio.sleep(timeout / 10)

    async def _announce(self) -> None:
        """A drive that cannot be read keeps its blocks, but nobody should be sent to them."""
        while self._bay.opened:
            await self._bay.readable_changed.wait()
            self._bay.readable_changed.clear()
            await self._disk.announce(self._bay)

    async def _check(self) -> bool:
        """Whether the drive is there and can be read."""
        bay = self._bay
        try:
            await bay.writers.run(self._drive.check)
        except Gone as error:
            bay.lose(error)
        except Exception as error:
            if bay.opened:
                bay.fail(f"cannot read from {bay.path}: {error}", readable=False)
        else:
            if bay.opened and not bay.readable and not bay.is_stuck():
                bay.fail(bay.error, readable=True)
            return bay.opened
        return False

    async def _probe(self) -> None:
        """Repeats the write that failed, as zeros. Nothing else has used that space since."""
        bay, ledger = self._bay, self._writer.ledger
        if self._drive.catalog.failures:
            await bay.writers.run(self._drive.mend_catalog)
        if self._drive.catalog.is_new:
            await self._disk.drop_all_on(bay)  # or they would pass for durable
            ledger.start_over(bay)
            self._drive.catalog.is_new = False
        await ledger.settle(bay)
        await bay.writers.run(self._drive.check_writes, bay.failed_write)
        bay.failed_write = []
        if bay.opened:
            bay.recover()
            self._writer.catch_up()
