"""One other node: connections to it, and whether it is worth asking."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tierd.core.units import Address
from tierd.runtime import metrics
from tierd.runtime.tasks import Patience
from tierd.settings.schema import ClusterSettings
from tierd.tiers.peer.protocol import Channel, Handshake, ProtocolError, WrongSecret

log = logging.getLogger(__name__)

IDLE_SECONDS = 5.0  # a listener waits twice as long, so that it is the caller who closes
_REST_SECONDS = 3.0  # after a failure
_LOG_SECONDS = 60.0
_READS_AT_ONCE = 4
_ASKS_AT_ONCE = 4


class Peer:
    def __init__(self, address: Address, handshake: Handshake, settings: ClusterSettings) -> None:
        self.address = address
        self.asks = Patience(settings.lookup_timeout)
        self.last_use = time.monotonic()
        self.suspect = False  # its last request failed
        self._handshake = handshake
        self._timeout = settings.timeout
        self._turns = {
            False: asyncio.Semaphore(_ASKS_AT_ONCE),
            True: asyncio.Semaphore(_READS_AT_ONCE),
        }
        self._idle: deque[tuple[float, Channel]] = deque()  # oldest first
        self._failed_at = self._logged_at = -math.inf

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._failed_at + _REST_SECONDS

    @property
    def is_usable(self) -> bool:
        return self.asks.lasts and not self.resting

    @asynccontextmanager
    async def connection(self, reading: bool, seconds: float) -> AsyncIterator[Channel]:
        """For one request, of at most `seconds` once its turn has come. Raises OSError."""
        async with self._turns[reading]:
            if self.resting:
                raise OSError("it failed a moment ago")
            self.close_idle()
            channel = None
            try:
                if self._idle:
                    _, channel = self._idle.pop()
                else:
                    channel = await Channel.dial(self.address, self._timeout)
                    with channel.within(self._timeout):
                        await self._handshake.as_caller(channel)
                with channel.within(seconds):
                    yield channel
                self.last_use, self.suspect = time.monotonic(), False
                if not channel.aborted:
                    self._idle.append((self.last_use, channel))
                    channel = None
            except OSError as error:
                self._fail(error)
                raise
            finally:
                if channel:
                    channel.close()

    def close_idle(self, seconds: float = IDLE_SECONDS) -> None:
        while self._idle and self._idle[0][0] <= time.monotonic() - seconds:
            self._idle.popleft()[1].close()

    def _fail(self, error: OSError) -> None:
        self._failed_at = self.last_use = time.monotonic()
        self.suspect = True
        self.close_idle(0)
        count_error(error)
        if self._failed_at > self._logged_at + _LOG_SECONDS:
            self._logged_at = self._failed_at
            log.warning("cannot use the peer at %s: %s", self.address, str(error) or "no answer")


def count_error(error: OSError) -> None:
    reasons = {WrongSecret: "secret", TimeoutError: "timeout", ProtocolError: "protocol"}
    metrics.PEER_ERRORS.labels(reasons.get(type(error), "connection")).inc()
