"""What the fleet index has yet to hear about this node's blocks.

Only keys are queued, and where they are is looked up when they are sent. So a block that is stored,
written to disk and evicted within a moment costs one write, and the order does not matter.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, NamespaceId, Tier
from tierd.core.columns import column
from tierd.index.engines import Engines
from tierd.index.events import Event
from tierd.index.fleet.layout import CHANGE, fields, pod_number
from tierd.index.node import STORED, Namespace, NodeIndex

MAX_BACKLOG = 262_144  # keys; past that the node starts over
_BATCH_KEYS = 4096
_REPEAT_LEASES = 6

# A namespace, with an engine's pod or, for the node's own tiers, None.
Group = tuple[NamespaceId, str | None]


class Changes:
    def __init__(
        self,
        index: NodeIndex,
        engines: Engines,
        best: Callable[[Handles], NDArray[np.uint8]],
        lease: float,
    ) -> None:
        """`best` gives the fastest local tier that can load each block now, or none."""
        self.backlog = 0
        self.overflowed = True  # then nothing is noted until `restart`
        self._said_at = column(np.uint32, index.length)  # monotonic seconds
        self._repeat_seconds = _REPEAT_LEASES * lease
        self._index = index
        self._engines = engines
        self._best = best
        self._purges = 0  # that have keys yet to note
        self._noted: dict[Group, set[bytes]] = {}
        self._snapshot: Iterator[tuple[Group, list[bytes]]] | None = None

    @property
    def fill_a_batch(self) -> bool:
        return self.backlog >= _BATCH_KEYS or bool(self._snapshot)

    @property
    def all_taken(self) -> bool:
        return not (self.backlog or self.overflowed or self._purges)

    def offer(self, event: Event) -> None:
        assert event.namespace
        self.note(event.namespace, event.keys, event.pod if event.tier is Tier.GPU else None)

    def note(self, id: NamespaceId, keys: Sequence[bytes], pod: str | None = None) -> None:
        if keys and not self.overflowed:
            noted = self._noted.setdefault((id, pod), set())
            self.backlog -= len(noted)
            noted.update(keys)
            self.backlog += len(noted)
            if self.backlog > MAX_BACKLOG:
                self._overflow()

    def used(self, id: NamespaceId, handles: Handles) -> None:
        """Says so again now and then, since a crowded block lists only its latest holders."""
        old = self._said_at[handles] < time.monotonic() - self._repeat_seconds
        self.note(id, self._index.keys(handles[old & self._index.has(handles, STORED)]))

    def begin_purge(self, namespaces: Collection[Namespace]) -> None:
        """The caller notes their keys, then calls `end_purge`. If many, the node starts over."""
        self._purges += 1
        if sum(each.uses for each in namespaces) > MAX_BACKLOG // 4:
            self._overflow()

    def end_purge(self) -> None:
        self._purges -= 1

    def restart(self) -> None:
        """Everything is to be said again."""
        self._noted, self.backlog, self.overflowed = {}, 0, False
        self._snapshot = self._everything()

    def take(self, life: int) -> NDArray[Any]:
        """A batch. New changes go first, so that a rebuild does not delay them."""
        batches, most = [np.empty(0, CHANGE)], _BATCH_KEYS
        while most > 0 and (next_up := self._next(most)):
            batches.append(self._describe(life, *next_up))
            most -= len(batches[-1]) + 16  # a group has a fixed cost
        return np.concatenate(batches)

    def _overflow(self) -> None:
        self._noted, self.backlog, self.overflowed = {}, 0, True

    def _next(self, most: int) -> tuple[Group, list[bytes]] | None:
        if self._noted:
            noted = self._noted.pop(group := next(iter(self._noted)))
            keys = [noted.pop() for _ in range(min(most, len(noted)))]
            if noted:
                self._noted[group] = noted  # at the back, so that namespaces take turns
            self.backlog -= len(keys)
            return group, keys
        if self._snapshot and (found := next(self._snapshot, None)):
            return found
        self._snapshot = None
        return None

    def _everything(self) -> Iterator[tuple[Group, list[bytes]]]:
        for engine in self._engines.of(None):
            for id in list(engine.blocks):
                held = iter(list(engine.blocks.get(id, ())))
                while keys := list(islice(held, 1024)):
                    yield (id, engine.pod), keys
        for namespace in list(self._index.namespaces.values()):
            for keys in namespace.scan():
                yield (namespace.id, None), keys

    def _describe(self, life: int, group: Group, keys: list[bytes]) -> NDArray[Any]:
        (id, pod), changes = group, np.empty(len(keys), CHANGE)
        holders = changes["holder"]
        changes["field"], holders["life"] = fields(id, keys), life
        if pod is None:
            handles = self._index.find(id, keys)
            self._said_at[handles] = time.monotonic()
            tiers = self._best(handles)
            changes["held"] = tiers != Tier.NONE
            holders["tier"] = np.where(tiers == Tier.RAM, Tier.RAM, Tier.DISK)
            holders["pod"] = self._index.owners.numbered(handles, pod_number)
        else:
            holders["tier"], holders["pod"], changes["held"] = Tier.GPU, pod_number(pod), False
            for engine in self._engines.of(id.tenant):
                if engine.pod == pod and (held := engine.blocks.get(id)):
                    changes["held"] |= np.array([key in held for key in keys])
        return changes
