"""The bookkeeping of one local tier: which block lies where, what is held, and what goes next."""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import ONE, Extent, Handles, Places, Tier, every, without_repeats
from tierd.core.columns import column
from tierd.index import node
from tierd.index.events import Change, Event, Events
from tierd.index.node import Namespace, NodeIndex
from tierd.policy.base import Facts, Policy
from tierd.runtime import metrics
from tierd.runtime.tasks import Signal
from tierd.store.shares import Shares
from tierd.tiers.space import Room

_BITS = {Tier.RAM: (node.IN_RAM, node.CUT_FROM_RAM), Tier.DISK: (node.ON_DISK, node.CUT_FROM_DISK)}
_SLACK = 0.06  # of the tier may stay free so that holes can merge, instead of being shredded
_MOST_FREE = 0.1  # of a full tier, counting the last victim, which may be larger than was needed
_EVICT_SECONDS = 0.005  # before other calls get a turn
_FEW_NAMESPACES = 256  # Each one among an eviction's victims has a fixed cost.


class Level:
    def __init__(
        self,
        tier: Tier,
        space: Room,
        policy: Callable[[Facts, int], Policy],
        quotas: Sequence[int | None],
        index: NodeIndex,
        events: Events,
        changed: Signal,
    ) -> None:
        self.tier, self._label = tier, tier.label
        self.shares = Shares(quotas)
        self.set_space(space)
        self.bit, self._cut_bit = _BITS[tier]
        self.holds = column(np.int32, index.length)
        facts = Facts(index.parent, index.stride, self.holds, len(quotas) + 1, index.fingerprint)
        self.policies = [policy(facts, tenant) for tenant in range(facts.policies)]
        self.on_removed: Callable[[Namespace, Places], None] = lambda *_: None
        # Ends some of a tenant's holds, and says whether it did.
        self.on_all_held: Callable[[int], bool] = lambda _: False
        self._index = index
        self._events = events
        self._changed = changed
        self._offset = column(np.int64, index.length)
        self._splits: dict[int, list[Extent]] = {}
        self._stuck: dict[int, asyncio.Future[Any]] = {}  # by offset
        self._largest = 0  # of the blocks so far

    @property
    def blocks(self) -> int:
        return sum(self.shares.blocks)

    @property
    def used_bytes(self) -> int:
        return sum(self.shares.used)

    def set_space(self, space: Room) -> None:
        """Only while nothing is reserved."""
        self.space = space
        self.shares.resize(space.capacity)
        self.shares.reserved = [0] * len(self.shares.used)

    def limit(self, tenant: str) -> int:
        """The most that the tenant may have here."""
        return self.shares.limits[self._index.tenant_number(tenant)]

    def places(self, namespace: Namespace, handles: Handles) -> Places:
        return Places.among(namespace.stride, self._offset[handles], self._splits)

    def offsets(self, handles: Handles) -> NDArray[np.int64]:
        """Where each starts, or last did."""
        return self._offset[handles]

    def hold(self, handles: Handles) -> None:
        """Keeps blocks on this tier, including those that have yet to arrive."""
        np.add.at(self.holds, handles, ONE)
        self._index.retain(handles)

    def release(self, handles: Handles, quietly: bool = False) -> None:
        """`quietly` undoes a hold from this same turn, which gives waiters nothing new."""
        np.subtract.at(self.holds, handles, ONE)
        for tenant, mine in self._index.by_tenant(handles):
            self.policies[tenant].released(mine)
        self._index.release(handles)
        if not quietly:
            self._changed.fire()

    def use(self, handles: Handles) -> None:
        if not every(here := self._index.has(handles, self.bit)):
            handles = handles[here]
        if len(handles):
            self._index.unmark(handles, self._cut_bit)
            for tenant, mine in self._index.by_tenant(without_repeats(handles)):
                self.policies[tenant].use(mine)

    def reserve(self, namespace: Namespace, count: int) -> Places | None:
        """Evicts as needed. After None, wait for a change and ask again."""
        size = count * namespace.stride
        if not self._make_room(namespace.tenant, size):
            return None
        self.shares.reserved[namespace.tenant] += size
        return Places.over(self.space.take(size), namespace.stride)

    def cancel(self, namespace: Namespace, places: Places) -> None:
        """Gives back reserved space, once no abandoned read can write to it."""
        if self._stuck and (stuck := self._stuck.keys() & places.offsets.tolist()):
            reads = asyncio.gather(*set(map(self._stuck.pop, stuck)), return_exceptions=True)
            reads.add_done_callback(lambda _: self.cancel(namespace, places))
        elif len(places):
            self.shares.reserved[namespace.tenant] -= places.size
            self.space.free(places.extents())
            self._changed.fire()

    def abandon(self, places: Places, read: asyncio.Future[Any]) -> None:
        """Notes a read into reserved space that is left running. The space must be cancelled."""
        self._stuck.update(dict.fromkeys(places.offsets.tolist(), read))

    def admit(
        self, namespace: Namespace, handles: Handles, places: Places, wanted: bool = False
    ) -> Handles:
        """Makes distinct blocks visible at their reserved places, and returns the new ones.

        A chain that outgrows the tier must not go on to evict its own head. So unless they are
        `wanted` now, blocks past one that the tier evicted are the first to go.
        """
        new = (
            np.zeros(len(handles), bool)
            if namespace.purged
            else ~self._index.has(handles, self.bit)
        )
        if not every(new):
            self.cancel(namespace, places[~new])
            handles, places = handles[new], places[new]
        if len(handles):
            parent = self._index.parent.item(handles.item(0))
            stranded = not wanted and bool(self._index.flags.item(parent) & self._cut_bit)
            (self._index.mark if stranded else self._index.unmark)(handles, self._cut_bit)
            self._index.mark(handles, self.bit)
            self._place(handles, places)
            self._largest = max(self._largest, namespace.stride)
            self.shares.reserved[namespace.tenant] -= places.size
            self.policies[namespace.tenant].add(handles, stranded)
            self._count(Change.STORED, namespace, handles)
        return handles

    def relocate(self, namespace: Namespace, handles: Handles, places: Places) -> None:
        self._vacate(namespace, handles)
        self._place(handles, places)

    def evict(self, size: int, count: int, reason: str, tenant: int) -> Handles | None:
        """Drops what the tenant's policy picks. None if all its blocks are held."""
        if (victims := self.policies[tenant].evict(size, count)) is not None:
            self._index.mark(victims, self._cut_bit)
            self._forget(victims, reason)
        return victims

    def drop(self, handles: Handles, reason: str) -> None:
        """Drops those of the blocks that are here and not held."""
        handles = handles[self._index.has(handles, self.bit) & (self.holds[handles] == 0)]
        if len(handles):
            handles = without_repeats(handles)
            for tenant, mine in self._index.by_tenant(handles):
                self.policies[tenant].remove(mine)
            self._forget(handles, reason)

    def _make_room(self, tenant: int, size: int) -> bool:
        stop = time.monotonic() + _EVICT_SECONDS
        while True:
            over = self.shares.over_quota(tenant, size)
            needed = over or self.space.shortfall(size)
            if not (wanted := needed or self._worth_freeing(size)):
                return True
            if time.monotonic() > stop:
                if needed:
                    asyncio.get_running_loop().call_soon(self._changed.fire)
                return not needed
            donors = [tenant] if over else self.shares.donors(tenant, size)
            if not needed:  # Merging holes is no reason to take what another tenant is assured of.
                used, assured = self.shares.used, self.shares.assured
                donors = [each for each in donors if each == tenant or used[each] > assured[each]]
            most = sys.maxsize if len(self._index.namespaces) < _FEW_NAMESPACES else _FEW_NAMESPACES
            if not any(
                self.evict(wanted, most, "quota" if over else "full", donor) is not None
                or (needed and self.on_all_held(donor))
                for donor in donors
            ):
                return not needed

    def _worth_freeing(self, size: int) -> int:
        """How much to evict although `size` bytes are free, so that holes merge."""
        space = self.space
        slack = min(space.capacity * _SLACK, space.capacity * _MOST_FREE - self._largest)
        spare = size + int(slack) - space.free_bytes
        if spare <= 0 or space.fits_well(size):
            return 0
        return min(spare, size, max(space.chunk, size // 4))  # an eviction has a fixed cost

    def _place(self, handles: Handles, places: Places) -> None:
        self._offset[handles] = places.offsets
        self._splits.update(places.splits)

    def _vacate(self, namespace: Namespace, handles: Handles) -> Places:
        places = Places.among(namespace.stride, np.sort(self._offset[handles]), self._splits)
        for offset in places.splits:
            del self._splits[offset]
        self.on_removed(namespace, places)
        return places

    def _forget(self, handles: Handles, reason: str) -> None:
        for namespace, mine in self._index.by_namespace(handles):
            self._count(Change.REMOVED, namespace, mine)
            self.space.free(self._vacate(namespace, mine).extents())
        self._index.unmark(handles, self.bit)
        metrics.series(metrics.EVICTIONS, self._label, reason).inc(len(handles))
        if self.tier is Tier.RAM and reason in ("full", "quota", "requested"):
            below = self._index.has(handles, node.ON_DISK | node.ON_SHARED)
            metrics.series(metrics.DEMOTIONS, reason).inc(int(np.count_nonzero(below)))
        self._index.collect(handles)

    def _count(self, change: Change, namespace: Namespace, handles: Handles) -> None:
        step = len(handles) if change is Change.STORED else -len(handles)
        self.shares.blocks[namespace.tenant] += step
        self.shares.used[namespace.tenant] += step * namespace.stride
        namespace.blocks[self.tier] += step
        self._changed.fire()
        if self._events.watchers and not namespace.purged:
            self._events.publish(Event(change, namespace.id, self.tier, self._index.keys(handles)))
