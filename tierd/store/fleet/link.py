"""The connection to the fleet index, and its health."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from tierd.blocks import Tier
from tierd.index.fleet.server import IndexServer
from tierd.settings.cluster import ClusterSettings
from tierd.store.health import Health
from tierd.tasks import Patience, Signal
from tierd.tiers.shared.base import without_secrets

T = TypeVar("T")

_ASKS_AT_ONCE = 8
_MAX_ASKS = 512


class Link:
    def __init__(self, settings: ClusterSettings, changed: Signal) -> None:
        assert settings.index
        self.server = IndexServer(settings.index, settings.lease, settings.timeout)
        self.name = without_secrets(settings.index)
        self.health = Health(Tier.PEER, changed)
        self.life = 0  # this node's, once it has one
        self._patience = Patience(settings.lookup_timeout)
        self._turns = asyncio.Semaphore(_ASKS_AT_ONCE)
        self._asking = 0

    @property
    def answers(self) -> bool:
        """Whether a call should wait for the index."""
        is_up = bool(self.life) and self.health.readable
        return is_up and self._patience.lasts and self._asking < _MAX_ASKS

    async def ask(self, question: Awaitable[T]) -> T:
        """On behalf of a call. Raises OSError."""
        self._asking += 1
        try:
            async with self._turns:
                with self._patience.one():
                    return await question
        finally:
            self._asking -= 1
