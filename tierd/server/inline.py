"""Bounds the memory of blocks that travel inside gRPC messages, over all callers."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable

from tierd.errors import OverLimit
from tierd.index.node import NodeIndex
from tierd.store.call import MAX_WAIT
from tierd.turns import Turns
from tierd.v1 import wire

MAX_RUNNING_BYTES = 2 * wire.MAX_INLINE_BYTES
MAX_UPLOADS = 3
LAST_UPLOAD_SECONDS = 2.0


class Budget:
    """Counts the inline bytes of calls, from their start until their answer has been sent."""

    def __init__(self, index: NodeIndex) -> None:
        self._index = index
        self._running = Counter[int]()  # by tenant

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

    A message's size is unknown until all of it is here, so each counts as the largest. One of the
    places has a short time limit, so that senders who stall cannot take them all.
    """

    def __init__(self) -> None:
        self._arriving = self._unhurried = 0
        self._waiting = Turns[asyncio.Future[None]]()

    async def receive(self, sender: Hashable, read: Callable[[], Awaitable[bytes]]) -> bytes:
        await self._take_place(sender)
        unhurried = self._unhurried < MAX_UPLOADS - 1
        self._unhurried += unhurried
        try:
            async with asyncio.timeout(MAX_WAIT if unhurried else LAST_UPLOAD_SECONDS):
                return await read()
        except TimeoutError:
            raise OverLimit("the message was slow to arrive: retry, or send less at once") from None
        finally:
            self._unhurried -= unhurried
            self._pass_place_on()

    async def _take_place(self, sender: Hashable) -> None:
        if self._arriving < MAX_UPLOADS:
            self._arriving += 1
            return
        self._waiting.put(sender, turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # the place came first
                self._pass_place_on()
            raise

    def _pass_place_on(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.take()).done():
                turn.set_result(None)
                return
        self._arriving -= 1
