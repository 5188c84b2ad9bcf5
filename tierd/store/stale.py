"""Evicts the namespaces that were used longest ago, so that a new model can always store.

A namespace goes only after a newer one has stored something, so a refused call destroys nothing.
"""

import asyncio
import time
from heapq import nsmallest
from operator import attrgetter

from tierd.index.node import MAX_NAMESPACES, Namespace, NodeIndex
from tierd.runtime.tasks import pause, spawn_vital
from tierd.tiers.hierarchy import Hierarchy

_RETRY_SECONDS = 0.1


class StaleNamespaces:
    """Runs one task for each tenant that has more namespaces than its part of the limit."""

    def __init__(self, index: NodeIndex, tiers: Hierarchy) -> None:
        self._index, self._tiers = index, tiers
        self._running: set[int] = set()  # The tenants that have a task.

    def evict_some(self, tenant: int) -> None:
        """Starts to bring the tenant back to its part of the limit."""
        if tenant not in self._running:
            self._running.add(tenant)
            spawn_vital(self._run(tenant))

    async def _run(self, tenant: int) -> None:
        while stale := self._stale(tenant):
            started, dropped = time.monotonic(), False
            for namespace, handles in self._index.scan(stale):
                if namespace.used_at < started:  # Otherwise it has come back into use.
                    uses = namespace.uses
                    self._tiers.drop(handles, "index_full")
                    dropped |= namespace.uses < uses
                await pause()
            if not dropped:  # What is left is being written or read.
                await asyncio.sleep(_RETRY_SECONDS)
        self._running.remove(tenant)

    def _stale(self, tenant: int) -> list[Namespace]:
        """The tenant's namespaces beyond its most recent ones, unless they have pins."""
        own = [
            each
            for each in self._index.namespaces.values()
            if each.tenant == tenant and any(each.blocks.values())
        ]
        excess = len(own) - self._index.per_tenant(MAX_NAMESPACES)
        pinned = self._tiers.ram.pins.namespaces
        oldest = nsmallest(excess, own, key=attrgetter("used_at"))
        return [each for each in oldest if each not in pinned]
