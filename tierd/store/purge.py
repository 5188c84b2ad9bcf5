"""Removes namespaces from every tier and every node, for good."""

import asyncio
import time
from collections.abc import Collection, Mapping, Set
from typing import NamedTuple

import numpy as np

from tierd.core.blocks import NamespaceId, scopes, tenant_scope
from tierd.core.errors import TierFailed
from tierd.index.events import Change, Event
from tierd.index.node import STORED, Namespace
from tierd.runtime.tasks import pause, spawn_vital
from tierd.store.call import Call
from tierd.store.tiers import Tiers


class Outcome(NamedTuple):
    blocks: int
    nodes_behind: int


async def purge(tiers: Tiers, call: Call, ids: Set[NamespaceId] | None) -> Outcome:
    """Purges `ids`, or the whole tenant. None of it is served once this starts."""

    def doomed(id: NamespaceId) -> bool:
        return id.tenant == call.tenant if ids is None else id in ids

    covered = (
        {tenant_scope(call.tenant): None} if ids is None else {scopes(id)[1]: id for id in ids}
    )
    tiers.shared.purges.check_room(len(covered))
    if tiers.fleet:
        tiers.fleet.purges.check_room(len(covered))
    for engine in tiers.engines.of(call.tenant):
        for id in list(filter(doomed, engine.blocks)):
            tiers.engines.clear(engine, id)
    namespaces = [each for id, each in tiers.index.namespaces.items() if doomed(id)]
    sweep = Sweep(tiers, namespaces)
    tiers.writer.ledger.purge(call.tenant, ids)
    _tell_others(tiers, call.tenant, covered)
    await _until_durable(tiers, call)
    behind = 0
    if fleet := tiers.fleet:
        patience = time.monotonic() + fleet.settings.timeout
        behind = await fleet.purges.until_all_have_acted(min(call.deadline, patience))
    while call.tenant in tiers.shared.purges.deleting or not sweep.done:
        if not await tiers.changed.wait(call.deadline):
            break
    return Outcome(sweep.count, behind)


def _tell_others(tiers: Tiers, tenant: str, covered: Mapping[str, NamespaceId | None]) -> None:
    if not (tiers.shared.settings.url or tiers.fleet):
        return
    for scope, number in tiers.generations.raise_all(covered).items():
        if tiers.shared.settings.url:
            tiers.shared.purges.add(scope, tenant, covered[scope], number)
        if tiers.fleet:
            tiers.fleet.purges.add(scope, number)
            tiers.fleet.work.fire()


async def _until_durable(tiers: Tiers, call: Call) -> None:
    while True:
        if tiers.writer.ledger.has_purges or (tiers.disk.settings.path and not tiers.disk.opened):
            tier, error = "disk", "" if tiers.disk.writable else tiers.disk.health.error
        elif tiers.shared.purges.is_pending(call.tenant):
            tier, error = "shared tier", tiers.shared.health.error
        elif tiers.fleet and not tiers.fleet.memo.settled:
            tier, error = "disk", tiers.fleet.memo.error
        elif tiers.fleet and not tiers.fleet.purges.settled:
            tier, error = "fleet index", tiers.fleet.link.health.error
        else:
            return
        if error or not await tiers.changed.wait(call.deadline):
            raise TierFailed(
                f"this node no longer serves the blocks, but the {tier} has not recorded that "
                f"({error or 'it is slow'}), so they could come back: purge again"
            )


class Sweep:
    """Retires namespaces, then frees their space a little at a time. Blocks in use go later."""

    def __init__(self, tiers: Tiers, namespaces: Collection[Namespace]) -> None:
        self.count = 0
        self.done = not namespaces
        for namespace in namespaces:
            tiers.index.retire(namespace)
            tiers.events.publish(Event(Change.PURGED, namespace.id))
        if namespaces:
            if tiers.fleet:
                tiers.fleet.changes.begin_purge(namespaces)
            spawn_vital(self._run(tiers, namespaces))

    async def _run(self, tiers: Tiers, namespaces: Collection[Namespace]) -> None:
        await pause()
        await tiers.pins.remove_all(namespaces)
        for namespace, handles in tiers.index.scan(namespaces):
            self.count += int(np.count_nonzero(tiers.index.has(handles, STORED)))
            if tiers.fleet:  # A retired namespace's blocks leave without events.
                tiers.fleet.changes.note(namespace.id, tiers.index.keys(handles))
            tiers.drop(handles, "purged")
            await pause()
        if tiers.fleet:
            tiers.fleet.changes.end_purge()
            tiers.fleet.work.fire()
        while namespaces := [each for each in namespaces if any(each.blocks.values())]:
            await asyncio.sleep(0.02)
            for _, handles in tiers.index.scan(namespaces):
                tiers.drop(handles, "purged")
                await pause()
        if tiers.disk.writable:
            tiers.writer.catch_up()
        self.done = True
        tiers.changed.fire()


def purge_outdated(tiers: Tiers, namespaces: Collection[Namespace]) -> None:
    """Follows a purge that another node made."""
    Sweep(tiers, namespaces)
    if tiers.disk.opened:
        tiers.writer.ledger.purged(namespaces)
