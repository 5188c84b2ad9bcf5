"""RAM and the tiers below it, in order, and the questions that concern all of them at once."""

import asyncio
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import RAM_RANK, Handles, Mask, Places, Ranks, Tier, every, some
from tierd.index.engines import Engines
from tierd.index.node import Namespace, NodeIndex
from tierd.policy.base import Above
from tierd.runtime import metrics
from tierd.runtime.tasks import Waiter, pause, spawn_vital
from tierd.settings.tenants import TenantSettings
from tierd.tiers.base import LocalTier, LowerTier, Peers, RemoteTier, WritableTier
from tierd.tiers.ram.tier import RamTier
from tierd.tiers.residency import OLDEST, TICKS_PER_SECOND

log = logging.getLogger(__name__)

_HELD_SECONDS = 0.2  # Eviction tries again after this long, if the blocks over a quota are held.


class Hierarchy:
    """The node's tiers, fastest first. A tier's rank is its place: 1 is RAM, and 0 is a miss."""

    def __init__(self, ram: RamTier, index: NodeIndex, engines: Engines) -> None:
        self.ram, self._index, self._engines = ram, index, engines
        # This hears of blocks that have left the node: their last tier, and why it dropped them.
        # Their index entries last until it returns.
        self.on_left: Callable[[Handles, Tier, str], None] = lambda *_: None
        self._evicting: asyncio.Task[None] | None = None
        self.set_lower([])

    def set_lower(self, tiers: Sequence[LowerTier]) -> None:
        """Ranks the lower tiers. They cannot come with the constructor: some need this object."""
        self.lower = dict(enumerate(tiers, start=RAM_RANK + 1))  # The keys are the ranks.
        for rank, tier in self.lower.items():
            tier.rank = rank
        self.local = [tier for tier in tiers if isinstance(tier, LocalTier)]
        self.remote = [tier for tier in tiers if isinstance(tier, RemoteTier)]
        self.writable = [tier for tier in tiers if isinstance(tier, WritableTier)]
        self.peers = next((tier for tier in tiers if isinstance(tier, Peers)), None)
        self.residencies = [self.ram, *(tier.residency for tier in self.local)]
        for residency in self.residencies:
            residency.on_dropped = partial(self._dropped, residency.tier)
        for each in self.local:
            each.residency.facts.above = Above(self.ram.here, self.ram.holds)
            others = [tier for tier in self.local if tier.name is each.name and tier is not each]
            each.residency.namesakes = [tier.has for tier in others]
        self.health_changes = [tier.health.changed for tier in tiers]
        # A table for `bytes.translate`, from ranks to the API's numbers for the tiers.
        self.names = bytes([Tier.NONE, Tier.RAM, *(tier.name for tier in tiers)]).ljust(256, b"\0")

    @property
    def can_ask_remote(self) -> bool:
        return any(tier.can_answer for tier in self.remote)

    @property
    def first_writable(self) -> WritableTier | None:
        """The highest tier that takes writes now."""
        return next((tier for tier in self.writable if tier.health.writable), None)

    @property
    def throttling(self) -> list[WritableTier]:
        """The tiers whose held RAM counts against puts. A failed one counts only beside another."""
        tiers = [tier for tier in self.writable if tier.makes_puts_wait or not tier.health.writable]
        return tiers if any(tier.health.writable for tier in tiers) else []

    @property
    def last_purge(self) -> int:
        return max((tier.last_purge for tier in self.local), default=0)

    def speeds(self) -> tuple[float, float]:
        """The seconds that it takes to load a byte from RAM, and from the slowest local tier."""
        slowest = self.local[-1].meter if self.local else self.ram.reads
        return self.ram.reads.seconds_per_byte, slowest.seconds_per_byte

    def local_ranks(self, handles: Handles) -> Ranks:
        """The fastest of this node's own tiers that could load each block."""
        return self._ranks(handles, self.local)

    def ranks(self, handles: Handles) -> Ranks:
        """Like `local_ranks`, for blocks that the remote tiers have just been asked about."""
        return self._ranks(handles, list(self.lower.values()))

    def ages(self, handles: Handles) -> NDArray[np.uint32]:
        """The ticks since each block's last use on any of this node's tiers. Any thread may ask."""
        ages = np.full(len(handles), OLDEST, np.uint32)
        for each in self.residencies:
            np.minimum(ages, each.ages(handles), out=ages, where=each.here[handles])
        return ages

    def last_uses(self, handles: Handles) -> NDArray[np.float64]:
        return time.time() - self.ages(handles) / TICKS_PER_SECOND

    def save(self, namespace: Namespace, chain: Handles, demanded: bool = False) -> None:
        for tier in self.writable:
            tier.save(namespace, chain, demanded)

    def save_locally(self, namespace: Namespace, handles: Handles, demanded: bool = False) -> None:
        """Like `save`, to this node's own tiers, for blocks that no put has waited for room for."""
        most = self.ram.shares.max_unwritten(namespace.tenant) - len(handles) * namespace.stride
        for tier in self.writable:
            if isinstance(tier, LocalTier):
                if demanded or tier.ram_held[namespace.tenant] <= max(0, most):
                    tier.save(namespace, handles, demanded)
                else:
                    tier.catch_up()

    def is_safe(self, handles: Handles) -> Mask:
        """Which blocks some lower tier has written."""
        safe = np.zeros(len(handles), bool)
        for tier in self.writable:
            safe |= tier.is_safe(handles)
        return safe

    def use(self, handles: Handles) -> None:
        """Tells this node's eviction policies that a call has touched these blocks."""
        for residency in self.residencies:
            residency.use(handles)

    def reuse(self, namespace: Namespace, chain: Handles) -> None:
        """Like `use`, for a hit, of which the remote tiers hear too."""
        self.use(chain)
        for tier in self.remote:
            tier.used(namespace, chain)

    def drop(self, handles: Handles, reason: str) -> None:
        """Drops blocks from this node, except those that are pinned or being copied."""
        self.ram.prefetches.end(handles)
        for residency in self.residencies:
            residency.drop(handles, reason)

    def set_tenants(self, tenants: Sequence[TenantSettings]) -> None:
        """Applies a new list of tenants at once."""
        index, moves = self._index, defaultdict(list)
        for namespace, number in index.list_tenants([each.name for each in tenants]).items():
            moves[namespace.tenant, number].append(namespace)
        self.ram.set_quotas({index.tenants[each.name]: each.ram_quota for each in tenants})
        for tier in self.local:
            quotas = {index.tenants[each.name]: each.disk_quota for each in tenants}
            tier.residency.set_quotas(quotas)
        for (old, new), namespaces in moves.items():
            for residency in self.residencies:
                residency.move(namespaces, old, new)
            for namespace in namespaces:
                index.renumber(namespace)
        self.ram.pins.follow_tenants()
        self.apply_quotas()

    def apply_quotas(self) -> None:
        """Starts to evict what is over a quota."""
        self._evicting = self._evicting or spawn_vital(self._evict_over_quotas())

    async def borrow(
        self, namespace: Namespace, handles: Handles, until: ExitStack
    ) -> tuple[Mask, Places]:
        """Puts this node's blocks where a thread can send them elsewhere, without promoting them.

        The caller holds their index entries. Returns which blocks can be had now, and where in
        the arena those stay until `until` closes.
        """
        ram, there = self.ram, self.ram.here[handles]
        until.enter_context(ram.holding(handles[there]))
        places = ram.places(namespace, handles)
        places.splits = ram.places(namespace, handles[there]).splits
        for tier in self.local:
            cold = ~there & tier.has(handles)
            if cold.any() and (scratch := ram.reserve(namespace, int(cold.sum()))) is not None:
                until.callback(ram.cancel, namespace, scratch)
                there[cold] = await tier.read(namespace, handles[cold], scratch)
                places.offsets[cold] = scratch.offsets
                places.splits |= scratch.splits
        return there, places[there]

    async def make_index_room(self, count: int, waiter: Waiter) -> bool:
        """Evicts blocks until `count` more entries fit. Returns False if time runs out."""
        index = self._index
        freed = index.freed, self._engines.freed, *(each.freed for each in self.residencies)
        while (excess := index.count + self._engines.count + count - index.max_blocks) > 0:
            if not self._evict_entries(excess) and not await waiter.wait(*freed):
                return False
            if excess > 1024:
                await asyncio.sleep(0)
        return True

    async def flush(self, deadline: float) -> None:
        if not all([await tier.flush(deadline) for tier in self.writable]):
            unwritten = max(tier.status().unwritten_bytes for tier in self.writable)
            log.warning("exiting with %d bytes unwritten", unwritten)

    def _ranks(self, handles: Handles, tiers: Sequence[LowerTier]) -> Ranks:
        ranks = self.ram.here[handles].view(np.uint8)
        for tier in tiers:
            if not every(ranks) and some(found := tier.has(handles)):
                ranks[found & ~ranks.astype(bool)] = tier.rank
        return ranks

    async def _evict_over_quotas(self) -> None:
        for residency in self.residencies:
            while residency.evict_over_quota():
                await pause()
        shares = [each.shares for each in self.residencies]
        if any(each.over_quota(tenant, 0) for each in shares for tenant in range(len(each.used))):
            await asyncio.sleep(_HELD_SECONDS)
            self._evicting = spawn_vital(self._evict_over_quotas())
        else:
            self._evicting = None

    def _evict_entries(self, count: int) -> bool:
        """Evicts from the tenant that has the most, lowest tier first. False if all is held."""
        entries = list(map(max, zip(*(each.shares.blocks for each in self.residencies))))
        for tenant in sorted(range(len(entries)), key=entries.__getitem__, reverse=True):
            for at, residency in reversed(list(enumerate(self.residencies))):
                victims = residency.evict(sys.maxsize, count, "index_full", tenant)
                if victims is not None:
                    for higher in self.residencies[:at]:
                        higher.drop(victims, "index_full")
                    return True
            if self.ram.on_all_held(tenant):
                return True
        return False

    def _dropped(self, name: Tier, handles: Handles, reason: str) -> None:
        if not every(stored := self._index.is_stored(handles)):
            self.on_left(handles[~stored], name, reason)
        for local in self.local if name is Tier.RAM else ():
            local.residency.reconsider(handles)
        if name is Tier.RAM and self.writable and reason in ("full", "quota", "requested"):
            below = self.is_safe(handles)
            for tier in self.writable:
                if tier.health.error:  # A full tier still has what it has written.
                    below |= tier.has(handles)
            metrics.series(metrics.DEMOTIONS, reason).inc(int(np.count_nonzero(below)))
