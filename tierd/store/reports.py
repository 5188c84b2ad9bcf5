"""Report: takes what engines say about their own memory."""

from tierd.core.errors import OverLimit
from tierd.index.engines import Engine, Engines
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import paced
from tierd.store.call import Call, Ids, Keys
from tierd.store.uses import Step, Usage
from tierd.tiers.hierarchy import Hierarchy

_FULL = "gpu entries may take half of the index: raise index.max_blocks"


class Reports:
    """Has one method for each kind of report, and bounds the `gpu` entries that they add."""

    def __init__(self, index: NodeIndex, engines: Engines, tiers: Hierarchy, usage: Usage) -> None:
        self._index, self._engines, self._tiers, self._usage = index, engines, tiers, usage

    async def holds(self, call: Call, engine: Engine, ids: Ids, keys: Keys) -> None:
        """At the limit, an engine that has more entries gives way. A refusal changes nothing."""
        new = sum([len(engine.lacks(id, keys)) async for id in paced(ids, len(keys))])
        self._plan_room(engine, new)
        async for id in paced(ids, len(keys)):
            count = len(engine.lacks(id, keys))
            for donor, share in self._plan_room(engine, count):
                self._engines.give_up(donor, share)
            if not await self._tiers.make_index_room(count, call):
                raise OverLimit(_FULL)
            self._engines.add(engine, id, keys)

    async def uses(self, call: Call, ids: Ids, keys: Keys) -> None:
        async for id in paced(ids, len(keys)):
            handles, namespace = self._index.find(id, keys), self._index.namespaces.get(id)
            if namespace and len(handles := handles[handles != 0]):
                in_ram = self._tiers.ram.here[handles]
                self._usage.learn(call, namespace, Step.PREPARE, handles, in_ram)
                self._tiers.reuse(namespace, handles)

    async def dropped(self, engine: Engine, ids: Ids, keys: Keys) -> None:
        async for id in paced(ids, len(keys)):
            self._engines.remove(engine, id, keys)

    async def cleared(self, engine: Engine, ids: Ids) -> None:
        async for id in paced(ids, engine.count // len(ids)):
            self._engines.clear(engine, id)

    def _plan_room(self, engine: Engine, new: int) -> list[tuple[Engine, int]]:
        """Which engines give up how many entries, so that `new` more fit. Raises OverLimit.

        No engine is left with fewer than the one that reports, so a flood displaces nobody.
        """
        limit = self._index.per_tenant(self._index.max_blocks // 2)
        rivals = list(self._engines.of(engine.tenant if self._index.tenants else None))
        excess, plan = sum(each.count for each in rivals) + new - limit, []
        for rival in sorted(rivals, key=lambda each: -each.count) if new else ():
            if (share := min(excess, rival.count - engine.count - new)) > 0:
                plan.append((rival, share))
                excess -= share
        if new and excess > 0:
            raise OverLimit(_FULL)
        return plan
