"""Applies a snapshot, after the local tiers have recovered and before the daemon serves.

A sealed snapshot brings back the blocks that are still in the arena. From any other, only what the
local tiers have themselves recovered counts, so it cannot bring back a wrong or a purged block.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import RAM_RANK, Extent, Handles, Places, Tier, distinct, runs, scopes
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeLog, every_size
from tierd.runtime.health import PROGRESS
from tierd.runtime.tasks import Waiter
from tierd.store.restart.refill import Refill
from tierd.store.restart.snapshot import SavedKeys, SavedNamespace, Snapshot, policy_group
from tierd.tiers.hierarchy import Hierarchy
from tierd.tiers.residency import OLDEST, TICKS_PER_SECOND, UNLISTED, Space

_BATCH = 2048
Rows = NDArray[np.int64]


class Restore:
    """One run over one snapshot."""

    def __init__(
        self, index: NodeIndex, tiers: Hierarchy, purges: PurgeLog, snapshot: Snapshot, sealed: bool
    ) -> None:
        self._index, self._tiers, self._ram, self._purges = index, tiers, tiers.ram, purges
        self._about, self._groups, self._sealed = snapshot.about, snapshot.groups, sealed
        self._blocks = blocks = snapshot.groups["blocks"]
        self._keys = SavedKeys(blocks, "keys")
        # Marks mean something only to the policy that gave them, with what it saved.
        has_policy = bool(snapshot.groups.get(policy_group(RAM_RANK, 0)))
        self._marks = blocks["marks"] * (has_policy and self._about.policy == self._ram.policy_name)
        downtime = max(0, time.time() - self._about.saved_at) * TICKS_PER_SECOND
        self._ages = np.minimum(blocks["ages"].astype(float) + downtime, OLDEST).astype(np.uint32)

    async def run(self, refill: Refill) -> None:
        PROGRESS.step = f"restoring the {len(self._marks):,} blocks that were in RAM"
        await self._load_policies()
        self._purges.learn(self._about.generations.items())
        with ExitStack() as stack:
            namespaces = [each and self._open(each, stack) for each in self._about.namespaces]
            batches = self._batches(namespaces)
            if self._sealed:
                await self._admit_all(batches)
            handles = np.zeros(len(self._marks), np.int64)
            for namespace, rows in batches:
                handles[rows] = namespace.find(self._keys[rows])
                await asyncio.sleep(0)
            await self._order(handles)
            await self._pin(namespaces)
            await refill.plan(handles, self._marks, self._ages)

    async def _load_policies(self) -> None:
        for at, name in enumerate(self._about.tenants):
            number = UNLISTED if name is None else self._index.tenants.get(name)
            for rank, residency in enumerate(self._tiers.residencies, start=RAM_RANK):
                if number is not None and (learned := self._groups.get(policy_group(rank, at))):
                    residency.policies[number].load(learned)
                    await asyncio.sleep(0)

    def _open(self, saved: SavedNamespace, stack: ExitStack) -> Namespace | None:
        """Returns None if the namespace is not the one that was saved, or may have been purged."""
        known = self._index.namespaces.get(saved.id)
        if known.salt != saved.salt if known else not self._sealed:
            return None
        heard = map(self._purges.generation, scopes(saved.id))
        by_name = self._purges.generation(scopes(every_size(saved.id))[1])
        own = saved.generation or (saved.born, saved.born)
        if any(map(int.__gt__, heard, own)) or by_name > max(saved.born, *own):
            return None
        namespace = stack.enter_context(self._index.open(saved.id, saved.salt))
        namespace.born, namespace.generation = saved.born, namespace.generation or saved.generation
        namespace.model = namespace.model or saved.model
        namespace.key_scheme = namespace.key_scheme or saved.key_scheme
        namespace.traits = saved.traits
        used_at = time.monotonic() - max(0, time.time() - saved.last_use)
        namespace.used_at = max(used_at, namespace.used_at) if known else used_at
        return namespace

    def _batches(self, namespaces: list[Namespace | None]) -> list[tuple[Namespace, Rows]]:
        """Cuts the rows into batches of one namespace each, roughly hottest first."""
        order = np.argsort(self._blocks["namespaces"], kind="stable")
        numbers, batches = self._blocks["namespaces"][order], []
        size = min(_BATCH, self._index.max_blocks // 8)
        for start, stop in runs(numbers[1:] == numbers[:-1]) if len(order) else ():
            if namespace := namespaces[numbers[start]]:
                cuts = range(start, stop, size)
                batches += [(namespace, order[at : min(at + size, stop)]) for at in cuts]
        return sorted(batches, key=lambda batch: batch[1][0])

    async def _admit_all(self, batches: list[tuple[Namespace, Rows]]) -> None:
        ram, offsets = self._ram, self._blocks["offsets"]
        parents, splits = SavedKeys(self._blocks, "parents"), defaultdict[int, list[Extent]](list)
        for offset, start, length in self._blocks["splits"].tolist():
            splits[offset].append((start, length))
        ram.set_space(Space(ram.arena.size, []))
        with ExitStack() as holds:  # A smaller index then makes room at the cost of colder blocks.
            used = []
            for namespace, rows in batches:
                keys = self._keys[rows := rows[offsets[rows] >= 0]]
                above, follows = parents[rows], self._blocks["follows"][rows]
                for at, key in zip(np.flatnonzero(follows), self._keys[rows[follows] - 1]):
                    above[at] = key
                if keys and await self._make_index_room(namespace, {*keys, *above} - {b""}):
                    used.append(places := Places.among(namespace.stride, offsets[rows], splits))
                    holds.enter_context(ram.holding(handles := self._enter(namespace, keys, above)))
                    self._admit(namespace, handles, places, rows)
                await asyncio.sleep(0)
        ram.set_space(await asyncio.to_thread(Space.around, [(0, ram.arena.size)], used))

    async def _make_index_room(self, namespace: Namespace, keys: set[bytes]) -> bool:
        found = namespace.find(list(keys))
        with self._index.holding(found[found != 0]):
            return await self._tiers.make_index_room(int((found == 0).sum()), Waiter(0))

    def _enter(self, namespace: Namespace, keys: list[bytes], parents: list[bytes]) -> Handles:
        """Adds the blocks to the index, and holds them."""
        index, named = self._index, [at for at, key in enumerate(parents) if key]
        handles = index.enter(namespace, keys)
        above = index.enter(namespace, [parents[at] for at in named])
        index.link(handles[named], above)
        index.release(above)
        return handles

    def _admit(self, namespace: Namespace, handles: Handles, places: Places, rows: Rows) -> None:
        ram, owners = self._ram, self._blocks["owners"][rows]
        ram.admit(namespace, handles, places, wanted=True, marks=self._marks[rows])
        ram.origin[handles] = Tier.RAM
        for owner in np.unique(owners).tolist():
            self._index.owners.set(handles[owners == owner], self._about.owners[owner])
        self._index.release(handles)

    async def _order(self, handles: Handles) -> None:
        """Gives RAM's blocks their old order across namespaces, and their old ages."""
        here = self._ram.here[handles]
        self._ram.set_ages(handles := handles[here], self._ages[here])
        for start in reversed(range(0, len(handles), _BATCH)):
            self._ram.reorder(handles[start : start + _BATCH])
            await asyncio.sleep(0)

    async def _pin(self, namespaces: list[Namespace | None]) -> None:
        """Pins blocks that are not in RAM yet too, so that an Unpin finds them."""
        pins, keys, stop = self._ram.pins, SavedKeys(self._groups["pins"], "keys"), 0
        for number, label, count in self._about.labels:
            rows = slice(stop, stop := stop + count)
            if namespace := namespaces[number]:
                handles, left = namespace.find(keys[rows]), self._groups["pins"]["ends"][rows]
                left = left - time.time()
                kept = (left > 0) & (self._tiers.local_ranks(handles) != 0) & distinct(handles)
                pins.restore(namespace, label, handles[kept], left[kept])
            await asyncio.sleep(0)
        pins.trim()
