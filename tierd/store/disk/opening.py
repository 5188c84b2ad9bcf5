"""Opens the disk tier at start. A broken disk costs the tier; a wrong setting stops the daemon."""

import errno

from tierd.errors import StartError
from tierd.index.node import NodeIndex
from tierd.store.disk.recovery import Recovery
from tierd.store.disk.tier import DiskTier
from tierd.store.disk.writer import DiskWriter
from tierd.tasks import spawn
from tierd.tiers.disk.drive import DiskError, Drive
from tierd.tiers.ram import Arena


async def open_disk(disk: DiskTier, writer: DiskWriter, index: NodeIndex, arena: Arena) -> None:
    path = disk.settings.path
    assert path
    try:
        disk.drive = Drive(path, disk.settings.size, index.max_blocks, arena.view)
        await Recovery(disk, writer.ledger, index, arena.size).run()
    except DiskError as error:
        if getattr(error, "errno", 0) in (errno.EACCES, errno.EEXIST, errno.ENOTDIR):
            raise StartError(f"cannot use disk.path {path}: {error}") from None
        advice = "restart tierd once it is fixed"
        disk.health.fail(f"cannot open {path}: {error}; {advice}", readable=False)
    else:
        disk.opened = True
        spawn(writer.run())
        spawn(writer.watch())
