"""A snapshot of the index, then its changes."""

from collections.abc import AsyncGenerator, Collection, Iterator

from tierd.core.blocks import NamespaceId, Tier
from tierd.index.events import Change, Event, Watcher
from tierd.index.node import IN_RAM
from tierd.runtime.tasks import pause
from tierd.store.tiers import Tiers


async def watch(
    tiers: Tiers, tenant: str | None, ids: Collection[NamespaceId]
) -> AsyncGenerator[Event, None]:
    """Changes queue from before the snapshot starts, so replaying them mends what it missed."""
    with tiers.events.watch(tenant, ids) as watcher:
        for event in _snapshot(tiers, tenant, watcher):
            if event.keys:
                yield event
            await pause()
        yield Event(Change.SYNCED)
        while True:
            yield await watcher.next()


def _snapshot(tiers: Tiers, tenant: str | None, watcher: Watcher) -> Iterator[Event]:
    index = tiers.index
    wanted = [each for id, each in index.namespaces.items() if watcher.wants(id)]
    for namespace, handles in index.scan(wanted):
        in_ram = index.keys(handles[index.has(handles, IN_RAM)])
        on_disk = index.keys(handles[tiers.disk.loadable(handles)])
        yield Event(Change.STORED, namespace.id, Tier.RAM, in_ram)
        yield Event(Change.STORED, namespace.id, Tier.DISK, on_disk)
    for engine in tiers.engines.of(tenant):
        for id in list(filter(watcher.wants, engine.blocks)):
            keys = list(engine.blocks.get(id, ()))
            for start in range(0, len(keys), 2048):
                yield Event(Change.STORED, id, Tier.GPU, keys[start : start + 2048], engine.pod)
