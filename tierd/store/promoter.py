"""Raises a run of blocks to RAM, piece by piece, with the next pieces' reads in flight.

A call waits for room only while it holds nothing, so two large calls cannot deadlock, and a chain
longer than RAM works.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import takewhile

import numpy as np

from tierd import metrics
from tierd.blocks import Handles, NamespaceId, Tier, distinct, leading
from tierd.index.node import (
    IN_RAM,
    ON_PEER,
    ON_SHARED,
    READING,
    READING_DISK,
    READING_PEER,
    READING_SHARED,
    STORED,
    Namespace,
)
from tierd.store.call import Call
from tierd.store.runs import loadable_run
from tierd.store.tiers import Tiers
from tierd.store.uses import Step
from tierd.tasks import spawn
from tierd.tiers.peer.segments import MAX_READ_BYTES
from tierd.tiers.places import Places

_READ_BYTES = 8 << 20
_AHEAD_BYTES = 64 << 20
_AHEAD_BLOCKS = 1024
_READING = {Tier.DISK: READING_DISK, Tier.PEER: READING_PEER, Tier.SHARED: READING_SHARED}
_SEEN_ON = {Tier.DISK: 0, Tier.PEER: ON_PEER, Tier.SHARED: ON_SHARED}


class Promoter:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index, self._ram = tiers, tiers.index, tiers.ram
        self._reading = Counter[tuple[Tier, int]]()  # bytes of the arena, by source and tenant

    async def read_ahead(
        self, call: Call, step: Step, id: NamespaceId, keys: Sequence[bytes]
    ) -> AsyncGenerator[tuple[Namespace, Handles], None]:
        """Yields the run up to the first miss. A piece is held until the next is asked for."""
        async with loadable_run(self._tiers, call, id, keys) as (namespace, run):
            if namespace and len(run):
                namespace.last_use = time.time()
                self._tiers.learn(call, namespace, step, run)
                self._tiers.use(run)
                self._tiers.uploader.used(
                    namespace, run, force=not self._index.flags[run[-1]] & STORED
                )
                async with aclosing(self._pieces(call, namespace, run)) as pieces:
                    async for piece in pieces:
                        yield namespace, piece

    async def _pieces(
        self, call: Call, namespace: Namespace, rest: Handles
    ) -> AsyncGenerator[Handles, None]:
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

    async def _start_pieces(
        self, namespace: Namespace, rest: Handles, ahead: deque[Handles]
    ) -> Handles:
        """Holds as many more pieces as can be had without waiting, and returns what is left."""
        limit = min(
            min(_AHEAD_BYTES, self._max_reading(namespace)) // namespace.stride, _AHEAD_BLOCKS
        )
        from_peer = len(rest) and self._index.flags[rest[-1]] & ON_PEER
        size = MAX_READ_BYTES if from_peer else _READ_BYTES  # a request costs both nodes
        step = max(1, min(size // namespace.stride, limit // 4))
        while len(rest) and (not ahead or sum(map(len, ahead)) + step <= limit):
            count, source = leading(self._index.has(rest, IN_RAM)), Tier.RAM
            if count < min(step, len(rest)):
                sources = self._tiers.source(rest[:step])
                source = Tier(sources[count])  # a piece reads from one tier
                if source is not Tier.NONE:
                    count = leading((sources == Tier.RAM) | (sources == source))
            if (
                not count
                or namespace.purged
                or namespace.stride > self._ram.shares.limits[namespace.tenant]
            ):
                return rest[:0]
            if not self._start(namespace, rest[:count], source):
                break
            ahead.append(rest[:count])
            if len(rest := rest[count:]) and len(ahead) <= 2:
                await asyncio.sleep(0)  # the disk starts while the other pieces are planned
        return rest

    def _max_reading(self, namespace: Namespace) -> int:
        """A quarter of RAM is all that a hung tier can take."""
        return self._ram.shares.assured[namespace.tenant] // 4

    def _start(self, namespace: Namespace, piece: Handles, source: Tier) -> bool:
        cold = piece[~self._index.has(piece, IN_RAM | READING)]  # others share a read in flight
        if not len(cold):
            self._ram.hold(piece)
            return True
        cold, reading = cold[distinct(cold)], self._reading[source, namespace.tenant]
        if reading and reading + len(cold) * namespace.stride > self._max_reading(namespace):
            return False
        self._ram.hold(piece)
        if (places := self._ram.reserve(namespace, len(cold))) is None:
            self._ram.release(piece, quietly=True)
            return False
        self._reading[source, namespace.tenant] += places.size
        self._index.mark(cold, _READING[source])
        self._index.retain(cold)
        if source is Tier.DISK:
            self._tiers.disk.level.hold(cold)
        spawn(self._read(namespace, cold, places, source))
        return True

    async def _read(
        self, namespace: Namespace, cold: Handles, places: Places, source: Tier
    ) -> None:
        """Owns its holds and its space: the read outlives a call that gives up on it."""
        intact = await self._tiers.lower[source].read(namespace, cold, places)
        self._reading[source, namespace.tenant] -= places.size
        self._index.unmark(cold, READING)
        self._index.unmark(cold[~intact], _SEEN_ON[source])
        self._ram.cancel(namespace, places[~intact])
        new = self._ram.admit(namespace, cold[intact], places[intact], wanted=True)
        self._tiers.origin[new] = source
        self._index.release(cold)
        metrics.PROMOTIONS.labels(source.label).inc(len(new))

    async def _wait_for(self, call: Call, piece: Handles) -> None:
        """Until the piece is in RAM, as far as it is going to be."""
        disk, shared = self._tiers.disk.health, self._tiers.shared.health
        while (arrived := leading(self._index.has(piece, IN_RAM))) < len(piece):
            alive = READING_DISK * disk.readable | READING_SHARED * shared.readable | READING_PEER
            coming = self._index.flags[piece[arrived]] & alive
            if not coming or not await self._tiers.changed.wait(call.deadline):
                return

    def _merge_arrived(self, ahead: deque[Handles]) -> Handles:
        """Reads tend to finish in bunches, and one large copy beats several small ones."""
        pieces = list(takewhile(lambda piece: self._index.has(piece, IN_RAM).all(), ahead))
        if len(pieces) > 1:
            ahead.appendleft(np.concatenate([ahead.popleft() for _ in pieces]))
        return ahead[0]
