"""Lets a put or a get plan its next piece while the last one is being copied."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tierd.core.errors import Refusal
from tierd.store.call import Call
from tierd.transfer.base import Copied, Copy, Endpoint

# Calls with more keys take turns at the event loop, so that a lookup waits for only one of them.
FEW_KEYS = 512


class _Piece(NamedTuple):
    start: int
    stop: int
    copied: asyncio.Future[Copied]
    finish: Callable[[int], None]


class Copies:
    """The pieces of one call that are being copied. They finish in order, as soon as they can."""

    def __init__(self, call: Call, endpoint: Endpoint) -> None:
        self.count = 0  # leading blocks that are finished
        self._call, self._endpoint = call, endpoint
        self._started = 0
        self._pieces: deque[_Piece] = deque()
        self._cut_short = False
        self._error: Exception | None = None

    @property
    def running(self) -> int:
        return len(self._pieces)

    def start(self, count: int, copy: Copy, finish: Callable[[int], None]) -> None:
        """Copies the next `count` blocks. `finish` hears how many leading ones of them count."""
        start, self._started = self._started, self._started + count
        copied = self._endpoint.copy(start, self._started, copy)
        self._pieces.append(_Piece(start, self._started, copied, finish))
        if copied.done():
            self._finish_ready()
        else:  # The call may then be waiting for the very room that this piece holds.
            copied.add_done_callback(self._finish_ready)

    async def wait(self, running: int) -> bool:
        """Waits until at most `running` pieces are left. False if the call must not go on."""
        while len(self._pieces) > running:
            await self._pieces[0].copied
            self._finish_ready()
        return not self._cut_short

    async def end(self) -> None:
        """Waits for every piece, and raises what cut them short."""
        await self.wait(0)
        if isinstance(self._error, Refusal):
            self._error.count = self.count
        if self._error:
            raise self._error

    def _finish_ready(self, _: object = None) -> None:
        while self._pieces and self._pieces[0].copied.done():
            start, stop, copied, finish = self._pieces.popleft()
            if self._cut_short:
                finish(0)
                continue
            self.count, self._error = copied.result()
            self._cut_short = self.count < stop
            finish(self.count - start)
            if self._call.on_progress:
                self._call.on_progress(self.count)
