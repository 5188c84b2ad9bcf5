"""Stores blocks, piece by piece: make room, copy, and only then make them visible."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tierd.core.blocks import Extent, Handles, Mask, Places, Tier, distinct, every, pair, runs
from tierd.core.errors import DiskBehind, NoRoom, Purged, Refusal
from tierd.core.units import format_size
from tierd.index.node import Namespace
from tierd.runtime.tasks import pause
from tierd.store.call import Call
from tierd.store.tiers import Tiers
from tierd.store.uses import Request, Step
from tierd.transfer.windows import FEW_KEYS, PIECES_IN_RAM, Copies, Copy, Endpoint

_PIECE_BLOCKS = 4096
_BEHIND_PIECE_BYTES = 8 << 20  # A put that waits for the disk needs only this much written.


class Putter:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index, self._ram = tiers, tiers.index, tiers.ram
        self._copying = Counter[int]()  # bytes that will soon be unwritten, by tenant

    async def put(
        self,
        call: Call,
        namespace: Namespace,
        keys: Sequence[bytes],
        parent: bytes,
        source: Endpoint,
    ) -> int:
        """Returns how many leading blocks are stored: all, unless the source paused."""
        copies, start = Copies(source, lambda n: call.on_progress and call.on_progress(n)), 0
        room = self._room(namespace)
        overlap = room // PIECES_IN_RAM >= namespace.stride
        try:
            try:
                while start < len(keys):
                    if start or len(keys) > FEW_KEYS:
                        await pause()
                    if not await copies.wait(overlap) or namespace.purged:
                        break
                    piece = keys[start : start + self._piece_blocks(namespace, source, room)]
                    before = keys[start - 1] if start else parent
                    await self._start_piece(call, namespace, piece, before, start, copies)
                    start += len(piece)
            finally:
                await copies.end()
            if namespace.purged:
                raise Purged("the namespace was purged during this put")
        except Refusal as refusal:
            refusal.count = 0 if namespace.purged else copies.count
            raise
        return copies.count

    def _room(self, namespace: Namespace) -> int:
        """The RAM that the tenant can count on. Raises if not even one block fits."""
        limit, room = (
            self._ram.limit(namespace.id.tenant),
            self._tiers.pins.unpinned(namespace.id.tenant),
        )
        if namespace.stride > room:
            what = "ram.size" if limit == self._ram.space.capacity else "the tenant's ram_quota"
            raise NoRoom(
                f"a block of {format_size(namespace.block_bytes)} does not fit in {what} of "
                f"{format_size(limit)}, of which {format_size(limit - room)} is pinned"
            )
        return min(room, self._ram.shares.assured[namespace.tenant])

    def _piece_blocks(self, namespace: Namespace, source: Endpoint, room: int) -> int:
        headroom = self._headroom(namespace.tenant)
        fitting = headroom if headroom >= namespace.stride else _BEHIND_PIECE_BYTES
        size = int(min(source.piece_bytes(room), room // PIECES_IN_RAM, fitting))
        most = min(_PIECE_BLOCKS, self._index.max_blocks // PIECES_IN_RAM)
        return max(1, min(size // namespace.stride, most))

    async def _start_piece(
        self,
        call: Call,
        namespace: Namespace,
        keys: Sequence[bytes],
        parent: bytes,
        start: int,
        copies: Copies,
    ) -> None:
        """Makes room for the blocks that no tier has, and starts to copy those."""
        tiers, index, size = self._tiers, self._index, namespace.block_bytes
        chain = [parent, *keys] if parent else keys
        if index.count + tiers.engines.count + len(chain) > index.max_blocks:
            await self._make_index_room(call, namespace, chain)
        entered = index.enter(namespace, chain)
        try:
            index.link(entered[1:], entered[:-1])
            handles = entered[-len(keys) :]
            tiers.own(namespace, handles, call.pod)
            best = tiers.best(handles)
            request = tiers.learn(call, namespace, Step.PUT, handles, best != Tier.DISK.value)
            if not every(missing := ~best.astype(bool)):
                tiers.use(handles)
            missing &= distinct(handles)
            needed = int(np.count_nonzero(missing))
            places = await self._reserve(call, request, namespace, needed, copies)
        except BaseException:
            index.release(entered)
            raise

        def finish(count: int) -> None:
            self._copying[namespace.tenant] -= places.size
            self._commit(namespace, handles[:count], missing[:count], places)
            index.release(entered)

        self._copying[namespace.tenant] += places.size
        moves = list(pair(_extents(start * size, size, missing), places.payload(size)))
        copies.start(len(keys), Copy(moves, True, call.tenant, tiers.ram_writes), finish)

    def _commit(self, namespace: Namespace, chain: Handles, copied: Mask, places: Places) -> None:
        """Makes the copied blocks visible, and gives back the places of those that never came."""
        new = chain if every(copied) else chain[copied]
        if len(new) < len(places):
            self._ram.cancel(namespace, places[len(new) :])
            places = places[: len(new)]
        self._tiers.origin[self._ram.admit(namespace, new, places)] = Tier.RAM.value
        if len(chain):
            self._tiers.save(namespace, chain)

    async def _make_index_room(
        self, call: Call, namespace: Namespace, chain: Sequence[bytes]
    ) -> None:
        found = namespace.find(chain)
        known = found[found != 0]
        self._index.retain(known)
        self._tiers.use(known)
        try:
            if not await self._tiers.make_index_room(len(chain) - len(known), call.deadline):
                raise NoRoom("the index is full of held blocks: raise index.max_blocks")
        finally:
            self._index.release(known)

    async def _reserve(
        self, call: Call, request: Request, namespace: Namespace, count: int, copies: Copies
    ) -> Places:
        if not count:
            return Places.over([], namespace.stride)
        while True:
            behind = count * namespace.stride > self._headroom(namespace.tenant)
            request.storing = True
            places = None if behind else self._ram.reserve(namespace, count)
            request.storing = False
            if places is not None:
                return places
            if await self._tiers.changed.wait(call.deadline):
                continue
            if copies.running:  # The time went on the last piece, whose end moves the deadline.
                await copies.wait(0)
                continue
            if behind:
                tier = "disk" if self._tiers.disk.writable else "shared tier"
                raise DiskBehind(f"the {tier} is behind: half of RAM is waiting to be written")
            raise NoRoom("RAM is full of blocks that are pinned or in use")

    def _headroom(self, tenant: int) -> float:
        """How many more bytes may wait to be written to the lower tiers."""
        tiers = self._tiers
        if tiers.disk.writable:
            if tiers.disk.settings.when_behind == "skip":
                return math.inf
        elif not tiers.shared.link.writable:
            return math.inf
        unwritten = (
            tiers.writer.unwritten[tenant] + tiers.uploader.held[tenant] + self._copying[tenant]
        )
        return tiers.writer.max_unwritten(tenant) - unwritten if unwritten else math.inf


def _extents(offset: int, size: int, chosen: Mask) -> list[Extent]:
    """Where the chosen ones lie, of blocks that are back to back from `offset`."""
    if every(chosen):
        return [(offset, len(chosen) * size)]
    spans = runs(chosen[1:] == chosen[:-1])
    return [
        (offset + start * size, (stop - start) * size) for start, stop in spans if chosen[start]
    ]
