"""The connection to the fleet index, and its health."""

from collections.abc import Awaitable
from typing import TypeVar

from tierd.blocks import Tier
from tierd.index.fleet.server import IndexServer
from tierd.settings.cluster import ClusterSettings
from tierd.store.health import Health
from tierd.tasks import Signal, Waits
from tierd.tiers.shared.base import without_secrets

T = TypeVar("T")


class Link:
    def __init__(self, settings: ClusterSettings, changed: Signal) -> None:
        assert settings.index
        self.server = IndexServer(settings.index, settings.lease, settings.timeout)
        self.name = without_secrets(settings.index)
        self.health = Health(Tier.PEER, changed)
        self.life = 0  # this node's, once it has one
        self._patience = settings.lookup_timeout
        self._waits = Waits()

    @property
    def answers(self) -> bool:
        """Whether a call should wait for the index. None does once another has waited in vain."""
        return bool(self.life) and self.health.readable and self._waits.longest < self._patience

    async def ask(self, question: Awaitable[T]) -> T:
        """On behalf of a call. Raises OSError."""
        with self._waits.one():
            return await question
