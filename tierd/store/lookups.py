"""Answers where blocks are. Nothing here moves or holds one."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd import metrics
from tierd.blocks import NamespaceId, Tier, leading
from tierd.index.node import ON_DISK
from tierd.store.call import Call
from tierd.store.tiers import Tiers

_REMEMBERED_REQUESTS = 16_384


class Found(NamedTuple):
    tiers: NDArray[np.uint8]
    prefix: int
    load_seconds: float


class Holder(NamedTuple):
    pod: str
    tier: Tier
    prefix: int
    load_seconds: float


class Lookups:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index = tiers, tiers.index
        self._counted: dict[int, int] = {}  # how many keys, by request; oldest first

    async def lookup(self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes]) -> Found:
        each = await self._each(ids, keys)
        found = self._combine(ids, each)
        if keys and (skip := self._already_counted(call, ids[0], keys)) < len(keys):
            counts = np.bincount(found.tiers[skip:]).tolist()
            for tier, count in enumerate(counts):
                if count:
                    metrics.LOOKUP_BLOCKS.labels(Tier(tier).label).inc(count)
            if counts[Tier.NONE]:
                self._count_misses(call, ids, keys[skip:], each[:, skip:])
        return found

    async def prefix(self, ids: Sequence[NamespaceId], keys: Sequence[bytes]) -> int:
        return self._combine(ids, await self._each(ids, keys)).prefix

    async def locate(self, ids: Sequence[NamespaceId], keys: Sequence[bytes]) -> list[Holder]:
        holders = [
            Holder(engine.pod, Tier.GPU, min(engine.prefix(id, keys) for id in ids), 0.0)
            for engine in self._tiers.engines.of(ids[0].tenant)
        ]
        tiers, prefix, seconds = self._combine(ids, await self._each(ids, keys))
        if prefix:
            (pod,) = self._index.owners.get(self._index.find(ids[0], [keys[prefix - 1]]))
            holders.append(Holder(pod, Tier(tiers[:prefix].max()), prefix, seconds))
        holders = [holder for holder in holders if holder.prefix]
        return sorted(holders, key=lambda holder: (-holder.prefix, holder.tier))

    async def _each(self, ids: Sequence[NamespaceId], keys: Sequence[bytes]) -> NDArray[np.uint8]:
        """A row of tiers for each namespace."""
        rows: list[NDArray[np.uint8]] = []
        for id in ids:
            if rows:
                await asyncio.sleep(0)
            # The disk may hold blocks from when RAM was larger, and a get goes through RAM.
            loadable = id.block_bytes <= self._tiers.ram.space.capacity
            rows.append(self._tiers.best(self._index.find(id, keys)) * loadable)
        return np.stack(rows)

    def _combine(self, ids: Sequence[NamespaceId], each: NDArray[np.uint8]) -> Found:
        tiers = each.max(axis=0) * each.all(axis=0)  # the slowest, if all have the key
        prefix = leading(tiers != Tier.NONE)
        size = prefix * sum(id.block_bytes for id in ids)
        cold = sum(
            np.count_nonzero(row[:prefix] == Tier.DISK) * id.block_bytes
            for id, row in zip(ids, each)
        )
        # Reading and copying overlap.
        seconds = max(
            self._tiers.ram_reads.estimate(size), self._tiers.disk.meter.estimate(int(cold))
        )
        return Found(tiers, prefix, seconds)

    def _already_counted(self, call: Call, id: NamespaceId, keys: Sequence[bytes]) -> int:
        if not call.request_id:
            return 0
        request = hash((call.request_id, id, keys[0]))
        counted = self._counted.pop(request, 0)
        self._counted[request] = max(counted, len(keys))
        if len(self._counted) > _REMEMBERED_REQUESTS:
            del self._counted[next(iter(self._counted))]
        return counted

    def _count_misses(
        self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes], each: NDArray[np.uint8]
    ) -> None:
        namespace = self._index.namespaces.get(ids[0])
        nowhere = ~each.any(axis=0)
        absent = int(nowhere.sum())
        reasons = {"partial": int((~each.all(axis=0)).sum()) - absent}
        if namespace and not self._tiers.disk.health.readable:
            stuck = self._index.has(namespace.find(keys), ON_DISK) & nowhere
            reasons["tier_failed"] = int(stuck.sum())
        reasons["absent" if namespace else "unknown_namespace"] = absent - reasons.get(
            "tier_failed", 0
        )
        model = metrics.model_label(call.model or (namespace.model if namespace else ""))
        for reason, count in reasons.items():
            if count:
                metrics.LOOKUP_MISSES.labels(reason, model).inc(count)
