"""Frees blocks from RAM once every healthy lower tier has them."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress

import numpy as np

from tierd.core.blocks import Handles, Mask, NamespaceId
from tierd.core.errors import NoLowerTier, TierFailed
from tierd.index.node import (
    IN_RAM,
    ON_DISK,
    ON_SHARED,
    OWED_TO_SHARED,
    STORED,
    UNWRITTEN,
    Namespace,
)
from tierd.runtime.tasks import paced
from tierd.store.call import Call
from tierd.store.tiers import Tiers


class Demoter:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index = tiers, tiers.index

    def check_lower_tier(self) -> None:
        disk, shared = self._tiers.disk, self._tiers.shared
        if not (disk.settings.path or shared.settings.url):
            raise NoLowerTier(
                "there is no tier below RAM to demote to: set disk.path or shared.url"
            )
        if not (disk.writable or shared.link.writable):
            errors = "; ".join(filter(None, (disk.health.error, shared.health.error)))
            raise TierFailed(
                f"the tier below RAM is marked failed: {errors or 'it is not open yet'}"
            )

    async def demote(self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes]) -> int:
        tiers, index, safe = self._tiers, self._index, np.ones(len(keys), bool)
        with ExitStack() as stack:
            batches = []
            async for id in paced(ids, len(keys)):
                namespace, found = index.namespaces.get(id), index.find(id, keys)
                batches.append((namespace, found))
                if namespace and len(handles := found[found != 0]):
                    index.retain(handles)
                    stack.callback(index.release, handles)
                    tiers.save(namespace, handles, demanded=True)
            async for namespace, handles in paced(batches, len(keys)):
                if namespace:
                    await self._leave_ram(call, namespace, handles)
            async for id, (_, handles) in paced(zip(ids, batches), len(keys)):
                # Of a block that has left this node, only the shared tier knows.
                below, gone = np.zeros(len(keys), bool), ~index.has(handles, STORED)
                below[gone] = await tiers.shared.find(id, list(compress(keys, gone)), call.deadline)
                below |= index.has(handles, ON_DISK) & self._is_safe(handles)
                safe &= below & ~index.has(handles, IN_RAM)
        return int(safe.sum())

    async def _leave_ram(self, call: Call, namespace: Namespace, handles: Handles) -> None:
        tiers, index = self._tiers, self._index
        while True:
            tiers.leases.end(handles)
            safe = self._is_safe(handles)
            tiers.ram.drop(handles[safe], "requested")
            in_use = safe & index.has(handles, IN_RAM) & ~tiers.pins.has(handles)
            coming = self._coming()
            unwritten = index.has(handles, coming) & index.has(handles, STORED)
            if not coming or namespace.purged or not (in_use | unwritten).any():
                return
            if not await tiers.changed.wait(call.deadline):
                return

    def _coming(self) -> int:
        """The flags of a block that a healthy lower tier has yet to write."""
        disk, shared = self._tiers.disk, self._tiers.shared.link
        return UNWRITTEN * disk.writable | OWED_TO_SHARED * shared.writable

    def _is_safe(self, handles: Handles) -> Mask:
        there = ON_DISK | ON_SHARED * self._tiers.shared.link.writable
        return self._index.has(handles, there) & ~self._index.has(handles, self._coming())
