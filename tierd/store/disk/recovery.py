"""Rebuilds the index from the catalog, before the daemon serves.

It reads no block unless it has to move one: the checksum catches a row that lies.
"""

import logging
import sys
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd import metrics
from tierd.blocks import PAGE, Extent, Handles, Mask, distinct
from tierd.index.node import MAX_NAMESPACES, ON_DISK, Namespace, NodeIndex
from tierd.store.disk.ledger import Ledger
from tierd.store.disk.tier import DiskTier
from tierd.tiers.checksum import namespace_seed
from tierd.tiers.disk import catalog
from tierd.tiers.disk.files import OFFSET_BITS
from tierd.tiers.disk.records import BlockRow
from tierd.tiers.places import Places
from tierd.tiers.space import Space

log = logging.getLogger(__name__)

_BATCH = 8192
_MOVE_BYTES = 64 << 20
Numbers = NDArray[np.int64]


class _Batch(NamedTuple):
    namespace: Namespace
    handles: Handles
    places: Places
    checksums: NDArray[np.uint64]
    written: Numbers


class Recovery:
    def __init__(self, disk: DiskTier, ledger: Ledger, index: NodeIndex, scratch: int) -> None:
        """The first `scratch` bytes of the arena are free to use."""
        self._disk, self._drive, self._level = disk, disk.drive, disk.level
        self._ledger = ledger
        self._index = index
        self._scratch = scratch
        self._lengths = self._drive.files.lengths()
        self._batches: list[_Batch] = []

    async def run(self) -> None:
        try:
            self._load()
        except catalog.Damaged as error:
            while self._batches:
                self._index.release(self._batches.pop().handles)
            self._drive.catalog.close()
            self._drive.replace_catalog(error)
        self._admit()
        self._level.set_space(Space(self._drive.capacity, []))
        for tenant in range(len(self._level.policies)):
            while excess := self._level.shares.over_quota(tenant, 0):
                self._level.evict(excess, sys.maxsize, "quota", tenant)
        while (excess := self._level.used_bytes - self._drive.capacity) > 0:
            self._level.evict(excess, sys.maxsize, "full", self._level.shares.donors()[0])
        self._find_holes()
        if self._drive.files.oversized():
            await self._shrink()
        self._drive.catalog.fit_budget()
        for batch in self._batches:
            self._index.release(batch.handles)

    def _load(self) -> None:
        with ExitStack() as stack:
            namespaces = {}
            for row in islice(self._drive.catalog.namespaces(), MAX_NAMESPACES):
                namespace = stack.enter_context(self._index.open(row.id, row.salt))
                namespace.model, namespace.key_scheme = row.model, row.key_scheme
                namespace.born, namespace.generation = row.born, row.generation
                namespaces[namespace.salt] = namespace
            rows = self._drive.catalog.blocks()
            while chunk := list(islice(rows, _BATCH)):
                groups = defaultdict(list)
                for block in chunk:
                    if isinstance(block, int):
                        self._ledger.stale_places.append(block)
                    elif block.salt in namespaces and self._lies_whole(block, namespaces):
                        groups[block.salt, block.owner].append(block)
                    else:
                        self._ledger.stale_places.append(block.place)
                for (salt, owner), blocks in groups.items():
                    self._enter(namespaces[salt], owner, blocks)
            for namespace in namespaces.values():
                self._ledger.removed(namespace, Places.over([], namespace.stride))

    def _lies_whole(self, block: BlockRow, namespaces: dict[int, Namespace]) -> bool:
        stride = namespaces[block.salt].stride
        extents = block.split or [(block.place, stride)]
        for start, length in extents:
            number, offset = divmod(start, 1 << OFFSET_BITS)
            stride -= length
            aligned = length and not (start % PAGE or length % PAGE)
            if (
                not aligned
                or number >= len(self._lengths)
                or offset + length > self._lengths[number]
            ):
                metrics.CORRUPT_BLOCKS.labels("disk").inc()
                return False
        return not stride and extents[0][0] == block.place

    def _enter(self, namespace: Namespace, owner: str, blocks: list[BlockRow]) -> None:
        index = self._index
        while blocks and (room := (index.max_blocks - index.count) // 2) > 0:  # parents count too
            fitting, blocks = blocks[:room], blocks[room:]
            offsets, _, sums, written, keys, parent_keys, _, splits = zip(*fitting)
            handles = index.enter(namespace, keys)
            parents = index.enter(namespace, list(filter(None, parent_keys)))
            index.link(handles[np.array(list(map(bool, parent_keys)))], parents)
            index.release(parents)
            index.owners.set(handles, owner)
            split = {offset: extents for offset, extents in zip(offsets, splits) if extents}
            places = Places(namespace.stride, np.array(offsets, np.int64), split)
            self._batches.append(
                _Batch(namespace, handles, places, np.array(sums, np.uint64), np.array(written))
            )
        self._ledger.stale_places += [block.place for block in blocks]

    def _admit(self) -> None:
        if not self._batches:
            return
        owner, start, end = _extents([batch.places for batch in self._batches])
        overlapping = owner[1:][start[1:] < np.maximum.accumulate(end)[:-1]]
        for at, (namespace, handles, places, sums, written) in enumerate(self._batches):
            good = distinct(handles) & ~self._index.has(handles, ON_DISK)
            good &= ~np.isin(places.offsets, overlapping)
            self._ledger.stale_places += places.offsets[~good].tolist()
            self._disk.checksums[handles[good]] = sums[good]
            self._level.admit(namespace, handles[good], places[good])
            self._index.release(handles[~good])
            self._batches[at] = _Batch(namespace, handles[good], places[good], sums, written[good])
        handles = np.concatenate([batch.handles for batch in self._batches])
        written = np.concatenate([batch.written for batch in self._batches])
        oldest_first = handles[np.argsort(written, kind="stable")]
        for at in range(0, len(handles), _BATCH):
            self._level.use(oldest_first[at : at + _BATCH][::-1])

    def _kept(self) -> list[tuple[Namespace, Handles]]:
        return [
            (batch.namespace, batch.handles[self._index.has(batch.handles, ON_DISK)])
            for batch in self._batches
        ]

    def _find_holes(self) -> None:
        _, start, end = _extents([self._level.places(*kept) for kept in self._kept()])
        holes: list[Extent] = []
        for first, length in self._drive.files.regions:
            inside = (start >= first) & (start < first + length)
            left, right = np.append(first, end[inside]), np.append(start[inside], first + length)
            holes += zip(left[left < right].tolist(), (right - left)[left < right].tolist())
        self._level.set_space(Space(self._drive.capacity, holes))

    async def _shrink(self) -> None:
        """Moves what a smaller disk.size leaves outside, then gives the space back."""
        await self._ledger.remove_stale()
        lost = []
        for namespace, handles in self._kept():
            outside = handles[self._outside(self._level.places(namespace, handles))]
            step = max(1, min(_MOVE_BYTES, self._scratch) // namespace.stride)
            for at in range(0, len(outside), step):
                lost.append(await self._move(namespace, outside[at : at + step]))
        for handles in lost:
            self._level.drop(handles, "full")
        self._find_holes()
        await self._ledger.remove_stale()
        self._drive.files.trim()

    def _outside(self, places: Places) -> Mask:
        owner, start, end = _extents([places])
        limits = np.array([first + length for first, length in self._drive.files.regions])
        beyond = end > limits[np.minimum(start >> OFFSET_BITS, len(limits) - 1)]
        return np.isin(places.offsets, owner[beyond])

    async def _move(self, namespace: Namespace, handles: Handles) -> Handles:
        """Returns the blocks that it could not move."""
        count = min(self._level.space.free_bytes, self._scratch) // namespace.stride
        handles, rest = handles[:count], handles[count:]
        if not len(handles):
            return rest
        seed, keys = namespace_seed(namespace.id, namespace.salt), self._index.keys(handles)
        old = self._level.places(namespace, handles)
        scratch = Places.over([(0, old.size)], namespace.stride)
        new = Places.over(self._level.space.take(old.size), namespace.stride)
        intact = self._drive.read(old, scratch)
        intact &= self._drive.write(seed, keys, scratch, new) == self._disk.checksums[handles]
        await self._ledger.commit([(namespace, handles, new)])
        self._level.relocate(namespace, handles, new)
        return np.concatenate((rest, handles[~intact]))


def _extents(batches: list[Places]) -> tuple[Numbers, Numbers, Numbers]:
    """Every extent in order of place: its block's own place, its start and its end."""
    parts = [np.zeros((0, 3), np.int64)]
    for places in batches:
        whole = places.offsets[~np.isin(places.offsets, list(places.splits))]
        parts.append(np.stack((whole, whole, whole + places.stride), axis=1))
        for place, extents in places.splits.items():
            parts.append(np.array([(place, start, start + length) for start, length in extents]))
    table = np.concatenate(parts)
    owner, start, end = table[np.argsort(table[:, 1])].T
    return owner, start, end
