"""Rebuilds the index from the drives' catalogs, before the daemon serves.

It reads no block: the checksum catches a row that lies. Long steps run in the drives' threads.
"""

import asyncio
import math
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, NamespaceId, Places, distinct, runs
from tierd.index.node import MAX_NAMESPACES_AT_ONCE, ON_DISK, Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.store.disk.bay import Bay
from tierd.store.disk.ledger import Ledger
from tierd.store.disk.shrink import shrink
from tierd.store.disk.tier import DiskTier
from tierd.tiers.disk import catalog, survey
from tierd.tiers.disk.drive import DiskError
from tierd.tiers.disk.purges import Purges
from tierd.tiers.disk.records import BlockRows, NamespaceRow
from tierd.tiers.disk.spread import Spread
from tierd.tiers.space import Space

_BATCH = 2048


class _Batch(NamedTuple):
    """Blocks that are in the index, and retained, but not yet on the tier."""

    namespace: Namespace
    handles: Handles
    places: Places
    checksums: NDArray[np.uint64]
    written: NDArray[np.uint32]


class Recovery:
    def __init__(self, disk: DiskTier, ledger: Ledger, index: NodeIndex) -> None:
        self._disk, self._level = disk, disk.level
        self._ledger = ledger
        self._index = index
        self._namespaces: dict[int, Namespace] = {}  # by salt
        self._admitted: dict[Bay, list[tuple[Namespace, Handles]]] = {bay: [] for bay in disk.bays}
        self._written = [np.zeros(0, np.uint32)]  # in step with `_admitted`

    @property
    def _bays(self) -> list[Bay]:
        return [bay for bay in self._disk.bays if bay.opened]

    async def run(self) -> None:
        with ExitStack() as stack:
            for row in await self._live_namespaces():
                namespace = stack.enter_context(self._index.open(row.id, row.salt))
                namespace.model, namespace.key_scheme = row.model, row.key_scheme
                namespace.born, namespace.generation = row.born, row.generation
                namespace.used_at = -math.inf  # until its blocks say when they were written
                self._namespaces[row.salt] = namespace
            for bay in self._bays:
                await self._load(bay)
            for namespace in self._namespaces.values():
                self._ledger.removed(namespace, Places.over([], namespace.stride))
        await self._order_by_age()
        await self._evict_excess()
        await self._find_holes()
        if any(bay.drive.oversized for bay in self._bays):
            await shrink(self._disk, self._ledger, self._index, self._admitted)
            await self._find_holes()

    async def _live_namespaces(self) -> list[NamespaceRow]:
        """Of two lives of one name, which drives that were apart can have, the later one wins."""
        bays = self._bays
        purges = Purges(entry for bay in bays for entry in bay.drive.purges.entries())
        self._ledger.purges = purges
        latest: dict[NamespaceId, NamespaceRow] = {}
        for bay, rows in zip(bays, await asyncio.gather(*map(self._open_catalog, bays))):
            account, own = self._ledger.accounts[bay], bay.drive.purges
            account.recorded = purges.latest if own.entries() == purges.entries() else -1
            for row in rows:
                account.namespaces[row.salt] = row.id
                if purges.missed(own, row.id):
                    account.dead.add(row.salt)
                else:
                    latest[row.id] = max(row, latest.get(row.id, row), key=_age)
        live = {row.salt: row for row in list(latest.values())[:MAX_NAMESPACES_AT_ONCE]}
        for account in self._ledger.accounts.values():
            account.dead |= account.namespaces.keys() - live.keys()
        return list(live.values())

    async def _open_catalog(self, bay: Bay) -> list[NamespaceRow]:
        try:
            # The checks of all the catalogs may have to share one core.
            size = sum(each.drive.catalog_bytes for each in self._bays)
            return await bay.at_start(bay.drive.open_catalog, size=size)
        except DiskError as error:
            bay.lose(error)
            return []

    async def _load(self, bay: Bay) -> None:
        batches: list[_Batch] = []
        try:
            try:
                lengths, chunks = (
                    await bay.at_start(bay.drive.files.lengths),
                    bay.drive.catalog.blocks(),
                )
                while rows := await bay.at_start(next, chunks, None):
                    await self._enter_all(bay, rows, lengths, batches)
            except catalog.Damaged as error:
                await bay.at_start(bay.drive.replace_catalog, error)
                self._ledger.start_over(bay)
            else:
                await self._admit(bay, batches)
            bay.drive.catalog.is_new = False
        except DiskError as error:
            bay.lose(error)
        for batch in batches:
            self._index.release(batch.handles)
            await asyncio.sleep(0)

    async def _enter_all(
        self, bay: Bay, rows: BlockRows, lengths: list[int], batches: list[_Batch]
    ) -> None:
        account, index = self._ledger.accounts[bay], self._index
        entered = np.zeros(len(rows.places), bool)
        order = np.flatnonzero(rows.sound)
        salts = rows.salts[order := order[np.argsort(rows.salts[order], kind="stable")]]
        for start, stop in runs(salts[1:] == salts[:-1]) if len(order) else ():
            if (salt := int(salts[start])) not in account.namespaces or salt in account.dead:
                continue
            namespace, rest = self._namespaces[salt], order[start:stop]
            while len(rest) and (room := min(_BATCH, (index.max_blocks - index.count) // 2)):
                chosen, rest = rest[:room], rest[room:]  # half the room: parents count too
                places = Places(namespace.stride, rows.places[chosen], rows.splits(chosen))
                whole = survey.lies_whole(places, lengths)
                metrics.CORRUPT_BLOCKS.labels("disk").inc(int((~whole).sum()))
                if len(chosen := chosen[whole]):
                    entered[chosen] = True
                    handles = self._enter(namespace, rows, chosen)
                    sums, written = rows.checksums[chosen], rows.written[chosen]
                    batches.append(_Batch(namespace, handles, places[whole], sums, written))
                await asyncio.sleep(0)
        account.add_stale(rows.places[~entered])

    def _enter(self, namespace: Namespace, rows: BlockRows, chosen: NDArray[np.int64]) -> Handles:
        index, keys, parent_keys = self._index, rows.keys(chosen), rows.parents(chosen)
        handles = index.enter(namespace, keys)
        # Most blocks lie right after their parent.
        apart = [at for at, key in enumerate(parent_keys) if not at or key != keys[at - 1]]
        named = [at for at in apart if parent_keys[at]]
        parents = np.roll(handles, 1)
        parents[apart] = 0
        parents[named] = index.enter(namespace, [parent_keys[at] for at in named])
        index.link(handles[parents != 0], parents[parents != 0], checked=False)
        index.release(parents[named])
        for owner, positions in rows.owners(chosen).items():
            index.owners.set(handles[positions], owner)
        return handles

    async def _admit(self, bay: Bay, batches: list[_Batch]) -> None:
        all_places = [batch.places for batch in batches]
        clear = await bay.at_start(survey.clear_of_others, all_places, size=bay.drive.catalog_bytes)
        await asyncio.to_thread(self._index.cut_cycles)
        now, epoch = time.monotonic(), time.time() - time.monotonic()
        for (namespace, handles, places, sums, written), good in zip(batches, clear):
            namespace.used_at = max(namespace.used_at, min(now, int(written.max()) - epoch))
            good &= distinct(handles) & ~self._index.has(handles, ON_DISK)
            self._ledger.accounts[bay].add_stale(places.offsets[~good])
            self._disk.checksums[handles[good]] = sums[good]
            kept = self._level.admit(namespace, handles[good], places[good].shifted(bay.base))
            self._admitted[bay].append((namespace, kept))
            self._written.append(written[good])
            await asyncio.sleep(0)

    async def _order_by_age(self) -> None:
        def newest_first() -> Handles:
            handles = [each for batches in self._admitted.values() for _, each in batches]
            age = ~np.concatenate(self._written)
            return np.concatenate([np.zeros(0, np.int64), *handles])[np.argsort(age, kind="stable")]

        handles = await asyncio.to_thread(newest_first)
        for start in reversed(range(0, len(handles), _BATCH)):
            self._level.use(handles[start : start + _BATCH])
            await asyncio.sleep(0)

    async def _evict_excess(self) -> None:
        level = self._level
        self._set_spaces({bay: Space(bay.drive.capacity, []) for bay in self._bays})
        for tenant in range(len(level.policies)):
            while excess := level.shares.over_quota(tenant, 0):
                level.evict(excess, sys.maxsize, "quota", tenant)
                await asyncio.sleep(0)
        while (excess := level.used_bytes - level.space.capacity) > 0:
            level.evict(excess, sys.maxsize, "full", level.shares.donors()[0])
            await asyncio.sleep(0)

    async def _find_holes(self) -> None:
        used: dict[Bay, list[Places]] = {bay: [] for bay in self._disk.bays}
        for batches in self._admitted.values():
            for namespace, handles in batches:
                places = self._level.places(namespace, handles[self._index.has(handles, ON_DISK)])
                for bay, mine in self._disk.by_bay(places):
                    used[bay].append(places[mine].shifted(-bay.base))
                await asyncio.sleep(0)
        self._set_spaces(
            {
                bay: await asyncio.to_thread(survey.free_space, bay.drive.files.regions, used[bay])
                for bay in self._bays
            }
        )

    def _set_spaces(self, spaces: dict[Bay, Space]) -> None:
        self._disk.spread = Spread([spaces.get(bay) or Space(0, []) for bay in self._disk.bays])
        self._level.set_space(self._disk.spread)


def _age(row: NamespaceRow) -> tuple[int, bool]:
    return row.born, row.generation is not None
