"""Tells the fleet index of this node's blocks, and keeps the node's lease there.

Only keys are queued, and where they are is looked up when they are sent. So a block that is stored,
written to disk and evicted within a moment costs one write, and the order does not matter.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import RAM_RANK, Handles, NamespaceId, Ranks, Tier
from tierd.core.columns import column
from tierd.index.engines import Engines
from tierd.index.events import Event
from tierd.index.fleet.layout import CHANGE, PARTS, NodeRecord, by_part, fields, pod_number
from tierd.index.fleet.server import Link, Write, Written
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.tasks import Signal

log = logging.getLogger(__name__)

MAX_BACKLOG = 262_144  # With more keys than this waiting, the node starts over.
_BATCH_KEYS = 4096
_REPEAT_LEASES = 6
_BEATS_PER_LEASE = 5
Group = tuple[NamespaceId, str | None]  # The second is an engine's pod, or None for the tiers.


class Changes:
    """What the fleet index has yet to hear about this node's blocks."""

    def __init__(
        self, index: NodeIndex, engines: Engines, ranks: Callable[[Handles], Ranks], lease: float
    ) -> None:
        """`ranks` gives the fastest of this node's tiers that can load each block now."""
        self.urgent = Signal()  # It fires for what should not wait for the next batch.
        self.backlog = 0
        self.overflowed = True  # While this is set, nothing is noted. `restart` clears it.
        self._said_at = column(np.uint32, index.length)  # This is in monotonic seconds.
        self._repeat_seconds = _REPEAT_LEASES * lease
        self._index, self._engines, self._ranks = index, engines, ranks
        self._purges = 0  # This counts the purges that have yet to note all their keys.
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
        """Publishes used blocks again at times, since an entry lists only its latest holders."""
        old = self._said_at[handles] < time.monotonic() - self._repeat_seconds
        self.note(id, self._index.keys(handles[old & self._index.is_stored(handles)]))

    def begin_purge(self, namespaces: Collection[Namespace]) -> None:
        """The caller notes their keys, then calls `end_purge`. If many, the node starts over."""
        self._purges += 1
        if sum(each.uses for each in namespaces) > MAX_BACKLOG // 4:
            self._overflow()

    def end_purge(self) -> None:
        self._purges -= 1
        self.urgent.fire()

    def restart(self) -> None:
        """Drops the backlog, and starts to list every block of this node again."""
        self._noted, self.backlog, self.overflowed = {}, 0, False
        self._snapshot = self._everything()

    def take(self, incarnation: int) -> NDArray[Any]:
        """Returns the next batch. New changes go first, so that a rebuild does not delay them."""
        batches, most = [np.empty(0, CHANGE)], _BATCH_KEYS
        while most > 0 and (next_up := self._next(most)):
            batches.append(self._describe(incarnation, *next_up))
            most -= len(batches[-1]) + 16  # Each group has a fixed cost.
        return np.concatenate(batches)

    def _overflow(self) -> None:
        self._noted, self.backlog, self.overflowed = {}, 0, True

    def _next(self, most: int) -> tuple[Group, list[bytes]] | None:
        if self._noted:
            noted = self._noted.pop(group := next(iter(self._noted)))
            keys = [noted.pop() for _ in range(min(most, len(noted)))]
            if noted:
                self._noted[group] = noted  # It goes to the back, so that namespaces take turns.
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

    def _describe(self, incarnation: int, group: Group, keys: list[bytes]) -> NDArray[Any]:
        (id, pod), changes = group, np.empty(len(keys), CHANGE)
        holders = changes["holder"]
        changes["field"], holders["incarnation"] = fields(id, keys), incarnation
        if pod is None:
            handles = self._index.find(id, keys)
            self._said_at[handles] = time.monotonic()
            ranks = self._ranks(handles)
            changes["held"] = ranks != 0
            holders["tier"] = np.where(ranks == RAM_RANK, Tier.RAM, Tier.DISK)
            holders["pod"] = self._index.owners.numbered(handles, pod_number)
        else:
            holders["tier"], holders["pod"], changes["held"] = Tier.GPU, pod_number(pod), False
            for engine in self._engines.of(id.tenant):
                if engine.pod == pod and (held := engine.blocks.get(id)):
                    changes["held"] |= np.array([key in held for key in keys])
        return changes


class Publisher:
    """Sends the changes in numbered batches, so that a repeated batch does no harm."""

    def __init__(
        self, link: Link, changes: Changes, describe: Callable[[], NodeRecord], lease: float
    ) -> None:
        self._link, self._changes, self._describe = link, changes, describe
        self._beat_seconds = lease / _BEATS_PER_LEASE
        self._lost = False
        self._reset()

    def _reset(self) -> None:
        self._sequences = [0] * PARTS
        self._unsure: list[Write] = []  # These were sent, and may not have been applied.
        self._sweeping: set[int] = set()
        self._beat_at = -math.inf
        self._said_pods: object = None

    @property
    def must_start_over(self) -> bool:
        return self._lost or self._changes.overflowed

    async def start_over(self, identity: str) -> None:
        """Takes a new incarnation, and publishes every block again under it. Raises OSError."""
        link, incarnation = self._link, 1 + secrets.randbelow((1 << 32) - 1)
        if link.incarnation:
            cause = "has lost this node's entries" if self._lost else "has too much to catch up on"
            log.info("the fleet index %s, so they are listed again", cause)
            await link.server.retire(link.incarnation)
        await link.server.begin(incarnation, identity)
        metrics.FLEET_REBUILDS.inc(bool(link.incarnation))
        link.incarnation, self._lost = incarnation, False
        self._reset()
        self._changes.restart()

    async def publish(self, heard: int) -> bool:
        """Sends a batch, and says whether that was all.

        After an OSError the same batch is sent again: it may or may not have been applied.
        """
        now, record = time.monotonic(), self._describe()
        beat = now > self._beat_at + self._beat_seconds
        is_repeat = bool(self._unsure)
        self._unsure = self._unsure or self._next_writes(beat)
        was_all = self._changes.all_taken and not is_repeat
        pods = record.attached, record.owners
        link, news = self._link, record if beat or pods != self._said_pods else None
        results = await link.server.write(link.incarnation, self._unsure, news, heard)
        writes, self._unsure, self._said_pods = self._unsure, [], pods
        if beat and not is_repeat:
            self._beat_at = now
        self._sweeping = {each.part for each, it in zip(writes, results) if it is Written.SWEEPING}
        self._lost = Written.LOST in results
        return was_all

    def _next_writes(self, beat: bool) -> list[Write]:
        changes = self._changes.take(self._link.incarnation)
        metrics.FLEET_WRITES.inc(len(changes))
        parts = {part: changes[at].tobytes() for part, at in by_part(changes["field"]).items()}
        # Part 0 lies beside the purges, so a loss there must show at once.
        chosen = range(PARTS) if beat else {0, *parts, *self._sweeping}
        for part in chosen:
            self._sequences[part] += 1
        return [Write(part, self._sequences[part], parts.get(part, b"")) for part in chosen]
