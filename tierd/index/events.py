"""Changes to the index, queued for watchers."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, Protocol

from tierd.core.blocks import NamespaceId, Tier
from tierd.core.errors import OverLimit
from tierd.runtime.tasks import Signal

MAX_WATCHERS = 64
MAX_QUEUED_KEYS = 262_144
_EVENT_WEIGHT = 4  # An event itself takes as much memory as this many keys.


class Change(IntEnum):
    """The kinds of event, numbered as in the API."""

    STORED = 1
    REMOVED = 2
    PURGED = 3
    SYNCED = 4


class Event(NamedTuple):
    """One change to some blocks of one namespace, on one tier."""

    change: Change
    namespace: NamespaceId | None = None
    tier: Tier = Tier.NONE
    keys: Sequence[bytes] = ()
    pod: str = ""


class Listener(Protocol):
    """Whatever is told of events: a Watch call, or the fleet index's publisher."""

    def offer(self, event: Event) -> None: ...


class Watcher:
    """The queue of one Watch call. The call ends with an error if it falls too far behind."""

    def __init__(self, tenant: str | None, namespaces: Collection[NamespaceId]) -> None:
        self._tenant = tenant  # None stands for every tenant.
        self._namespaces = namespaces
        self._queue: deque[Event] = deque()
        self._weight = 0
        self._arrived = Signal()

    def wants(self, id: NamespaceId) -> bool:
        return self._tenant in (None, id.tenant) and (
            not self._namespaces or id in self._namespaces
        )

    def offer(self, event: Event) -> None:
        if not (event.namespace and self.wants(event.namespace)):
            return
        self._weight += len(event.keys) + _EVENT_WEIGHT
        if self._weight > MAX_QUEUED_KEYS:
            self._queue.clear()
        else:
            self._queue.append(event)
        self._arrived.fire()

    async def next(self) -> Event:
        while self._weight <= MAX_QUEUED_KEYS:
            if self._queue:
                event = self._queue.popleft()
                self._weight -= len(event.keys) + _EVENT_WEIGHT
                return event
            await self._arrived.wait()
        raise OverLimit(f"this watcher fell {MAX_QUEUED_KEYS} keys behind: watch again")


class Events:
    """Passes each event to every listener."""

    def __init__(self) -> None:
        self.watchers: set[Listener] = set()

    @contextmanager
    def watch(self, tenant: str | None, namespaces: Collection[NamespaceId]) -> Iterator[Watcher]:
        if sum(isinstance(each, Watcher) for each in self.watchers) >= MAX_WATCHERS:
            raise OverLimit(f"the daemon has {MAX_WATCHERS} watchers already")
        watcher = Watcher(tenant, namespaces)
        self.watchers.add(watcher)
        try:
            yield watcher
        finally:
            self.watchers.remove(watcher)

    def publish(self, event: Event) -> None:
        for watcher in self.watchers:
            watcher.offer(event)
