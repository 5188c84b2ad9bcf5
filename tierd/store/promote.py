"""Promote, pin and unpin: they bring a chain into RAM ahead of its get, and keep it there."""

import asyncio
import math
from contextlib import closing

import numpy as np

from tierd.core.blocks import leading, padded
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import paced
from tierd.store.call import Call, Ids, Keys
from tierd.store.get import Getter
from tierd.store.lookup import Lookups
from tierd.store.uses import Step
from tierd.tiers.ram.tier import RamTier


class Promoter:
    """Reads chains into RAM through the get path, and hands them to prefetch holds or pins."""

    def __init__(self, index: NodeIndex, ram: RamTier, getter: Getter, lookups: Lookups) -> None:
        self._index, self._ram, self._getter, self._lookups = index, ram, getter, lookups
        self._pinning = asyncio.Lock()

    async def promote(self, call: Call, ids: Ids, keys: Keys) -> int:
        # Promoting more than RAM holds would only push out the chain's head.
        ram, tenant = self._ram, self._index.tenant_number(call.tenant)
        room = ram.shares.within_reach(tenant) - ram.pins.by_tenant[tenant]
        keys = keys[: await self._fitting(ids, keys, room)]
        if len(ids) > 1:  # With one namespace, the run stops at the first miss by itself.
            keys = keys[: (await self._lookups.find(call, ids, keys)).prefix]
        async for id in paced(ids, len(keys)):
            if run := await self._getter.open_run(call, Step.PREPARE, id, keys):
                with closing(run):
                    while len(piece := await run.next(room)):
                        ram.prefetches.add(run.namespace, piece, call.engine)
                        ram.release(piece)
        async for id in paced(ids, len(keys)):
            keys = keys[: leading(ram.here[self._index.find(id, keys)])]
        return len(keys)

    async def pin(self, call: Call, ids: Ids, keys: Keys, label: str, ttl: float) -> int:
        keys = keys[: (await self._lookups.find(call, ids, keys)).prefix]
        await self._check_pin_room(call, ids, keys, label)
        keys = keys[: await self.promote(call, ids, keys)]
        async with self._pinning:  # The lock keeps other pins from taking the room in a pause.
            await self._check_pin_room(call, ids, keys, label)
            async for id in paced(ids, len(keys)):
                handles = self._index.find(id, keys)
                keys = keys[: leading(self._ram.here[handles])]
                if len(handles := handles[: len(keys)]):
                    self._ram.pins.add(self._index.namespaces[id], label, handles, ttl or math.inf)
                    self._ram.prefetches.end(handles)
        return len(keys)

    async def unpin(self, ids: Ids, keys: Keys, label: str, whole_label: bool) -> int:
        unpinned = np.zeros(len(keys), bool)
        async for id in paced(ids, len(keys)):
            if namespace := self._index.namespaces.get(id):
                unpinned |= self._ram.pins.remove(namespace, label, namespace.find(keys))
                if whole_label:
                    self._ram.pins.remove_label(namespace, label)
        return int(unpinned.sum())

    async def _check_pin_room(self, call: Call, ids: Ids, keys: Keys, label: str) -> None:
        pins, needs = self._ram.pins, []
        async for id in paced(ids, len(keys)):
            if namespace := self._index.namespaces.get(id):
                needs.append(pins.need(namespace, label, namespace.find(keys)))
        pins.check_room(self._index.tenant_number(call.tenant), needs)

    async def _fitting(self, ids: Ids, keys: Keys, room: int) -> int:
        """How many leading keys fit in `room`, beside the pinned ones."""
        sizes = np.zeros(len(keys), np.int64)
        async for id in paced(ids, len(keys)):
            sizes += ~self._ram.pins.has(self._index.find(id, keys)) * padded(id.block_bytes)
        return leading(sizes.cumsum() <= room)
