"""The connection to the fleet index, and its health."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from numpy.typing import NDArray

from tierd.core.blocks import Tier
from tierd.index.fleet.holdings import Holdings
from tierd.index.fleet.server import IndexServer
from tierd.runtime.tasks import Patience, Signal, answer_by
from tierd.settings.schema import ClusterSettings
from tierd.store.health import Health
from tierd.tiers.shared.base import without_secrets

T = TypeVar("T")

ASK_KEYS = 4096  # in one question to the index or a peer
_ASKS_AT_ONCE = 8
_MAX_ASKS = 512


class Link:
    def __init__(self, settings: ClusterSettings, changed: Signal) -> None:
        assert settings.index
        self.server = IndexServer(settings.index, settings.lease, settings.timeout)
        self.name = without_secrets(settings.index)
        self.health = Health(Tier.PEER, changed)
        self.life = 0  # this node's, once it has one
        self._lookup_timeout = settings.lookup_timeout
        self._patience = Patience(settings.lookup_timeout)
        self._turns = asyncio.Semaphore(_ASKS_AT_ONCE)
        self._asking = 0

    @property
    def answers(self) -> bool:
        """Whether a call should wait for the index."""
        is_up = bool(self.life) and self.health.readable
        return is_up and self._patience.lasts and self._asking < _MAX_ASKS

    def limit(self, deadline: float) -> float:
        """Until when a call with this deadline waits for one answer, of the index or a peer."""
        return min(deadline, time.monotonic() + self._lookup_timeout)

    async def ask(self, question: Awaitable[T], deadline: float) -> T:
        """On behalf of a call. Raises OSError."""
        return await answer_by(self._in_turn(question), self.limit(deadline))

    async def holdings(self, fields: NDArray[Any], deadline: float) -> Holdings:
        """What other nodes hold. Each round trip gets its own time. Raises OSError."""
        parts = [
            await self.ask(self.server.holdings(fields[start : start + ASK_KEYS]), deadline)
            for start in range(0, len(fields), ASK_KEYS)
        ]
        return Holdings.joined(parts).without(self.life)

    async def _in_turn(self, question: Awaitable[T]) -> T:
        self._asking += 1
        try:
            async with self._turns:
                with self._patience.one():
                    return await question
        finally:
            self._asking -= 1
