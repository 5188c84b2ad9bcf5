"""At start, fits drives into a smaller part of disk.size, moving what lies outside it."""

import mmap
from collections.abc import Awaitable, Callable

import numpy as np

from tierd.core.blocks import Handles, Places
from tierd.index.node import ON_DISK, Namespace, NodeIndex
from tierd.store.disk.bay import Bay
from tierd.store.disk.ledger import Ledger
from tierd.store.disk.tier import DiskTier
from tierd.tiers.disk import survey
from tierd.tiers.disk.drive import DiskError

_MOVE_BYTES = 4 << 20


async def shrink(
    disk: DiskTier,
    ledger: Ledger,
    index: NodeIndex,
    blocks: dict[Bay, list[tuple[Namespace, Handles]]],
) -> None:
    """Blocks go to any drive that has room. The tier's free space must be found anew afterwards."""
    lost = []
    for bay in disk.bays:
        await _step(bay, ledger.settle)
    for bay, batches in blocks.items():
        for namespace, handles in batches if bay.opened else ():
            handles = handles[index.has(handles, ON_DISK)]
            places = disk.level.places(namespace, handles).shifted(-bay.base)
            lengths = [length for _, length in bay.drive.files.regions]
            rest = handles[~survey.lies_whole(places, lengths)]
            while len(rest) and bay.opened:
                disk.spread.usable = [each.number for each in disk.bays if each.opened]
                most = max(disk.spread.spaces[number].free_bytes for number in disk.spread.usable)
                if not (count := min(most, max(_MOVE_BYTES, namespace.stride)) // namespace.stride):
                    break
                lost.append(await _move(disk, ledger, bay, namespace, rest[:count]))
                rest = rest[count:]
            lost.append(rest)
    for handles in lost:
        disk.level.drop(handles, "full")
    for bay in disk.bays:
        await _step(bay, ledger.settle)
        await _step(bay, lambda bay: bay.at_start(bay.drive.trim, size=bay.drive.catalog_bytes))


async def _move(
    disk: DiskTier, ledger: Ledger, bay: Bay, namespace: Namespace, handles: Handles
) -> Handles:
    """Returns the blocks that it could not move."""
    old = disk.level.places(namespace, handles).shifted(-bay.base)
    new = Places.over(disk.spread.take(old.size), namespace.stride)
    ((to, _),) = disk.by_bay(new)
    memory, scratch = memoryview(mmap.mmap(-1, old.size)), Places.over([(0, old.size)], old.stride)
    intact = np.zeros(len(handles), bool)

    async def read(bay: Bay) -> None:
        intact[:] = await bay.at_start(bay.drive.read, memory, old, scratch, size=old.size)
        sums = await bay.at_start(disk.hasher(namespace, handles, memory, scratch))
        intact[sums != disk.checksums[handles]] = False

    async def write(to: Bay) -> None:
        await to.at_start(to.drive.write, memory, scratch, new.shifted(-to.base), size=old.size)
        await ledger.commit(to, [(namespace, handles, new)])

    if not (await _step(bay, read) and await _step(to, write)):
        return handles
    disk.level.relocate(namespace, handles, new)
    return handles[~intact]


async def _step(bay: Bay, work: Callable[[Bay], Awaitable[None]]) -> bool:
    try:
        if bay.opened:
            await work(bay)
    except DiskError as error:
        bay.lose(error)
    return bay.opened
