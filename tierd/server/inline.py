"""Bounds the memory of blocks that travel inside gRPC messages, over all callers."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable

from tierd.core.errors import OverLimit
from tierd.index.node import NodeIndex
from tierd.runtime.workers import Turns
from tierd.store.call import MAX_WAIT
from tierd.v1 import wire

MAX_RUNNING_BYTES = 2 * wire.MAX_INLINE_BYTES
MAX_UPLOADS = 2
STALL_SECONDS = 3.0  # This is less than a client's default timeout.
HURRIED_SECONDS = 0.5


class InlineBudget:
    """Counts the inline bytes of calls, from their start until their answer has been sent."""

    def __init__(self, index: NodeIndex) -> None:
        self._index = index
        self._running = Counter[int]()  # The keys are tenants' numbers.

    def take(self, tenant: str, size: int) -> Callable[[], None]:
        """Raises if there is no room, or returns the function that gives the room back."""
        own = self._running[number := self._index.tenant_number(tenant)]
        # A tenant's part may be less than one call, so a lone call may use what the others leave.
        lone = not own and self._running.total() + size <= MAX_RUNNING_BYTES
        if size and not lone and own + size > self._index.per_tenant(MAX_RUNNING_BYTES):
            raise OverLimit("too many inline calls are running: retry, or use a window")
        self._running[number] += size
        return lambda: self._running.subtract({number: size})


class Uploads:
    """Lets a few Put messages arrive at once. gRPC's flow control keeps the rest at their senders.

    A message's size is unknown until all of it is here, so each counts as the largest. Senders that
    stall must not keep the others out. So once no place has come free for STALL_SECONDS, a message
    may arrive without one, if it does so within HURRIED_SECONDS. That bounds its memory too.
    """

    def __init__(self) -> None:
        self._places_taken = 0
        self._waiting = Turns[asyncio.Future[None]]()
        self._last_taken = 0.0

    async def receive(self, sender: Hashable, read: Callable[[], Awaitable[bytes]]) -> bytes:
        has_place = await self._take_place(sender)
        try:
            async with asyncio.timeout(MAX_WAIT if has_place else HURRIED_SECONDS):
                return await read()
        except TimeoutError:
            raise OverLimit("the message was slow to arrive: retry, or send less at once") from None
        finally:
            if has_place:
                self._pass_place_on()

    async def _take_place(self, sender: Hashable) -> bool:
        """Waits for a place. Returns False if none has come free for STALL_SECONDS."""
        if self._places_taken < MAX_UPLOADS:
            self._places_taken, self._last_taken = self._places_taken + 1, time.monotonic()
            return True
        if self._patience() <= 0:
            return False
        self._waiting.put(sender, turn := asyncio.get_running_loop().create_future())
        try:
            while not turn.done() and (seconds := self._patience()) > 0:
                await asyncio.wait([turn], timeout=seconds)
        except asyncio.CancelledError:
            if not turn.cancel():  # The place came first.
                self._pass_place_on()
            raise
        return not turn.cancel()

    def _patience(self) -> float:
        return self._last_taken + STALL_SECONDS - time.monotonic()

    def _pass_place_on(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.take()).done():
                turn.set_result(None)
                self._last_taken = time.monotonic()
                return
        self._places_taken -= 1
