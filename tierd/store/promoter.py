"""Raises a run of blocks to RAM, piece by piece, with the next pieces' reads in flight.

A call waits for room only while it holds nothing, so two large calls cannot deadlock, and a chain
longer than RAM works.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from tierd.core.blocks import Handles, NamespaceId, Places, Tier, every, leading, without_repeats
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
from tierd.runtime import metrics
from tierd.runtime.tasks import spawn_vital
from tierd.store.call import Call
from tierd.store.runs import loadable_run
from tierd.store.tiers import Tiers
from tierd.store.uses import Step
from tierd.tiers.peer.protocol import MAX_READ_BYTES

_READ_BYTES = 8 << 20
_AHEAD_BYTES = 64 << 20
_AHEAD_BLOCKS = 1024
_READING = {Tier.DISK: READING_DISK, Tier.PEER: READING_PEER, Tier.SHARED: READING_SHARED}
_SEEN_ON = {Tier.DISK: 0, Tier.PEER: ON_PEER, Tier.SHARED: ON_SHARED}


class Run:
    """The blocks of one call up to its first miss, as they become ready in RAM."""

    def __init__(
        self, promoter: "Promoter", tiers: Tiers, call: Call, namespace: Namespace, handles: Handles
    ) -> None:
        self.namespace = namespace
        self._promoter, self._tiers, self._call = promoter, tiers, call
        self._index, self._ram = tiers.index, tiers.ram
        self._handles = handles  # retained
        self._ahead: deque[Handles] = deque()  # held, and perhaps still being read
        self._rest = handles

    @property
    def goes_on(self) -> bool:
        return bool(self._ahead or len(self._rest))

    async def next(self, most_bytes: int) -> Handles:
        """The next blocks, in RAM and held for the caller to release. Empty at the run's end."""
        namespace, ahead = self.namespace, self._ahead
        most = max(1, most_bytes // namespace.stride)
        while self.goes_on and not namespace.purged:
            if not ahead and every(self._index.has(piece := self._rest[:most], IN_RAM)):
                self._rest = self._rest[most:]
                self._ram.hold(piece)
                return piece
            self._rest = await self._promoter.start_pieces(namespace, self._rest, ahead, most)
            if ahead:
                await self._wait_for(ahead[0])
                return self._take_arrived()
            if not (len(self._rest) and await self._tiers.changed.wait(self._call.deadline)):
                break
        return self._rest[:0]

    def close(self) -> None:
        self._end()
        self._index.release(self._handles)

    def _end(self) -> None:
        self._rest = self._rest[:0]
        while self._ahead:
            self._ram.release(self._ahead.popleft())

    async def _wait_for(self, piece: Handles) -> None:
        """Until the piece is in RAM, as far as it is going to be."""
        disk, shared = self._tiers.disk.health, self._tiers.shared.health
        while (arrived := leading(self._index.has(piece, IN_RAM))) < len(piece):
            alive = READING_DISK * disk.readable | READING_SHARED * shared.readable | READING_PEER
            coming = self._index.flags[piece[arrived]] & alive
            if not coming or not await self._tiers.changed.wait(self._call.deadline):
                return

    def _take_arrived(self) -> Handles:
        """Reads tend to finish in bunches, and one large copy beats several small ones."""
        ahead, index = self._ahead, self._index
        pieces = []
        while ahead and every(index.has(ahead[0], IN_RAM)):
            pieces.append(ahead.popleft())
        if pieces:
            return np.concatenate(pieces)
        arrived = leading(index.has(piece := ahead.popleft(), IN_RAM))
        ahead.appendleft(piece[arrived:])
        self._end()
        return piece[:arrived]


class Promoter:
    """Starts the reads that fill RAM from the lower tiers, and bounds the RAM that they take."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index, self._ram = tiers, tiers.index, tiers.ram
        self._reading = Counter[tuple[Tier, int]]()  # bytes of the arena, by source and tenant

    async def open(
        self, call: Call, step: Step, id: NamespaceId, keys: Sequence[bytes]
    ) -> Run | None:
        """Counts as a use of the run, which the caller must close. None if the first key misses."""
        tiers = self._tiers
        namespace, run = await loadable_run(tiers, call, id, keys)
        if not (namespace and len(run)):
            return None
        if step is Step.GET and every(self._index.has(run, IN_RAM)):
            # Nothing will be evicted for it, so its copy need not wait for the policy. This still
            # comes before the caller's next call.
            self._index.retain(run)
            asyncio.get_running_loop().call_soon(self._note_use_and_release, call, namespace, run)
        else:
            self._note_use(call, step, namespace, run)
        return Run(self, tiers, call, namespace, run)

    def _note_use(self, call: Call, step: Step, namespace: Namespace, run: Handles) -> None:
        tiers = self._tiers
        tiers.learn(call, namespace, step, run)
        tiers.use(run)
        if tiers.shared.settings.url:
            tiers.uploader.used(namespace, run, force=not self._index.flags[run[-1]] & STORED)

    def _note_use_and_release(self, call: Call, namespace: Namespace, run: Handles) -> None:
        self._note_use(call, Step.GET, namespace, run)
        self._index.release(run)

    async def start_pieces(
        self, namespace: Namespace, rest: Handles, ahead: deque[Handles], most: int
    ) -> Handles:
        """Holds as many more pieces as can be had without waiting, and returns what is left."""
        limit = min(
            min(_AHEAD_BYTES, self._max_reading(namespace)) // namespace.stride, _AHEAD_BLOCKS
        )
        from_peer = len(rest) and self._index.flags[rest[-1]] & ON_PEER
        size = MAX_READ_BYTES if from_peer else _READ_BYTES  # a request costs both nodes
        step = max(1, min(size // namespace.stride, limit // 4))
        while len(rest) and (not ahead or sum(map(len, ahead)) + step <= limit):
            count, source = leading(self._index.has(rest[: max(most, step)], IN_RAM)), Tier.RAM
            if count < min(step, len(rest)):
                sources = self._tiers.source(rest[:step])
                source = Tier(sources[count])  # a piece reads from one tier
                if source is not Tier.NONE:
                    count = leading((sources == Tier.RAM.value) | (sources == source.value))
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
        cold, reading = without_repeats(cold), self._reading[source, namespace.tenant]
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
        spawn_vital(self._read(namespace, cold, places, source))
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
        metrics.series(metrics.PROMOTIONS, source.label).inc(len(new))
