"""Opens the disk tier at start. A broken drive costs itself; a wrong setting stops the daemon."""

import asyncio
import errno
import gc
from pathlib import Path

from tierd.core.columns import trim_heap
from tierd.core.errors import StartError
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import spawn_vital
from tierd.store.disk.bay import Bay
from tierd.store.disk.recovery import Recovery
from tierd.store.disk.tier import DiskTier
from tierd.store.disk.upkeep import Upkeep
from tierd.store.disk.writer import DiskWriter
from tierd.tiers.disk.drive import DiskError, Drive
from tierd.tiers.disk.folder import Unusable
from tierd.tiers.ram import Arena


async def open_disk(disk: DiskTier, writer: DiskWriter, index: NodeIndex, arena: Arena) -> None:
    size = disk.settings.size // len(disk.bays)
    claimed: dict[tuple[int, int], Path] = {}

    async def open_drive(bay: Bay) -> Exception | None:
        try:
            bay.drive = await bay.at_start(Drive, bay.path, size, index.max_blocks, claimed)
        except (Unusable, *DiskError) as error:
            return error
        bay.opened = True
        return None

    errors = await asyncio.gather(*map(open_drive, disk.bays))
    if all(mistakes := list(map(_mistake, disk.bays, errors))):
        raise StartError("; ".join(mistakes))
    for bay, error in zip(disk.bays, errors):
        if error:
            bay.lose(error)
    disk.arena, opened = arena.view, [bay for bay in disk.bays if bay.opened]
    gc.freeze()  # or a full collection would walk the index's growing list of keys
    await Recovery(disk, writer.ledger, index).run()
    await asyncio.to_thread(trim_heap)
    disk.opened = any(bay.opened for bay in opened)
    spawn_vital(writer.run())
    for bay in opened:
        spawn_vital(Upkeep(bay, disk, writer).run())


def _mistake(bay: Bay, error: Exception | None) -> str:
    """What to say if the error points at the setting rather than at the hardware."""
    if getattr(error, "errno", 0) in (errno.EACCES, errno.EEXIST, errno.ENOTDIR):
        return f"cannot use disk.path {bay.path}: {error}"
    return str(error) if isinstance(error, Unusable) else ""
