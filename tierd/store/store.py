"""The operations on blocks.

None of them may be cancelled: a copy or a read runs on in its thread, and the memory that it uses
must stay held until it ends. To end one early, move its call's deadline.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from tierd.core.blocks import Handles, NamespaceId, Tier, leading, padded, pair
from tierd.index.engines import Engine
from tierd.index.node import IN_RAM, Namespace
from tierd.runtime import metrics
from tierd.runtime.tasks import paced, pause
from tierd.store.call import Call
from tierd.store.demote import Demoter
from tierd.store.lookups import Lookups
from tierd.store.promoter import Promoter
from tierd.store.purge import purge_outdated
from tierd.store.put import Putter
from tierd.store.reports import Reports
from tierd.store.stale import StaleNamespaces
from tierd.store.tiers import Tiers
from tierd.store.uses import Step
from tierd.transfer.windows import FEW_KEYS, Copies, Copy, Endpoint

Keys = Sequence[bytes]
Ids = Sequence[NamespaceId]


class Store:
    def __init__(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self.lookups = Lookups(tiers)
        self.demoter = Demoter(tiers)
        self.reports = Reports(tiers)
        self._index, self._ram = tiers.index, tiers.ram
        self._pinning = asyncio.Lock()
        self._putter = Putter(tiers)
        self._promoter = Promoter(tiers)
        tiers.generations.on_outdated = partial(purge_outdated, tiers)
        tiers.index.on_crowded = StaleNamespaces(tiers).evict_some

    async def put(
        self, call: Call, id: NamespaceId, keys: Keys, parent: bytes, source: Endpoint
    ) -> int:
        with self._index.open(id) as namespace:
            if not namespace.generation and namespace.is_empty:
                await self._settle_generation(call, namespace)
            namespace.model = call.model or namespace.model
            namespace.key_scheme = call.key_scheme or namespace.key_scheme
            return await self._putter.put(call, namespace, keys, parent, source)

    async def get(self, call: Call, id: NamespaceId, keys: Keys, target: Endpoint) -> list[Any]:
        """Copies the leading run into `target`, promoting as needed. Returns their sources."""
        if len(keys) > FEW_KEYS:
            await pause()
        run = await self._promoter.open(call, Step.GET, id, keys)
        if not run:
            return []
        namespace, size, copies = (
            run.namespace,
            id.block_bytes,
            Copies(target, lambda n: call.on_progress and call.on_progress(n)),
        )
        room, offset, sources = self._ram.shares.assured[namespace.tenant], 0, list[int]()

        def finish(piece: Handles, count: int) -> None:
            sources.extend(self._served(call, namespace, piece[:count]))
            self._ram.release(piece)

        try:
            while run.goes_on and await copies.wait(1):
                if not len(piece := await run.next(target.piece_bytes(room))):
                    break
                extents = self._ram.places(namespace, piece).payload(size)
                moves = list(pair([(offset, len(piece) * size)], extents))
                copy = Copy(moves, False, call.tenant, self.tiers.ram_reads)
                copies.start(len(piece), copy, partial(finish, piece))
                offset += len(piece) * size
        finally:
            run.close()
            await copies.end()
        return sources

    async def promote(self, call: Call, ids: Ids, keys: Keys) -> int:
        # More than RAM holds would only push out the head.
        tenant = self._index.tenant_number(call.tenant)
        room = self._ram.shares.within_reach(tenant) - self.tiers.pins.by_tenant[tenant]
        keys = keys[: await self._fitting(ids, keys, room)]
        if len(ids) > 1:  # or the promoter stops at the first miss by itself
            keys = keys[: (await self.lookups.find(call, ids, keys)).prefix]
        async for id in paced(ids, len(keys)):
            if run := await self._promoter.open(call, Step.PREPARE, id, keys):
                with closing(run):
                    while len(piece := await run.next(room)):
                        self.tiers.leases.add(run.namespace, piece, call.engine)
                        self._ram.release(piece)
        return await self._in_ram(ids, keys)

    async def pin(self, call: Call, ids: Ids, keys: Keys, label: str, ttl: float) -> int:
        keys = keys[: (await self.lookups.find(call, ids, keys)).prefix]
        await self._check_pin_room(call, ids, keys, label)
        keys = keys[: await self.promote(call, ids, keys)]
        async with self._pinning:  # so that the room is still there after each pause
            await self._check_pin_room(call, ids, keys, label)
            async for id in paced(ids, len(keys)):
                handles = self._index.find(id, keys)
                keys = keys[: leading(self._index.has(handles, IN_RAM))]
                if len(handles := handles[: len(keys)]):
                    self.tiers.pins.add(self._index.namespaces[id], label, handles, ttl or math.inf)
                    self.tiers.leases.end(handles)
        return len(keys)

    async def unpin(self, ids: Ids, keys: Keys, label: str) -> int:
        unpinned = np.zeros(len(keys), bool)
        async for id in paced(ids, len(keys)):
            if namespace := self._index.namespaces.get(id):
                unpinned |= self.tiers.pins.remove(namespace, label, namespace.find(keys))
        return int(unpinned.sum())

    def detach(self, engine: Engine) -> None:
        self.tiers.leases.end_all_of(engine)
        self.tiers.engines.leave(engine)

    async def _settle_generation(self, call: Call, namespace: Namespace) -> None:
        """Runs before a namespace's first blocks, so that no clock must order them and a purge."""
        shared, fleet = self.tiers.shared, self.tiers.fleet
        if shared.settings.url:
            await shared.ask_generation(namespace.id, call.deadline)
        elif fleet and fleet.link.answers:  # It tells of every purge without being asked.
            self.tiers.generations.confirm(namespace.id)

    def _served(self, call: Call, namespace: Namespace, piece: Handles) -> bytes:
        """Notes that these blocks were loaded, and returns the tier that each came from."""
        sources = self.tiers.origin[piece].tobytes()
        self.tiers.leases.end(piece)
        if call.pod and sources:
            self.tiers.own(namespace, piece, call.pod)
        if sources.count(Tier.RAM) < len(sources):
            self.tiers.origin[piece] = Tier.RAM
        for tier in set(sources):
            metrics.series(metrics.SERVED_BLOCKS, Tier(tier).label).inc(sources.count(tier))
        return sources

    async def _check_pin_room(self, call: Call, ids: Ids, keys: Keys, label: str) -> None:
        pins, needs = self.tiers.pins, []
        async for id in paced(ids, len(keys)):
            if namespace := self._index.namespaces.get(id):
                needs.append(pins.need(namespace, label, namespace.find(keys)))
        pins.check_room(self._index.tenant_number(call.tenant), needs)

    async def _fitting(self, ids: Ids, keys: Keys, room: int) -> int:
        """How many leading keys fit in `room`, beside the pinned ones."""
        sizes = np.zeros(len(keys), np.int64)
        async for id in paced(ids, len(keys)):
            sizes += ~self.tiers.pins.has(self._index.find(id, keys)) * padded(id.block_bytes)
        return leading(sizes.cumsum() <= room)

    async def _in_ram(self, ids: Ids, keys: Keys) -> int:
        async for id in paced(ids, len(keys)):
            keys = keys[: leading(self._index.has(self._index.find(id, keys), IN_RAM))]
        return len(keys)
