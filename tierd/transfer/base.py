"""Windows, which are memory that a caller lends the daemon, and the store's view of them."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tierd.core.errors import Revoked
from tierd.runtime.meter import Meter
from tierd.runtime.workers import Workers, settle
from tierd.v1 import wire

# A piece of a put or a ring takes at most this fraction of a tenant's RAM. A put's also takes at
# most this fraction of the index.
PIECES_IN_RAM = 8

# One contiguous copy: its offset on the caller's side, its offset in the arena, and its length.
Move = tuple[int, int, int]

# Hears how a copy ended, on any thread, once no thread touches either side any more.
Done = Callable[[Exception | None], None]


class Copy(NamedTuple):
    """Bytes to move between a caller and the arena."""

    moves: list[Move]
    to_arena: bool
    tenant: str
    meter: Meter


class Copied(NamedTuple):
    """How far a call's copies have come. If it is short with no error, the call was paused."""

    blocks: int  # the leading ones of the whole call
    error: Exception | None = None


class Endpoint(Protocol):
    """The caller's side of one put or get. Its blocks count as lying back to back from offset 0."""

    def piece_bytes(self, room: int) -> int:
        """The most to give the next copy, if the caller's tenant has this much RAM."""

    def copy(self, start: int, stop: int, copy: Copy) -> asyncio.Future[Copied]:
        """Starts on blocks [start, stop), which follow those of the last copy.

        The moves are in order, and leave out the blocks that a put does not need. The future ends
        only when no thread touches their place in the arena any more.
        """


class Window(ABC):
    """Memory of the caller's. It stays mapped until every copy through it has ended."""

    kind: str

    def __init__(self, size: int, workers: Workers) -> None:
        self.size = size
        self.workers = workers  # the threads that copy through it
        self._lock = threading.Lock()
        self._copies = 0
        self._drained: asyncio.Future[None] | None = None  # set by `close`

    def check(self) -> None:
        """Raises if the caller has given up on this window, and may be reusing it."""
        with self._lock:
            if error := self._refusal():
                raise error

    def start(self, copy: Copy, done: Done) -> None:
        """Starts a copy on other threads, or raises. The moves have this window's offsets."""
        size, began = self._enter(copy)
        self._start(copy, size, lambda error: done(self._leave(copy, size, began, error)))

    def begin(self, copy: Copy) -> Callable[[], Exception | None]:
        """Like `start`, for a thread of `workers` that does the copy itself.

        One of those threads must call the result, which finishes the copy and returns its error.
        A GPU copies in between, so beginning the next copy first keeps its bus busy.
        """
        size, began = self._enter(copy)
        try:
            finish = self._begin(copy, size)
        except Exception as error:
            self._leave(copy, size, began, error)
            raise

        def end() -> Exception | None:
            try:
                finish()
            except Exception as error:
                return self._leave(copy, size, began, error)
            return self._leave(copy, size, began, None)

        return end

    async def close(self) -> None:
        with self._lock:
            self._drained = asyncio.get_running_loop().create_future()
            if not self._copies:
                self._drained.set_result(None)
        await self._drained
        await self._unmap()

    def _enter(self, copy: Copy) -> tuple[int, float]:
        with self._lock:
            if error := self._refusal():
                raise error
            self._copies += 1
        size = sum([length for _, _, length in copy.moves])
        return size, copy.meter.begin(size)

    def _leave(
        self, copy: Copy, size: int, began: float, error: Exception | None
    ) -> Exception | None:
        copy.meter.end(size, began)
        with self._lock:
            error = error or self._refusal()  # The bytes count only if the window is still lent.
            self._copies -= 1
            if self._drained and not self._copies:
                settle(self._drained, None)
        return error

    def _refusal(self) -> Revoked | None:
        if self._drained or self._revoked():
            return Revoked("the window was revoked or released: attach a new one")
        return None

    @abstractmethod
    def _revoked(self) -> bool:
        """Called from copy threads too."""

    @abstractmethod
    def _start(self, copy: Copy, size: int, done: Done) -> None: ...

    @abstractmethod
    def _begin(self, copy: Copy, size: int) -> Callable[[], None]: ...

    @abstractmethod
    async def _unmap(self) -> None: ...


class Span:
    """An endpoint whose blocks all lie in one window."""

    def __init__(self, window: Window, offset: int) -> None:
        self._window, self._offset = window, offset

    def piece_bytes(self, room: int) -> int:
        return wire.SPAN_BYTES

    def copy(self, start: int, stop: int, copy: Copy) -> asyncio.Future[Copied]:
        copied: asyncio.Future[Copied] = asyncio.get_running_loop().create_future()
        loop_thread = threading.get_ident()

        def done(error: Exception | None) -> None:
            result = Copied(start if error else stop, error)
            if threading.get_ident() == loop_thread:
                copied.set_result(result)
            else:
                settle(copied, result)

        if offset := self._offset:
            copy = copy._replace(moves=[(offset + at, to, size) for at, to, size in copy.moves])
        try:
            self._window.start(copy, done) if copy.moves else done(None)
        except Revoked as error:
            done(error)
        return copied
