"""Raises a run of blocks to RAM, piece by piece, with the next pieces' reads in flight.

A call waits for room only while it holds nothing, so two large calls cannot deadlock, and a chain
longer than RAM works.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from itertools import takewhile

import numpy as np

from tierd import metrics
from tierd.blocks import Handles, Tier, distinct, leading
from tierd.index.node import IN_RAM, READING, Namespace
from tierd.store.call import Call
from tierd.store.tiers import Tiers
from tierd.tasks import spawn
from tierd.tiers.places import Places

_READ_BYTES = 8 << 20
_AHEAD_BYTES = 64 << 20


class Promoter:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index, self._ram = tiers, tiers.index, tiers.ram
        self._reading = 0  # bytes of the arena
        self._max_reading = tiers.ram.space.capacity // 4  # all that a hung disk can take

    async def read_ahead(
        self, call: Call, namespace: Namespace, keys: Sequence[bytes]
    ) -> AsyncGenerator[Handles, None]:
        """Yields the run up to the first miss. A piece is held until the next is asked for."""
        run = namespace.find(keys)
        rest = run = run[: leading(self._tiers.best(run) != Tier.NONE)]
        namespace.last_use = time.time()
        self._index.retain(run)
        self._tiers.use(run)
        ahead: deque[Handles] = deque()
        try:
            while ahead or len(rest):
                rest = await self._start_pieces(namespace, rest, ahead)
                if not ahead:
                    if len(rest) and await self._tiers.changed.wait(call.deadline):
                        continue
                    return
                await self._wait_for(call, ahead[0])
                piece = self._merge_arrived(ahead)
                if arrived := leading(self._index.has(piece, IN_RAM)):
                    yield piece[:arrived]
                if arrived < len(piece) or namespace.purged:
                    return
                self._ram.release(ahead.popleft())
        finally:
            for piece in ahead:
                self._ram.release(piece)
            self._index.release(run)

    async def _start_pieces(
        self, namespace: Namespace, rest: Handles, ahead: deque[Handles]
    ) -> Handles:
        """Holds as many more pieces as can be had without waiting, and returns what is left."""
        limit = min(_AHEAD_BYTES, self._max_reading) // namespace.stride
        step = max(1, min(_READ_BYTES // namespace.stride, limit // 4))
        while len(rest) and (not ahead or sum(map(len, ahead)) + step <= limit):
            count = leading(self._index.has(rest, IN_RAM))
            if count < min(step, len(rest)):
                count = leading(self._tiers.best(rest[:step]) != Tier.NONE)
            if not count or namespace.purged or namespace.stride > self._ram.space.capacity:
                return rest[:0]
            if not self._start(namespace, rest[:count]):
                break
            ahead.append(rest[:count])
            if len(rest := rest[count:]) and len(ahead) <= 2:
                await asyncio.sleep(0)  # the disk starts while the other pieces are planned
        return rest

    def _start(self, namespace: Namespace, piece: Handles) -> bool:
        cold = piece[~self._index.has(piece, IN_RAM | READING)]  # others share a read in flight
        size = len(cold) * namespace.stride
        if size and self._reading and self._reading + size > self._max_reading:
            return False
        self._ram.hold(piece)
        if len(cold):
            cold = cold[distinct(cold)]
            if (places := self._ram.reserve(namespace, len(cold))) is None:
                self._ram.release(piece, quietly=True)
                return False
            self._reading += places.size
            self._index.mark(cold, READING)
            self._index.retain(cold)
            self._tiers.disk.level.hold(cold)
            spawn(self._read(namespace, cold, places))
        return True

    async def _read(self, namespace: Namespace, cold: Handles, places: Places) -> None:
        """Owns its holds and its space: the read outlives a call that gives up on it."""
        intact = await self._tiers.disk.read(namespace, cold, places)
        self._reading -= places.size
        self._index.unmark(cold, READING)
        self._ram.cancel(places[~intact])
        new = self._ram.admit(namespace, cold[intact], places[intact], wanted=True)
        self._tiers.origin[new] = Tier.DISK
        self._index.release(cold)
        metrics.PROMOTIONS.labels("disk").inc(len(new))

    async def _wait_for(self, call: Call, piece: Handles) -> None:
        """Until the piece is in RAM, as far as it is going to be."""
        while (arrived := leading(self._index.has(piece, IN_RAM))) < len(piece):
            coming = (
                self._index.flags[piece[arrived]] & READING and self._tiers.disk.health.readable
            )
            if not coming or not await self._tiers.changed.wait(call.deadline):
                return

    def _merge_arrived(self, ahead: deque[Handles]) -> Handles:
        """Reads tend to finish in bunches, and one large copy beats several small ones."""
        pieces = list(takewhile(lambda piece: self._index.has(piece, IN_RAM).all(), ahead))
        if len(pieces) > 1:
            ahead.appendleft(np.concatenate([ahead.popleft() for _ in pieces]))
        return ahead[0]
