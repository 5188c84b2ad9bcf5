"""Answers where blocks are. Nothing here moves or holds one."""

import asyncio
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Mask, NamespaceId, Tier, every, fingerprints, leading
from tierd.index.node import ON_DISK
from tierd.runtime import metrics
from tierd.runtime.tasks import paced, pause, per_turn
from tierd.store.call import Call
from tierd.store.tiers import Tiers

_REMEMBERED_REQUESTS = 16_384


class Found(NamedTuple):
    tiers: NDArray[np.uint8]
    prefix: int
    load_seconds: float


class Lookups:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index = tiers, tiers.index
        self._counted: dict[int, int] = {}  # how many keys, by request; oldest first

    async def lookup(self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes]) -> Found:
        each = await self._each(call, ids, keys)
        found = self._combine(ids, each)
        if len(ids) > per_turn(len(keys)):
            async for id in paced(ids if keys else (), len(keys)):
                self._note(call, [id], keys, found.prefix)
        elif keys:  # After the answer has gone, and still before the caller's next call.
            asyncio.get_running_loop().call_soon(self._note, call, ids, keys, found.prefix)
        if keys and (skip := self._already_counted(call, ids[0], keys)) < len(keys):
            tiers, tenant = found.tiers[skip:].tobytes(), metrics.tenant_label(call.tenant)
            for tier in set(tiers):
                metrics.series(metrics.LOOKUP_BLOCKS, Tier(tier).label).inc(tiers.count(tier))
            misses = tiers.count(Tier.NONE)
            metrics.series(metrics.TENANT_LOOKUP_BLOCKS, tenant, "hit").inc(len(tiers) - misses)
            if misses:
                metrics.series(metrics.TENANT_LOOKUP_BLOCKS, tenant, "miss").inc(misses)
                self._count_misses(call, ids, keys[skip:], each[:, skip:])
        return found

    async def find(
        self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes], peers: bool = True
    ) -> Found:
        """Like `lookup`, but it counts as none."""
        return self._combine(ids, await self._each(call, ids, keys, peers))

    def _note(
        self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes], prefix: int
    ) -> None:
        for id in ids:
            self._tiers.uses.lookup(call.request_id, id, fingerprints(id, keys), prefix)

    async def _each(
        self, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes], peers: bool = True
    ) -> NDArray[np.uint8]:
        """A row of tiers for each namespace."""
        each = np.empty((len(ids), len(keys)), np.uint8)
        step, wanted = per_turn(len(keys)), np.ones(len(keys), bool)
        for start in range(0, len(ids), step):
            if start:
                # Once one namespace lacks a key, other nodes need not be asked about it again.
                wanted &= each[start - step : start].all(axis=0)
                await pause()
            some, rows = ids[start : start + step], each[start : start + step]
            for at, id in enumerate(some):
                rows[at] = self._tiers.best(self._index.find(id, keys))
            # More questions at once would wait for each other, and pass for a silent tier.
            if not every(rows) and self._tiers.can_ask_elsewhere:
                await asyncio.gather(
                    *(self._add_others(call, *row, keys, wanted, peers) for row in zip(some, rows))
                )
        # A lower tier may hold blocks that are larger than RAM, and a get goes through RAM.
        for row, id in enumerate(ids):
            if id.block_bytes > self._tiers.ram.limit(id.tenant):
                each[row] = Tier.NONE
        return each

    async def _add_others(
        self,
        call: Call,
        id: NamespaceId,
        row: NDArray[np.uint8],
        keys: Sequence[bytes],
        wanted: Mask,
        peers: bool,
    ) -> None:
        tiers, namespace = self._tiers, self._index.namespaces.get(id)
        if peers and tiers.peers:
            missing = wanted & (row == Tier.NONE)
            lives = await tiers.peers.find(id, list(compress(keys, missing)), call.deadline)
            row[missing] = (lives != 0) * Tier.PEER
        missing = wanted & (row == Tier.NONE)
        there = await tiers.shared.find(id, list(compress(keys, missing)), call.deadline)
        if namespace and namespace.purged:  # asking can bring news of another node's purge
            row[:] = Tier.NONE
        row[missing] = there * Tier.SHARED

    def _combine(self, ids: Sequence[NamespaceId], each: NDArray[np.uint8]) -> Found:
        # The slowest tier, if all have the key.
        tiers = each[0] if len(ids) == 1 else each.max(axis=0) * each.all(axis=0)
        prefix = leading(tiers)
        rows = [(each[row, :prefix].tobytes(), id.block_bytes) for row, id in enumerate(ids)]
        seconds = self._tiers.ram_reads.estimate(prefix * sum([size for _, size in rows]))
        for tier, lower in self._tiers.lower.items():
            if cold := sum([row.count(tier) * size for row, size in rows]):
                seconds = max(seconds, lower.meter.estimate(cold))  # reading and copying overlap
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
        absent = int(np.count_nonzero(nowhere))
        reasons = {"partial": len(keys) - int(np.count_nonzero(each.all(axis=0))) - absent}
        if namespace and self._tiers.disk.health.error:
            stuck = self._index.has(namespace.find(keys), ON_DISK) & nowhere
            reasons["tier_failed"] = int(stuck.sum())
        reasons["absent" if namespace else "unknown_namespace"] = absent - reasons.get(
            "tier_failed", 0
        )
        model = metrics.model_label(call.model or (namespace.model if namespace else ""))
        for reason, count in reasons.items():
            if count:
                metrics.series(metrics.LOOKUP_MISSES, reason, model).inc(count)
