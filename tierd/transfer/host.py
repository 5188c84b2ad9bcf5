"""Windows in host memory, and the threads that copy through them."""

import ctypes
import mmap
import os
import threading
from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np
from numpy.typing import NDArray

from tierd.runtime import metrics
from tierd.runtime.workers import Workers
from tierd.transfer.base import Copy, Done, Move, Window
from tierd.v1 import wire

_INLINE_BYTES = 2 << 20  # The loop copies this much itself: waking a thread would take longer.
_SHARE_BYTES = 1 << 20  # the least that is worth another thread
_SMALL_SLOT_BYTES = 8 << 20  # One thread copies such a slot, and leaves a core to the client.
_CACHED_BYTES = 448 << 10  # From 512 KiB, the daemon's memmove writes past the processor's cache.
# Between two looks at the revoked word and at the queue. Each look needs the interpreter.
_STEP_BYTES, _BUSY_STEP_BYTES, _TENANT_STEP_BYTES = 32 << 20, 8 << 20, 4 << 20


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
