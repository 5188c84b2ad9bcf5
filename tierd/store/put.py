"""Stores blocks, piece by piece: make room, copy, and only then make them visible."""

import time
from collections import Counter
from collections.abc import Sequence

from tierd.blocks import Extent, Handles, Mask, Tier, distinct, pair, runs
from tierd.errors import DiskBehind, NoRoom, Purged, Refusal
from tierd.index.node import Namespace
from tierd.store.call import Call
from tierd.store.tiers import Tiers
from tierd.store.uses import Request, Step
from tierd.tiers.places import Places
from tierd.transfer.base import Span
from tierd.units import format_size

_PIECE_BYTES = 128 << 20
_PIECE_BLOCKS = 2048


class Putter:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index, self._ram = tiers, tiers.index, tiers.ram
        self._copying = Counter[int]()  # bytes that will soon be unwritten, by tenant

    async def put(
        self, call: Call, namespace: Namespace, keys: Sequence[bytes], parent: bytes, source: Span
    ) -> None:
        namespace.last_use = time.time()
        step = self._piece_blocks(namespace)
        for start in range(0, len(keys), step):
            before = keys[start - 1] if start else parent
            span = source.after(start * namespace.block_bytes)
            try:
                await self._put_piece(call, namespace, keys[start : start + step], before, span)
            except Refusal as refusal:
                refusal.count = 0 if namespace.purged else start
                raise

    def _piece_blocks(self, namespace: Namespace) -> int:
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
        room = min(room, self._ram.shares.assured[namespace.tenant])
        blocks = min(_PIECE_BYTES, room // 8) // namespace.stride
        return max(1, min(blocks, _PIECE_BLOCKS, self._index.max_blocks // 8))

    async def _put_piece(
        self, call: Call, namespace: Namespace, keys: Sequence[bytes], parent: bytes, source: Span
    ) -> None:
        tiers, index = self._tiers, self._index
        chain = [parent, *keys] if parent else keys
        if index.count + tiers.engines.count + len(chain) > index.max_blocks:
            await self._make_index_room(call, namespace, chain)
        entered = index.enter(namespace, chain)
        try:
            index.link(entered[1:], entered[:-1])
            handles = entered[-len(keys) :]
            tiers.own(namespace, handles, call.pod)
            best = tiers.best(handles)
            request = tiers.learn(call, namespace, Step.PUT, handles, best != Tier.DISK)
            if not (missing := best == Tier.NONE).all():
                tiers.use(handles)
            if (missing := missing & distinct(handles)).any():
                places = await self._reserve(call, request, namespace, int(missing.sum()))
                await self._copy_in(namespace, handles[missing], places, source, missing)
            tiers.save(namespace, handles)
        finally:
            index.release(entered)
        if namespace.purged:
            raise Purged("the namespace was purged during this put")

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

    async def _copy_in(
        self, namespace: Namespace, handles: Handles, places: Places, source: Span, chosen: Mask
    ) -> None:
        size = namespace.block_bytes
        self._copying[namespace.tenant] += places.size
        try:
            with self._tiers.ram_writes.moving(len(handles) * size):
                moves = pair(_extents(source.offset, size, chosen), places.payload(size))
                await source.window.copy(moves, to_arena=True)
        except BaseException:
            self._ram.cancel(namespace, places)
            raise
        finally:
            self._copying[namespace.tenant] -= places.size
        new = self._ram.admit(namespace, handles, places)
        self._tiers.origin[new] = Tier.RAM

    async def _reserve(
        self, call: Call, request: Request, namespace: Namespace, count: int
    ) -> Places:
        while True:
            behind = self._is_behind(namespace.tenant, count * namespace.stride)
            request.storing = True
            places = None if behind else self._ram.reserve(namespace, count)
            request.storing = False
            if places is not None:
                return places
            if await self._tiers.changed.wait(call.deadline):
                continue
            if behind:
                tier = "disk" if self._tiers.disk.writable else "shared tier"
                raise DiskBehind(f"the {tier} is behind: half of RAM is waiting to be written")
            raise NoRoom("RAM is full of blocks that are pinned or in use")

    def _is_behind(self, tenant: int, size: int) -> bool:
        tiers = self._tiers
        if tiers.disk.writable and tiers.disk.settings.when_behind == "skip":
            return False
        unwritten = (
            tiers.writer.unwritten[tenant] + tiers.uploader.held[tenant] + self._copying[tenant]
        )
        too_much = unwritten > 0 and unwritten + size > tiers.writer.max_unwritten(tenant)
        return too_much and (tiers.disk.writable or tiers.shared.link.writable)


def _extents(offset: int, size: int, chosen: Mask) -> list[Extent]:
    """Where the chosen ones lie, of blocks that are back to back from `offset`."""
    spans = runs(chosen[1:] == chosen[:-1])
    return [
        (offset + start * size, (stop - start) * size) for start, stop in spans if chosen[start]
    ]
