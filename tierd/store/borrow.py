"""Puts this node's blocks where a thread can send them elsewhere. It promotes nothing."""

from contextlib import ExitStack

from tierd.core.blocks import Handles, Mask, Places
from tierd.index.node import IN_RAM, Namespace, NodeIndex
from tierd.store.disk.tier import DiskTier
from tierd.store.level import Level


async def borrow(
    ram: Level,
    disk: DiskTier,
    index: NodeIndex,
    namespace: Namespace,
    handles: Handles,
    holds: ExitStack,
) -> tuple[Mask, Places]:
    """Which of the retained blocks can be had now, and where those lie until `holds` closes."""
    there = index.has(handles, IN_RAM)
    ram.hold(hot := handles[there])
    holds.callback(ram.release, hot, quietly=not len(hot))
    places = ram.places(namespace, handles)
    cold = ~there & disk.loadable(handles)
    if cold.any() and (scratch := ram.reserve(namespace, int(cold.sum()))) is not None:
        holds.callback(ram.cancel, namespace, scratch)
        disk.level.hold(handles[cold])
        there[cold] = await disk.read(namespace, handles[cold], scratch)
        places.offsets[cold] = scratch.offsets
        places.splits = ram.places(namespace, hot).splits | scratch.splits
    return there, places[there]
