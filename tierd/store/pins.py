"""Pins keep blocks in RAM, under a label, for a time or until unpinned."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, unique
from tierd.core.columns import column
from tierd.core.errors import OverLimit
from tierd.core.units import format_size
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime.tasks import pause
from tierd.store.level import Level

MAX_GROUPS = 4096  # of label and namespace
MAX_PINS = 1 << 22


class _Group(NamedTuple):
    handles: Handles
    expiries: NDArray[np.float64]


class Need(NamedTuple):
    """What pinning some blocks of one namespace would add."""

    size: int
    is_new_group: bool
    pins: int


class Pins:
    def __init__(self, ram: Level, index: NodeIndex, percent: int) -> None:
        self.by_tenant = [0] * len(ram.shares.limits)  # bytes
        self._percent = percent
        self._ram = ram
        self._index = index
        self._labels = column(np.int32, index.length)  # how many pin each block
        self._groups: dict[tuple[Namespace, str], _Group] = {}
        self._next_expiry = math.inf

    @property
    def pinned_bytes(self) -> int:
        return sum(self.by_tenant)

    @property
    def namespaces(self) -> set[Namespace]:
        """Those that have a pinned block."""
        return {namespace for namespace, _ in self._groups}

    def unpinned(self, tenant: str) -> int:
        """How much RAM the tenant's other blocks can have."""
        own = self._ram.limit(tenant) - self.by_tenant[self._index.tenant_number(tenant)]
        return min(own, self._ram.space.capacity - self.pinned_bytes)

    def has(self, handles: Handles) -> Mask:
        mask: Mask = self._labels[handles] > 0
        return mask

    def need(self, namespace: Namespace, label: str, handles: Handles) -> Need:
        size = namespace.stride * len(unique(handles[~self.has(handles)]))
        return Need(size, (namespace, label) not in self._groups, len(handles))

    def check_room(self, tenant: int, needs: Sequence[Need]) -> None:
        """Raises unless there is room for all of these."""
        size = sum(each.size for each in needs)
        # A share of what the tenant is assured of, so that all pins together stay in that share.
        pinned, limit = (
            self.by_tenant[tenant],
            self._ram.shares.assured[tenant] * self._percent // 100,
        )
        if size and pinned + size > limit:
            raise OverLimit(
                f"pinning {format_size(size)} beside {format_size(pinned)} passes the "
                f"limit of {format_size(limit)}: unpin something, or raise ram.pin_percent"
            )
        own = [len(group.handles) for (ns, _), group in self._groups.items() if ns.tenant == tenant]
        groups = len(own) + sum(each.is_new_group for each in needs)
        most_groups, most_pins = map(self._index.per_tenant, (MAX_GROUPS, MAX_PINS))
        if groups > most_groups or sum(own) + sum(each.pins for each in needs) > most_pins:
            raise OverLimit(f"there are at most {most_pins} pins, under {most_groups} labels")

    def add(self, namespace: Namespace, label: str, handles: Handles, ttl: float) -> None:
        handles = unique(handles)
        self._ram.hold(handles)
        self.by_tenant[namespace.tenant] += namespace.stride * int((~self.has(handles)).sum())
        self._labels[handles] += 1
        self.remove(namespace, label, handles)  # the new time replaces the old
        expiry = time.monotonic() + ttl
        group = _Group(handles, np.full(len(handles), expiry))
        if old := self._groups.get((namespace, label)):
            group = _Group(np.append(old.handles, handles), np.append(old.expiries, group.expiries))
        self._groups[namespace, label] = group
        self._next_expiry = min(self._next_expiry, expiry)

    def remove(self, namespace: Namespace, label: str, handles: Handles) -> Mask:
        """Says which of the blocks had this label's pin."""
        if not (group := self._groups.get((namespace, label))):
            return np.zeros(len(handles), bool)
        return np.isin(handles, self._end(namespace, label, np.isin(group.handles, handles)))

    async def remove_all(self, namespaces: Iterable[Namespace]) -> None:
        """For retired namespaces, which can get no new pins."""
        doomed = set(namespaces)
        for namespace, label in [each for each in self._groups if each[0] in doomed]:
            if group := self._groups.get((namespace, label)):
                self._end(namespace, label, np.ones(len(group.handles), bool))
                await pause()

    def expire(self) -> None:
        if (now := time.monotonic()) >= self._next_expiry:
            for (namespace, label), group in list(self._groups.items()):
                if (over := group.expiries <= now).any():
                    self._end(namespace, label, over)
            soonest = (float(group.expiries.min()) for group in self._groups.values())
            self._next_expiry = min(soonest, default=math.inf)

    def _end(self, namespace: Namespace, label: str, chosen: Mask) -> Handles:
        group = self._groups.pop((namespace, label))
        if not chosen.all():
            self._groups[namespace, label] = _Group(group.handles[~chosen], group.expiries[~chosen])
        handles = group.handles[chosen]
        self._labels[handles] -= 1
        self.by_tenant[namespace.tenant] -= namespace.stride * int((~self.has(handles)).sum())
        self._ram.release(handles)
        return handles
