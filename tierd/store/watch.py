"""Watch: streams a snapshot of the index, and then its changes."""

from collections.abc import AsyncGenerator, Iterator

from tierd.core.blocks import Tier
from tierd.index.engines import Engines
from tierd.index.events import Change, Event, Events, Watcher
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import pause
from tierd.store.call import Ids
from tierd.tiers.hierarchy import Hierarchy


class Watches:
    """Changes queue from before the snapshot starts, so replaying them mends what it missed."""

    def __init__(self, index: NodeIndex, engines: Engines, events: Events, tiers: Hierarchy):
        self._index, self._engines, self._events, self._tiers = index, engines, events, tiers

    async def watch(self, tenant: str | None, ids: Ids) -> AsyncGenerator[Event, None]:
        """No tenant stands for all tenants, and no `ids` for all of their namespaces."""
        with self._events.watch(tenant, set(ids)) as watcher:
            for event in self._snapshot(tenant, watcher):
                if event.keys:
                    yield event
                await pause()
            yield Event(Change.SYNCED)
            while True:
                yield await watcher.next()

    def _snapshot(self, tenant: str | None, watcher: Watcher) -> Iterator[Event]:
        index, tiers = self._index, self._tiers
        wanted = [each for id, each in index.namespaces.items() if watcher.wants(id)]
        for namespace, handles in index.scan(wanted):
            # All the keys are read before the first pause, in which a handle could be reused.
            found = [(Tier.RAM, index.keys(handles[tiers.ram.here[handles]]))]
            found += [(tier.name, index.keys(handles[tier.has(handles)])) for tier in tiers.local]
            yield from (Event(Change.STORED, namespace.id, name, keys) for name, keys in found)
        for engine in self._engines.of(tenant):
            for id in list(filter(watcher.wants, engine.blocks)):
                keys = list(engine.blocks.get(id, ()))
                for start in range(0, len(keys), 2048):
                    yield Event(Change.STORED, id, Tier.GPU, keys[start : start + 2048], engine.pod)
