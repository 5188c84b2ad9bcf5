"""Demote: frees blocks from RAM once every healthy lower tier has them."""

from contextlib import ExitStack
from itertools import compress

import numpy as np

from tierd.core.blocks import Handles, Mask, NamespaceId
from tierd.core.errors import NoLowerTier, TierFailed
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime.tasks import paced
from tierd.store.call import Call, Ids, Keys
from tierd.tiers.base import RemoteTier
from tierd.tiers.hierarchy import Hierarchy


class Demoter:
    """Asks the writable tiers to save blocks, waits for them, and drops the blocks from RAM."""

    def __init__(self, index: NodeIndex, tiers: Hierarchy) -> None:
        self._index, self._tiers, self._ram = index, tiers, tiers.ram

    def check_lower_tier(self) -> None:
        if not self._tiers.writable:
            raise NoLowerTier(NoLowerTier.ADVICE)
        if not self._tiers.first_writable:
            errors = "; ".join(filter(None, (tier.health.error for tier in self._tiers.writable)))
            raise TierFailed(
                f"the tier below RAM is marked failed: {errors or 'it is not open yet'}"
            )

    async def demote(self, call: Call, ids: Ids, keys: Keys) -> int:
        """Returns how many of the keys have left RAM and are safe below it, in every namespace."""
        index, demoted = self._index, np.ones(len(keys), bool)
        with ExitStack() as stack:
            batches = []
            async for id in paced(ids, len(keys)):
                namespace, found = index.namespaces.get(id), index.find(id, keys)
                batches.append((namespace, found))
                if namespace and len(handles := found[found != 0]):
                    stack.enter_context(index.holding(handles))
                    self._tiers.save(namespace, handles, demanded=True)
            async for namespace, handles in paced(batches, len(keys)):
                if namespace:
                    await self._leave_ram(call, namespace, handles)
            async for id, (_, handles) in paced(zip(ids, batches), len(keys)):
                below = await self._on_remote(call, id, keys, ~index.is_stored(handles))
                safe = self._tiers.is_safe(handles) & ~self._owed(handles)
                below |= index.is_stored(handles) & safe
                demoted &= below & ~self._ram.here[handles]
        return int(demoted.sum())

    async def _leave_ram(self, call: Call, namespace: Namespace, handles: Handles) -> None:
        ram, tiers = self._ram, self._tiers
        progress = ram.freed, *(tier.wrote for tier in tiers.writable), *tiers.health_changes
        while True:
            ram.prefetches.end(handles)
            safe = tiers.is_safe(handles) & ~(owed := self._owed(handles))
            ram.drop(handles[safe], "requested")
            in_use = safe & ram.here[handles] & ~ram.pins.has(handles)
            unwritten = owed & self._index.is_stored(handles)
            if not tiers.first_writable or namespace.purged or not (in_use | unwritten).any():
                return
            if not await call.wait(*progress):
                return

    async def _on_remote(self, call: Call, id: NamespaceId, keys: Keys, gone: Mask) -> Mask:
        """Asks where blocks that have left this node are, since the index no longer knows."""
        there = np.zeros(len(keys), bool)
        for tier in self._tiers.writable:
            if isinstance(tier, RemoteTier):
                asked = gone & ~there
                there[asked] = await tier.find(id, list(compress(keys, asked)), call.deadline) != 0
        return there

    def _owed(self, handles: Handles) -> Mask:
        """Which blocks a healthy lower tier has yet to write."""
        owed = np.zeros(len(handles), bool)
        for tier in self._tiers.writable:
            owed |= tier.owes(handles) & tier.health.writable
        return owed
