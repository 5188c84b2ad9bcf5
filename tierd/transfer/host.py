"""Windows in host memory, and the threads that copy through them."""

import asyncio
import ctypes
import mmap
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tierd import metrics
from tierd.transfer.base import Move, Window
from tierd.turns import TENANT
from tierd.v1 import wire
from tierd.workers import Workers

_INLINE_BYTES = 256 << 10  # copied on the loop: handing it to a thread would take longer
_SHARE_BYTES = 1 << 20  # the least that is worth another thread
# Between two looks at the revoked word and at the queue. Each look needs the interpreter.
_STEP_BYTES, _SHORT_STEP_BYTES = 32 << 20, 4 << 20


class Copier:
    def __init__(self, arena_address: int, threads: int, has_tenants: bool) -> None:
        self.arena_address = arena_address
        self.workers = Workers("copy", threads)
        self._has_tenants = has_tenants

    @property
    def step_bytes(self) -> int:
        return _SHORT_STEP_BYTES if self._has_tenants or self.workers.pending else _STEP_BYTES

    def give_way(self) -> None:
        """Under a backlog the threads never sleep, so each hop of a lookup waits for a core."""
        if self.workers.pending > self.workers.threads:
            os.sched_yield()


class _MemoryWindow(Window):
    kind = "host"

    def __init__(self, copier: Copier, memory: NDArray[np.uint8]) -> None:
        super().__init__(len(memory))
        self._copier = copier
        self._address = memory.ctypes.data

    async def _copy(self, moves: list[Move], to_arena: bool) -> None:
        size, workers = sum(move.length for move in moves), self._copier.workers
        if size <= _INLINE_BYTES:
            self._move(moves, to_arena)
            return
        threads = max(1, min(workers.threads, size // _SHARE_BYTES))
        shares, tenant = (
            list(_share_out(moves, -(-size // threads), self._copier.step_bytes)),
            TENANT.get(),
        )
        while shares:
            jobs = (workers.run(self._move_for, tenant, share, to_arena) for share in shares)
            shares = list(filter(None, await asyncio.gather(*jobs)))

    def _move_for(self, tenant: str, moves: list[Move], to_arena: bool) -> list[Move]:
        """Gives up its turn as soon as another tenant waits, and returns what is left."""
        for done, move in enumerate(moves, start=1):
            self._move([move], to_arena)
            if self._copier.workers.jobs.others_wait(tenant):
                return moves[done:]
            self._copier.give_way()
        return []

    def _move(self, moves: list[Move], to_arena: bool) -> None:
        for window, arena, length in moves:
            if self._revoked():
                return
            here, there = self._copier.arena_address + arena, self._address + window
            ctypes.memmove(*((here, there) if to_arena else (there, here)), length)


def _share_out(moves: list[Move], share_bytes: int, step_bytes: int) -> Iterator[list[Move]]:
    share: list[Move] = []
    room = share_bytes
    for window, arena, length in moves:
        while length:
            step = min(length, room, step_bytes)
            share.append(Move(window, arena, step))
            window, arena, length, room = window + step, arena + step, length - step, room - step
            if not room:
                yield share
                share, room = [], share_bytes
    if share:
        yield share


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
        await asyncio.to_thread(self._mapping.close)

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
