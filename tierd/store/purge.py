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

    if tiers.shared.settings.url:
        for scope in [None] if ids is None else ids:
            tiers.shared.generations.purge(call.tenant, scope)
    for engine in tiers.engines.of(call.tenant):
        for id in list(filter(doomed, engine.blocks)):
            tiers.engines.clear(engine, id)
    namespaces = [each for id, each in tiers.index.namespaces.items() if doomed(id)]
    sweeps = [Sweep(tiers, namespace) for namespace in namespaces]
    tiers.writer.ledger.purge_emptied(doomed)
    await _until_durable(tiers, call)
    while call.tenant in tiers.shared.generations.deleting or not all(
        sweep.done for sweep in sweeps
    ):
        if not await tiers.changed.wait(call.deadline):
            break
    return sum(sweep.count for sweep in sweeps)


async def _until_durable(tiers: Tiers, call: Call) -> None:
    while True:
        if tiers.writer.ledger.has_purges or (tiers.disk.settings.path and not tiers.disk.opened):
            tier, error = "disk", tiers.disk.health.error
        elif tiers.shared.generations.is_pending(call.tenant):
            tier, error = "shared tier", tiers.shared.health.error
        else:
            return
        if error or not await tiers.changed.wait(call.deadline):
            raise TierFailed(
                f"this node no longer serves the blocks, but the {tier} has not recorded that "
                f"({error or 'it is slow'}), so they could come back: purge again"
            )


class Sweep:
    """Retires a namespace, then frees its space a little at a time. Blocks in use go later."""

    def __init__(self, tiers: Tiers, namespace: Namespace) -> None:
        tiers.index.retire(namespace)
        tiers.events.publish(Event(Change.PURGED, namespace.id))
        tiers.pins.remove_all(namespace)
        if tiers.disk.opened:
            tiers.writer.ledger.purged(namespace)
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
