"""Windows, which are memory that a caller lends the daemon, and the store's view of them."""

import asyncio
import ctypes
import mmap
import os
import threading
from _thread import LockType
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tierd.core.errors import Refusal, Revoked
from tierd.runtime import metrics
from tierd.runtime.metrics import Meter
from tierd.runtime.workers import Workers, settle
from tierd.v1 import wire

# A piece of a put or a ring takes at most this fraction of a tenant's RAM. A put's also takes at
# most this fraction of the index.
PIECES_IN_RAM = 8

# One contiguous copy: its offset on the caller's side, its offset in the arena, and its length.
Move = tuple[int, int, int]

# Hears how a copy ended, on any thread, once no thread touches either side any more.
Done = Callable[[Exception | None], None]
# Calls with more keys take turns at the event loop, so that a lookup waits for only one of them.
FEW_KEYS = 512
_INLINE_BYTES = 2 << 20  # The loop copies this much itself: waking a thread would take longer.
_SHARE_BYTES = 1 << 20  # the least that is worth another thread
_SMALL_SLOT_BYTES = 8 << 20  # One thread copies such a slot, and leaves a core to the client.
_CACHED_BYTES = 448 << 10  # From 512 KiB, the daemon's memmove writes past the processor's cache.
# Between two looks at the revoked word and at the queue. Each look needs the interpreter.
_STEP_BYTES, _BUSY_STEP_BYTES, _TENANT_STEP_BYTES = 32 << 20, 8 << 20, 4 << 20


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


class _Piece(NamedTuple):
    start: int
    stop: int
    copied: asyncio.Future[Copied]
    finish: Callable[[int], None]


class Copies:
    """The pieces of one call that are being copied. They finish in order, as soon as they can."""

    def __init__(self, endpoint: Endpoint, on_progress: Callable[[int], None]) -> None:
        self.count = 0  # leading blocks that are finished
        self._endpoint, self._on_progress = endpoint, on_progress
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
            self._on_progress(self.count)


def default_threads() -> int:
    return min(4, len(os.sched_getaffinity(0)))


class Copier:
    def __init__(self, arena_address: int, threads: int, has_tenants: bool) -> None:
        self.arena_address = arena_address
        self.workers = Workers("copy", threads)
        self.mappers = Workers("map", 4)  # They open and close windows, which can take seconds.
        self._has_tenants = has_tenants

    @property
    def step_bytes(self) -> int:
        if self._has_tenants:
            return _TENANT_STEP_BYTES
        return _BUSY_STEP_BYTES if self.workers.pending else _STEP_BYTES

    def give_way(self) -> None:
        """Under a backlog the threads never sleep, so each hop of a lookup waits for a core."""
        if self.workers.pending > self.workers.threads:
            os.sched_yield()


class _MemoryWindow(Window):
    kind = "host"

    def __init__(self, copier: Copier, memory: NDArray[np.uint8]) -> None:
        super().__init__(len(memory), copier.workers)
        self._copier = copier
        self._address = memory.ctypes.data

    def _start(self, copy: Copy, size: int, done: Done) -> None:
        if size <= _INLINE_BYTES:
            self._move(copy.moves, copy.to_arena)
            done(None)
            return
        workers = self.workers
        threads, steps = self._share_out(copy, size, _SHARE_BYTES)
        job, ended, errors = partial(self._take_steps, copy, steps), count(1), list[Exception]()

        def then(_: None, error: Exception | None) -> None:
            if error:
                errors.append(error)
            if steps and not errors:
                workers.submit(copy.tenant, job, then)
            elif next(ended) == threads:
                done(errors[0] if errors else None)

        for _ in range(threads):
            workers.submit(copy.tenant, job, then)

    def _begin(self, copy: Copy, size: int) -> Callable[[], None]:
        if size > _SMALL_SLOT_BYTES:
            return partial(self._move_with_help, copy, size)
        moves = copy.moves
        if not copy.to_arena:  # The client reads this slot next, so leave it in the cache.
            moves = [move for step in _steps(moves, _CACHED_BYTES) for move in step]
        return partial(self._move, moves, copy.to_arena)

    def _move_with_help(self, copy: Copy, size: int) -> None:
        """Idle threads join in. Waiting for one that has not started could deadlock."""
        threads, steps = self._share_out(copy, size, _SMALL_SLOT_BYTES)
        helpers = [threading.Lock() for _ in range(threads - 1)]

        def help(busy: LockType) -> None:
            with busy:
                self._take_steps(copy, steps)

        for busy in helpers:
            self.workers.submit(copy.tenant, partial(help, busy), lambda *_: None)
        while steps:
            self._take_steps(copy, steps)
        for busy in helpers:
            with busy:
                pass

    def _share_out(self, copy: Copy, size: int, least: int) -> tuple[int, deque[list[Move]]]:
        """How many threads the copy is worth, and its steps."""
        threads = max(1, min(self.workers.threads, size // least))
        return threads, deque(_steps(copy.moves, min(self._copier.step_bytes, -(-size // threads))))

    def _take_steps(self, copy: Copy, steps: deque[list[Move]]) -> None:
        """Several threads may share the steps. Each gives up its turn when another tenant waits."""
        while True:
            try:
                moves = steps.popleft()
            except IndexError:
                return
            self._move(moves, copy.to_arena)
            if self.workers.jobs.others_wait(copy.tenant):
                return
            self._copier.give_way()

    def _move(self, moves: list[Move], to_arena: bool) -> None:
        arena_address, address = self._copier.arena_address, self._address
        for window, arena, length in moves:
            if self._revoked():
                return
            if to_arena:
                ctypes.memmove(arena_address + arena, address + window, length)
            else:
                ctypes.memmove(address + window, arena_address + arena, length)


def _steps(moves: list[Move], step_bytes: int) -> Iterator[list[Move]]:
    step: list[Move] = []
    room = step_bytes
    for window, arena, length in moves:
        while length:
            part = min(length, room)
            step.append((window, arena, part))
            window, arena, length, room = window + part, arena + part, length - part, room - part
            if not room:
                yield step
                step, room = [], step_bytes
    if step:
        yield step


class HostWindow(_MemoryWindow):
    """A client's memfd."""

    def __init__(self, copier: Copier, mapping: mmap.mmap, fallback: str) -> None:
        super().__init__(copier, np.frombuffer(mapping, np.uint8, offset=wire.CONTROL_BYTES))
        self._mapping = mapping
        self._fallback = fallback if fallback in ("", *metrics.FALLBACK_REASONS) else "other"
        self._count(1)

    def _revoked(self) -> bool:
        return self._mapping[0] != 0

    async def _unmap(self) -> None:
        self._count(-1)
        await self._copier.mappers.run(self._mapping.close)

    def _count(self, step: int) -> None:
        if self._fallback:
            metrics.FALLBACK_WINDOWS.labels(self._fallback).inc(step)


class InlineWindow(_MemoryWindow):
    """The bytes inside one message."""

    def __init__(self, copier: Copier, memory: NDArray[np.uint8]) -> None:
        super().__init__(copier, memory)
        self.memory = memory

    def _revoked(self) -> bool:
        return False

    async def _unmap(self) -> None:
        pass
