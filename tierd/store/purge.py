"""Purge: removes namespaces from this node, and logs that, so that they never come back.

`tierd.index.purges` has the log, which takes a purge to the durable tiers and to other nodes.
"""

import asyncio
from collections.abc import Collection, Set
from dataclasses import dataclass

import numpy as np

from tierd.core.blocks import NamespaceId
from tierd.index.engines import Engines
from tierd.index.events import Change, Event, Events
from tierd.index.fleet.publisher import Changes
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime.tasks import Signal, pause, spawn_vital
from tierd.store.call import Call
from tierd.tiers.hierarchy import Hierarchy

_RETRY_SECONDS = 0.02  # Each retry scans the index, so it must not follow every release of a hold.


@dataclass
class Sweep:
    """How far the freeing of some purged namespaces' blocks has come."""

    done: bool
    blocks: int = 0


class Purger:
    """Makes namespaces unreachable at once, and then frees their blocks a little at a time."""

    def __init__(
        self,
        index: NodeIndex,
        engines: Engines,
        events: Events,
        tiers: Hierarchy,
        log: PurgeLog,
        fleet: Changes | None,
    ) -> None:
        self._index, self._engines, self._events = index, engines, events
        self._tiers, self._log, self._fleet = tiers, log, fleet
        self._swept = Signal()

    async def purge(self, call: Call, ids: Set[NamespaceId] | None) -> tuple[int, int]:
        """Purges `ids`, or the whole tenant. Returns how many blocks went, and nodes are behind."""

        def is_doomed(id: NamespaceId) -> bool:
            return id.tenant == call.tenant if ids is None else id in ids

        self._log.check_room(1 if ids is None else len(ids))
        for engine in self._engines.of(call.tenant):
            for id in list(filter(is_doomed, engine.blocks)):
                self._engines.clear(engine, id)
        sweep = self.remove([each for id, each in self._index.namespaces.items() if is_doomed(id)])
        self._log.add(call.tenant, ids)
        nodes_behind = await self._log.until_recorded(call.tenant, call)
        while not sweep.done and await call.wait(self._swept):
            pass
        return sweep.blocks, nodes_behind

    def remove(self, namespaces: Collection[Namespace]) -> Sweep:
        """Removes them from this node alone. None of their blocks is served once this returns."""
        sweep = Sweep(done=not namespaces)
        for namespace in namespaces:
            self._index.retire(namespace)
            self._events.publish(Event(Change.PURGED, namespace.id))
        if namespaces:
            if self._fleet:
                self._fleet.begin_purge(namespaces)
            spawn_vital(self._free_blocks(sweep, namespaces))
        return sweep

    async def _free_blocks(self, sweep: Sweep, namespaces: Collection[Namespace]) -> None:
        index, tiers = self._index, self._tiers
        await pause()
        await tiers.ram.pins.remove_all(namespaces)
        for namespace, handles in index.scan(namespaces):
            sweep.blocks += int(np.count_nonzero(index.is_stored(handles)))
            if self._fleet:  # A purged namespace's blocks leave without events.
                self._fleet.note(namespace.id, index.keys(handles))
            tiers.drop(handles, "purged")
            await pause()
        if self._fleet:
            self._fleet.end_purge()
        # Blocks that were being copied, read or written are still there.
        while namespaces := [each for each in namespaces if any(each.blocks.values())]:
            await asyncio.sleep(_RETRY_SECONDS)
            for _, handles in index.scan(namespaces):
                tiers.drop(handles, "purged")
                await pause()
        for tier in tiers.writable:
            tier.catch_up()
        sweep.done = True
        self._swept.fire()
        tiers.ram.freed.fire()  # Calls that wait for room in these namespaces then give up.
