"""The bookkeeping that RAM and every local tier share: where each block lies, and what goes next.

`Space` finds free extents, `Shares` divides the tier among tenants, and `Residency` uses both,
with an eviction policy, to admit and evict blocks. Nothing here touches a block's bytes.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import (
    ONE,
    Extent,
    Handles,
    Mask,
    Places,
    Tier,
    every,
    padded,
    sorted_extents,
    without_repeats,
)
from tierd.core.columns import column
from tierd.index.events import Change, Event, Events
from tierd.index.node import Holds, Namespace, NodeIndex
from tierd.policy.base import Facts, Marks, Policy
from tierd.policy.order import hottest_first
from tierd.runtime import metrics
from tierd.runtime.tasks import Signal
from tierd.settings.tenants import MAX_TENANTS

_BINS = 64
_ZONE_BITS = 28
UNLISTED = 0  # The number of every tenant that the settings do not list.
_MAX_FREE_SHARE = 0.06  # Eviction leaves this much free, so that holes merge into long extents.
_MAX_WASTED_SHARE = 0.1  # The same, counting the last victim, which may be larger than was needed.
_ONE_COPY = np.ones((), np.uint8)  # NumPy would take as long to convert a Python 1 as to add it.
_EVICT_SECONDS = 0.005  # After evicting for this long, `reserve` gives other calls a turn.
_FEW_NAMESPACES = 256  # Each one among an eviction's victims has a fixed cost.
TICKS_PER_SECOND = 100  # The times of last use have 32 bits, and wrap after 497 days.
OLDEST = 1 << 30  # Ages from before a start are cut to this, and a stranded block has it.


def _tick(ago: int = 0) -> np.uint32:
    return np.uint32(int(time.monotonic() * TICKS_PER_SECOND) - ago & 0xFFFF_FFFF)


class _Table:
    """A map from places to numbers. Each zone has a dict: one large dict would stall to resize."""

    def __init__(self) -> None:
        self.zones: dict[int, dict[int, int]] = {}  # None of them is empty.

    def put(self, place: int, number: int) -> None:
        self.zones.setdefault(place >> _ZONE_BITS, {})[place] = number

    def pop(self, place: int) -> int | None:
        if not (zone := self.zones.get(place >> _ZONE_BITS)):
            return None
        number = zone.pop(place, None)
        if not zone:
            del self.zones[place >> _ZONE_BITS]
        return number

    def last(self) -> Extent:
        """The latest item. Unlike `reversed`, `popitem` does not rescan removed items each time."""
        number, zone = self.zones.popitem()
        place, value = zone.popitem()
        self.zones[number], zone[place] = zone, value
        return place, value


class FreeSpace(Protocol):
    """What a residency asks of its free space. `Space` is one, and explains the methods."""

    capacity: int
    chunk: int

    @property
    def free_bytes(self) -> int: ...
    def shortfall(self, size: int) -> int: ...
    def fits_well(self, size: int) -> bool: ...
    def take(self, size: int) -> list[Extent]: ...
    def free(self, extents: Iterable[Extent]) -> None: ...


class Space:
    """Free extents that merge when they touch. A request may be met in several extents."""

    def __init__(self, capacity: int, holes: Iterable[Extent]) -> None:
        self.capacity = capacity
        self.chunk = min(2 << 20, padded(capacity // 64))
        self.free_bytes = 0
        self._bins = [_Table() for _ in range(_BINS)]  # Holes, binned by their length's bits.
        self._bin_bytes = [0] * _BINS
        self._after = _Table()  # Each hole's length, by its start.
        self._before = _Table()  # Each hole's length, by its end.
        self.free(holes)

    @classmethod
    def around(cls, regions: Sequence[Extent], used: Sequence[Places]) -> Self:
        """The space of `regions` that the blocks at these places leave free. It blocks."""
        _, start, end = sorted_extents(used)
        space = cls(sum(length for _, length in regions), [])
        for first, length in regions:
            inside = slice(*np.searchsorted(start, (first, first + length)))
            left, right = np.append(first, end[inside]), np.append(start[inside], first + length)
            space.free(zip(left[left < right].tolist(), (right - left)[left < right].tolist()))
        return space

    def shortfall(self, size: int) -> int:
        """How much must be freed before `size` bytes can be taken."""
        return max(0, size - self.free_bytes)

    def fits_well(self, size: int) -> bool:
        """Whether `size` bytes can be had in pieces of a chunk or more, or in at most two."""
        return sum(self._bin_bytes[min(size, self.chunk).bit_length() :]) >= size

    def take(self, size: int) -> list[Extent]:
        assert size <= self.free_bytes
        extents, top = [], self.capacity.bit_length()
        while size:
            # The smallest hole that is sure to do, or else the largest.
            sure = (2 * size - 1).bit_length()
            order = chain(range(sure, top + 1), range(sure - 1, 0, -1))
            start, length = next(self._bins[at] for at in order if self._bins[at].zones).last()
            self._forget(start, length)
            if length > size:
                self._remember(start + size, length - size)
                length = size
            extents.append((start, length))
            size -= length
        return extents

    def free(self, extents: Iterable[Extent]) -> None:
        for start, length in extents:
            end = start + length
            if after := self._after.pop(end):
                self._forget(end, after)
                end += after
            if before := self._before.pop(start):
                start -= before
                self._forget(start, before)
            self._remember(start, end - start)

    def holes(self, start: int, stop: int, most_bytes: int, most: int) -> list[Extent]:
        """The first free extents between two places, in order. Both must be in one region."""
        found: list[Extent] = []
        zones = self._before.zones  # A hole's end, unlike its start, cannot move behind `start`.
        for zone in range(start >> _ZONE_BITS, max(zones, default=-1) + 1):
            for end in sorted(end for end in zones.get(zone, ()) if end > start):
                if (first := max(start, end - zones[zone][end])) >= stop:
                    return found
                found.append((first, length := min(end - first, stop - first, most_bytes)))
                if not (most_bytes := most_bytes - length) or len(found) == most:
                    return found
        return found

    def _remember(self, start: int, length: int) -> None:
        self._bins[length.bit_length()].put(start, length)
        self._after.put(start, length)
        self._before.put(start + length, length)
        self._bin_bytes[length.bit_length()] += length
        self.free_bytes += length

    def _forget(self, start: int, length: int) -> None:
        self._bins[length.bit_length()].pop(start)
        self._after.pop(start)
        self._before.pop(start + length)
        self._bin_bytes[length.bit_length()] -= length
        self.free_bytes -= length


class Shares:
    """How one tier is shared among tenants.

    A quota is a cap, and also what the tenant is assured of. Tenants without one are assured of
    equal parts of the rest. A full tier evicts from whoever is furthest over that, so a tenant's
    flood evicts its own blocks.
    """

    def __init__(self, quotas: Sequence[int | None]) -> None:
        """`quotas` are those of the listed tenants, whose numbers count from 1."""
        self.used, self.blocks, self.reserved, self._capacity = [0], [0], [0], 0
        self.set_quotas(dict(enumerate(quotas, start=1)))

    def set_quotas(self, listed: Mapping[int, int | None]) -> None:
        """`listed` has each listed tenant's quota, by its number."""
        for counts in (self.used, self.blocks, self.reserved):
            counts += [0] * (max(listed, default=0) + 1 - len(counts))
        self._listed, self.quotas = listed, list(map(listed.get, range(len(self.used))))
        self.resize(self._capacity)

    def resize(self, capacity: int) -> None:
        listed = list(self._listed.values())
        rest = max(capacity - sum(filter(None, listed)), capacity // 8)
        claims = [rest // listed.count(None) if quota is None else quota for quota in listed]
        scale = min(1, capacity / max(1, sum(claims)))
        # With tenants listed, the unlisted are blocks from older settings, and go first.
        self.assured = [0 if listed else capacity] * len(self.used)
        for tenant, claim in zip(self._listed, claims):
            self.assured[tenant] = int(claim * scale)
        self._capacity = capacity
        self.limits = [capacity if quota is None else min(quota, capacity) for quota in self.quotas]

    def over_quota(self, tenant: int, size: int) -> int:
        """By how much `size` more bytes would pass the tenant's quota."""
        quota = self.quotas[tenant]
        return (
            0 if quota is None else max(0, self.used[tenant] + self.reserved[tenant] + size - quota)
        )

    def max_unwritten(self, tenant: int) -> int:
        """Unwritten blocks get half of RAM, so that a flood cannot push out what is hot."""
        return self.assured[tenant] // 2

    def within_reach(self, tenant: int) -> int:
        """The most that the tenant could have now, since others keep what they are assured of."""
        kept = list(map(min, self.used, self.assured))
        return min(self.limits[tenant], self._capacity - sum(kept) + kept[tenant])

    def donors(self, asking: int = UNLISTED, size: int = 0) -> list[int]:
        """Whose blocks may go so that a tenant can have `size` more bytes, fullest first."""

        def fullness(tenant: int) -> float:
            claimed = self.used[tenant] + self.reserved[tenant] + size * (tenant == asking)
            return claimed / max(1, self.assured[tenant])

        tenants = [tenant for tenant, count in enumerate(self.blocks) if count]
        if self.blocks[asking] and fullness(asking) > 1:  # Then the others keep their part.
            tenants = [tenant for tenant in tenants if fullness(tenant) > 1]
        return sorted(tenants, key=fullness, reverse=True)


class Residency(Holds):
    """Which blocks are on one tier of this node, and where.

    A block arrives in two steps: `reserve` evicts as needed and returns places, and once the bytes
    are there `admit` makes them visible. `cancel` gives back places that were never filled.
    """

    def __init__(
        self,
        tier: Tier,
        space: FreeSpace,
        policy: Callable[[Facts, int], Policy],
        quotas: Sequence[int | None],
        index: NodeIndex,
        events: Events,
    ) -> None:
        self.tier, self._label = tier, tier.label
        self.shares = Shares(quotas)
        self.set_space(space)
        self.here: Mask = column(bool, index.length)
        self.holds = column(np.int32, index.length)
        self.freed = Signal()  # It fires when `reserve` may have room that it lacked before.
        prints, cleared = index.lasting_fingerprints, index.new_column
        self.facts = Facts(index.parent, index.stride, self.holds, MAX_TENANTS + 1, prints, cleared)
        self._new_policy = partial(policy, self.facts)
        self.policies = list(map(self._new_policy, range(len(quotas) + 1)))
        self.is_open = True  # While it is not, `reserve` has no room, so no byte here changes.
        # Watchers see tiers of one name as a single tier. These say what the others can load.
        self.namesakes: list[Callable[[Handles], Mask]] = []
        # This hears of places whose blocks have gone, before the space is given out again.
        self.on_vacated: Callable[[Namespace, Places], None] = lambda *_: None
        self.on_used: Callable[[Handles], None] = lambda _: None
        self.on_dropped: Callable[[Handles, str], None] = lambda *_: None
        # This may end some of a tenant's holds when all its blocks are held, and says if it did.
        self.on_all_held: Callable[[int], bool] = lambda _: False
        self._index, self._events = index, events
        self._offset = column(np.int64, index.length)
        self._used = column(np.uint32, index.length)  # The tick of each block's last use.
        self._splits: dict[int, list[Extent]] = {}
        # This marks the blocks that this tier evicted, and their descendants that came later.
        self._stranded: Mask = index.new_column(bool)
        self._late_reads: dict[int, asyncio.Future[Any]] = {}  # The keys are offsets.
        self._largest = 0  # The size of the largest block so far.

    @property
    def blocks(self) -> int:
        return sum(self.shares.blocks)

    @property
    def used_bytes(self) -> int:
        return sum(self.shares.used)

    def set_space(self, space: FreeSpace) -> None:
        """Call this only while nothing is reserved."""
        self.space = space
        self.shares.resize(space.capacity)
        self.shares.reserved = [0] * len(self.shares.used)
        self.reserved: dict[Namespace, int] = {}  # It has the bytes of those that have any.

    def set_quotas(self, listed: Mapping[int, int | None]) -> None:
        """Evicts nothing. `evict_over_quota` does that."""
        self.shares.set_quotas(listed)
        self.policies += map(self._new_policy, range(len(self.policies), len(self.shares.used)))
        self.freed.fire()

    def evict_over_quota(self) -> bool:
        """Takes one step toward every tenant's quota. Returns False if it could evict nothing."""
        for tenant in range(len(self.policies)):
            excess = self.shares.over_quota(tenant, 0)
            if excess and self.evict(excess, sys.maxsize, "quota", tenant) is not None:
                return True
        return False

    def move(self, namespaces: Sequence[Namespace], old: int, new: int) -> None:
        """Counts these namespaces' blocks under another tenant's number, in the same order."""
        numbers = [each.number for each in namespaces]
        shares, handles = self.shares, self._index.where_in(self.here, numbers)
        if len(handles := hottest_first(handles, self._index.parent, self.ages(handles))[0]):
            self.policies[old].remove(handles)
            self.policies[new].restore(handles, np.zeros(len(handles), np.int64))
        for counts, count in (
            (shares.blocks, len(handles)),
            (shares.used, int(self._index.stride[handles].sum())),
            (shares.reserved, sum(self.reserved.get(each, 0) for each in namespaces)),
        ):
            counts[old] -= count
            counts[new] += count

    def ages(self, handles: Handles) -> NDArray[np.uint32]:
        """The ticks since each block's last use. Any thread may call this."""
        used = self._used[handles]  # It is read before the clock, so that no age is negative.
        ages: NDArray[np.uint32] = _tick() - used
        return ages

    def marks(self, namespace: Namespace, handles: Handles) -> Marks:
        """What `admit` needs to put these blocks back in their place after a restart."""
        return self.policies[namespace.tenant].marks(handles) * self.here[handles]

    def set_ages(self, handles: Handles, ages: NDArray[np.uint32]) -> None:
        self._used[handles] = _tick() - ages

    def limit(self, tenant: str) -> int:
        """The most that the tenant may have here."""
        return self.shares.limits[self._index.tenant_number(tenant)]

    def places(self, namespace: Namespace, handles: Handles) -> Places:
        return Places.among(namespace.stride, self._offset[handles], self._splits)

    def offsets(self, handles: Handles) -> NDArray[np.int64]:
        """Where each block starts, or did when it was last here."""
        return self._offset[handles]

    def hold(self, handles: Handles) -> None:
        """Keeps blocks on this tier, including those that have yet to arrive."""
        np.add.at(self.holds, handles, ONE)
        self._index.hold(handles)

    def release(self, handles: Handles, wake: bool = True) -> None:
        """Drops one hold on each block. Pass wake=False to undo a hold that no waiter has seen."""
        np.subtract.at(self.holds, handles, ONE)
        self.reconsider(handles)
        self._index.release(handles)
        if wake and len(handles):
            self.freed.fire()

    def reconsider(self, handles: Handles) -> None:
        """Tells the policies that a reason to keep these blocks has ended."""
        for tenant, mine in self._index.by_tenant(handles):
            self.policies[tenant].released(mine)

    def use(self, handles: Handles) -> None:
        if not every(here := self.here[handles]):
            handles = handles[here]
        if len(handles):
            self._stranded[handles] = False
            self._used[handles] = _tick()
            self.on_used(handles)
            self.reorder(without_repeats(handles))

    def reorder(self, handles: Handles) -> None:
        """Puts distinct blocks of this tier last in the order of eviction, the first one last."""
        for tenant, mine in self._index.by_tenant(handles):
            self.policies[tenant].use(mine)

    def reserve(self, namespace: Namespace, count: int) -> Places | None:
        """Returns places for `count` blocks. After None, wait for `freed` and ask again.

        Never ask for more than the tenant's `limit`: that room would never come.
        """
        size = count * namespace.stride
        if not (self.is_open and self._make_room(namespace.tenant, size)):
            return None
        self._count_reserved(namespace, size)
        return Places.over(self.space.take(size), namespace.stride)

    def cancel(self, namespace: Namespace, places: Places) -> None:
        """Gives back reserved space, once no abandoned read can write to it."""
        if self._late_reads and (late := self._late_reads.keys() & places.offsets.tolist()):
            reads = asyncio.gather(*set(map(self._late_reads.pop, late)), return_exceptions=True)
            reads.add_done_callback(lambda _: self.cancel(namespace, places))
        elif len(places):
            self._count_reserved(namespace, -places.size)
            self.space.free(places.extents())
            self.freed.fire()

    def abandon(self, places: Places, read: asyncio.Future[Any]) -> None:
        """Notes a hung read into reserved space, so that `cancel` frees it only after that read."""
        self._late_reads.update(dict.fromkeys(places.offsets.tolist(), read))

    def admit(
        self,
        namespace: Namespace,
        handles: Handles,
        places: Places,
        wanted: bool = False,
        marks: Marks | None = None,
    ) -> Handles:
        """Makes distinct blocks visible at their reserved places, and returns the new ones.

        A chain that is longer than the tier must not evict its own head. So if the tier has evicted
        the block before these, they are stranded, which makes them the next to go. A get passes
        `wanted`, since it is about to use them. Blocks from before a restart come with the `marks`
        that the policy gave them, and count as older than all others.
        """
        new = np.zeros(len(handles), bool) if namespace.purged else ~self.here[handles]
        if not every(new):
            self.cancel(namespace, places[~new])
            handles, places, marks = (
                handles[new],
                places[new],
                marks if marks is None else marks[new],
            )
        if len(handles):
            parent = self._index.parent.item(handles.item(0))
            self._stranded[handles] = stranded = not wanted and self._stranded.item(parent)
            self.here[handles] = True
            self._index.copies[handles] += _ONE_COPY
            self._place(handles, places)
            self._largest = max(self._largest, namespace.stride)
            self._used[handles] = _tick(OLDEST if stranded else 0)
            self._count_reserved(namespace, -places.size)
            if marks is None:
                self.policies[namespace.tenant].add(handles, stranded)
            else:
                self.policies[namespace.tenant].restore(handles, marks)
            self._count(Change.STORED, namespace, handles)
        return handles

    def relocate(self, namespace: Namespace, handles: Handles, places: Places) -> None:
        self._vacate(namespace, handles)
        self._place(handles, places)

    def evict(self, size: int, count: int, reason: str, tenant: int) -> Handles | None:
        """Drops what the tenant's policy picks. None if all its blocks are held."""
        if (victims := self.policies[tenant].evict(size, count)) is not None:
            self._stranded[victims] = True
            self._forget(victims, reason)
        return victims

    def drop(self, handles: Handles, reason: str) -> None:
        """Drops those of the blocks that are here and not held."""
        handles = handles[self.here[handles] & (self.holds[handles] == 0)]
        if len(handles):
            handles = without_repeats(handles)
            for tenant, mine in self._index.by_tenant(handles):
                self.policies[tenant].remove(mine)
            self._forget(handles, reason)

    def announce(self, namespace: Namespace, handles: Handles, readable: bool) -> None:
        """Tells watchers and the fleet index that blocks here are lost to a fault, or are back.

        A recovery is always told, since a namesake that has the blocks may not have told of them.
        """
        self._publish(Change.STORED if readable else Change.REMOVED, namespace, handles, readable)

    def _publish(
        self, change: Change, namespace: Namespace, handles: Handles, always: bool = False
    ) -> None:
        for other_has in () if always else self.namesakes:
            handles = handles[~other_has(handles)]
        if len(handles) and not namespace.purged:
            self._events.publish(Event(change, namespace.id, self.tier, self._index.keys(handles)))

    def _make_room(self, tenant: int, size: int) -> bool:
        stop = time.monotonic() + _EVICT_SECONDS
        while True:
            over = self.shares.over_quota(tenant, size)
            needed = over or self.space.shortfall(size)
            if not (wanted := needed or self._worth_freeing(size)):
                return True
            if time.monotonic() > stop:
                if needed:
                    asyncio.get_running_loop().call_soon(self.freed.fire)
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
        slack = min(
            space.capacity * _MAX_FREE_SHARE, space.capacity * _MAX_WASTED_SHARE - self._largest
        )
        spare = size + int(slack) - space.free_bytes
        if spare <= 0 or space.fits_well(size):
            return 0
        return min(spare, size, max(space.chunk, size // 4))  # Each eviction has a fixed cost.

    def _count_reserved(self, namespace: Namespace, size: int) -> None:
        self.shares.reserved[namespace.tenant] += size
        if total := self.reserved.pop(namespace, 0) + size:
            self.reserved[namespace] = total

    def _place(self, handles: Handles, places: Places) -> None:
        self._offset[handles] = places.offsets
        self._splits.update(places.splits)

    def _vacate(self, namespace: Namespace, handles: Handles) -> Places:
        places = Places.among(namespace.stride, np.sort(self._offset[handles]), self._splits)
        for offset in places.splits:
            del self._splits[offset]
        self.on_vacated(namespace, places)
        return places

    def _forget(self, handles: Handles, reason: str) -> None:
        for namespace, mine in self._index.by_namespace(handles):
            self._count(Change.REMOVED, namespace, mine)
            self.space.free(self._vacate(namespace, mine).extents())
        self.here[handles] = False
        self._index.copies[handles] -= _ONE_COPY
        metrics.series(metrics.EVICTIONS, self._label, reason).inc(len(handles))
        self.on_dropped(handles, reason)
        self._index.collect(handles)

    def _count(self, change: Change, namespace: Namespace, handles: Handles) -> None:
        step = len(handles) if change is Change.STORED else -len(handles)
        self.shares.blocks[namespace.tenant] += step
        self.shares.used[namespace.tenant] += step * namespace.stride
        namespace.blocks[self] += step
        self.freed.fire()
        if self._events.watchers:
            self._publish(change, namespace, handles)
