"""Removes namespaces from every tier, for good."""

import asyncio
from collections.abc import Collection

import numpy as np

from tierd.blocks import NamespaceId
from tierd.errors import TierFailed
from tierd.index.events import Change, Event
from tierd.index.node import STORED, Namespace
from tierd.store.call import Call
from tierd.store.tiers import Tiers
from tierd.tasks import spawn


async def purge(tiers: Tiers, call: Call, ids: Collection[NamespaceId] | None) -> int:
    """Purges `ids`, or the whole tenant. None of it is served once this starts."""

    def doomed(id: NamespaceId) -> bool:
        return id.tenant == call.tenant if ids is None else id in ids

    for engine in tiers.engines.of(call.tenant):
        for id in list(filter(doomed, engine.blocks)):
            tiers.engines.clear(engine, id)
    sweeps = []
    for id in list(filter(doomed, tiers.index.namespaces)):
        namespace = tiers.index.namespaces[id]
        tiers.index.retire(namespace)
        tiers.events.publish(Event(Change.PURGED, id))
        tiers.pins.remove_all(namespace)
        if tiers.disk.opened:
            tiers.writer.ledger.purged(namespace)
        sweeps.append(_Sweep(tiers, namespace))
    tiers.writer.ledger.purge_emptied(doomed)
    await _until_durable(tiers, call)
    while not all(sweep.done for sweep in sweeps) and await tiers.changed.wait(call.deadline):
        pass
    return sum(sweep.count for sweep in sweeps)


async def _until_durable(tiers: Tiers, call: Call) -> None:
    while tiers.writer.ledger.has_purges or (tiers.disk.settings.path and not tiers.disk.opened):
        error = tiers.disk.health.error
        if error or not await tiers.changed.wait(call.deadline):
            raise TierFailed(
                f"the blocks are no longer served, but the disk has not recorded that "
                f"({error or 'it is slow'}), so a restart could bring them back: purge again"
            )


class _Sweep:
    """Frees a retired namespace's space, a little at a time. Blocks in use go when released."""

    def __init__(self, tiers: Tiers, namespace: Namespace) -> None:
        self.count = 0
        self.done = False
        spawn(self._run(tiers, namespace))

    async def _run(self, tiers: Tiers, namespace: Namespace) -> None:
        first_pass = True
        while any(namespace.blocks.values()):
            if not first_pass:
                await asyncio.sleep(0.02)
            for keys in namespace.scan():
                handles = namespace.find(keys)
                self.count += first_pass * int(np.sum(tiers.index.has(handles, STORED)))
                tiers.leases.end(handles)
                tiers.ram.drop(handles, "purged")
                tiers.disk.level.drop(handles, "purged")
                await asyncio.sleep(0)
            first_pass = False
        if tiers.disk.writable:
            tiers.writer.catch_up()
        self.done = True
        tiers.changed.fire()
