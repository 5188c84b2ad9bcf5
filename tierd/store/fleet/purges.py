"""Keeps the fleet index's generations and this node's in step.

Every node follows every purge, not only those of its own namespaces. So any of them can tell an
index that has lost its data, and through it a node that was down.
"""

import asyncio
import time
from contextlib import suppress
from itertools import islice

from tierd.core.errors import OverLimit
from tierd.index.fleet.server import PURGES_PAGE
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import spawn, wait_until
from tierd.store.fleet.link import Link
from tierd.store.generations import Generations

_MAX_PENDING = 4096
_POLL_SECONDS = 0.05


class FleetPurges:
    def __init__(self, link: Link, generations: Generations, index: NodeIndex) -> None:
        self.caught_up = False
        self._link, self._generations, self._index = link, generations, index
        self._pending: dict[str, int] = {}  # this node's own purges
        self._owed: set[str] = set()  # what it has heard elsewhere
        self._read = self.acted_on = 0  # places in the index's log
        generations.on_risen.append(self._owed.add)

    @property
    def settled(self) -> bool:
        return self.caught_up and not (self._pending or self._owed)

    def check_room(self, count: int) -> None:
        if len(self._pending) + count > _MAX_PENDING:
            raise OverLimit(f"{len(self._pending)} purges are waiting for the fleet index already")

    def add(self, scope: str, number: int) -> None:
        self._pending[scope] = number

    def start_over(self) -> None:
        self._owed.update(self._generations.all())
        self._read, self.caught_up = 0, False

    def acted(self) -> bool:
        """The index lists nothing here that is known to be purged. Says whether that is news."""
        before, self.acted_on = self.acted_on, self._read
        return before != self.acted_on

    async def exchange(self) -> None:
        """Raises OSError."""
        link, generations = self._link, self._generations
        if self.caught_up:  # so the news is newer than these, whatever the clocks say
            for id in [id for id, each in self._index.namespaces.items() if not each.generation]:
                generations.confirm(id)
        owed = {scope: generations.number(scope) for scope in islice(self._owed, PURGES_PAGE)}
        pending, self.caught_up = dict(self._pending), False
        raises = {scope: (number, scope in pending) for scope, number in (owed | pending).items()}
        news = await link.server.exchange_purges(self._read, raises)
        generations.learn(each[:2] for each in news)
        for scope, number in [*(owed | pending).items(), *(each[:2] for each in news)]:
            if generations.number(scope) <= number:
                self._owed.discard(scope)
        for scope, number in pending.items():
            if self._pending[scope] == number:  # or it was asked for again meanwhile
                del self._pending[scope]
        self._read = news[-1].at if news else self._read
        self.caught_up = len(news) < PURGES_PAGE

    async def until_all_have_acted(self, deadline: float) -> int:
        """Returns how many have not. They will when they next reach the index, or a peer."""
        read, behind = self._read, 1

        async def poll() -> None:
            nonlocal behind
            with suppress(OSError):
                while (
                    behind := await self._link.server.nodes_behind(read)
                ) and time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_SECONDS)

        await wait_until(spawn(poll()), deadline)  # the Valkey client can swallow a cancellation
        return behind
