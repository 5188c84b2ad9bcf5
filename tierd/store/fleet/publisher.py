"""Writes this node's changes to the fleet index, and keeps its lease there."""

import logging
import math
import secrets
import time
from collections.abc import Callable

from tierd.index.fleet.layout import PARTS, NodeRecord, by_part
from tierd.index.fleet.server import Write, Written
from tierd.runtime import metrics
from tierd.store.fleet.changes import Changes
from tierd.store.fleet.link import Link

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 5


class Publisher:
    def __init__(
        self, link: Link, changes: Changes, describe: Callable[[], NodeRecord], lease: float
    ) -> None:
        self._link, self._changes, self._describe = link, changes, describe
        self._beat_seconds = lease / _BEATS_PER_LEASE
        self._lost = False
        self._reset()

    def _reset(self) -> None:
        self._sequences = [0] * PARTS
        self._unsure: list[Write] = []
        self._sweeping: set[int] = set()
        self._beat_at = -math.inf
        self._said_pods: object = None

    @property
    def must_start_over(self) -> bool:
        return self._lost or self._changes.overflowed

    async def start_over(self, identity: str) -> None:
        """Takes a new life, and says everything again under it. Raises OSError."""
        link, life = self._link, 1 + secrets.randbelow((1 << 32) - 1)
        if link.life:
            cause = "has lost this node's entries" if self._lost else "has too much to catch up on"
            log.info("the fleet index %s, so they are listed again", cause)
            await link.server.retire(link.life)
        await link.server.begin(life, identity)
        metrics.FLEET_REBUILDS.inc(bool(link.life))
        link.life, self._lost = life, False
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
        is_news = beat or pods != self._said_pods
        results = await self._link.server.write(
            self._link.life, self._unsure, record if is_news else None, heard
        )
        writes, self._unsure, self._said_pods = self._unsure, [], pods
        if beat and not is_repeat:
            self._beat_at = now
        self._sweeping = {each.part for each, it in zip(writes, results) if it is Written.SWEEPING}
        self._lost = Written.LOST in results
        return was_all

    def _next_writes(self, beat: bool) -> list[Write]:
        changes = self._changes.take(self._link.life)
        metrics.FLEET_WRITES.inc(len(changes))
        parts = {part: changes[at].tobytes() for part, at in by_part(changes["field"]).items()}
        # Part 0 lies beside the purges, so a loss there must show at once.
        chosen = range(PARTS) if beat else {0, *parts, *self._sweeping}
        for part in chosen:
            self._sequences[part] += 1
        return [Write(part, self._sequences[part], parts.get(part, b"")) for part in chosen]
