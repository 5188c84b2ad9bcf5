"""Keeps the catalog in step with the disk tier. One task at a time may await its methods."""

import time
from collections.abc import Callable, Iterable

from tierd.blocks import Handles, NamespaceId, Tier
from tierd.index.node import Namespace, NodeIndex
from tierd.store.disk.tier import DiskTier
from tierd.tasks import Signal
from tierd.tiers.disk.records import BlockRow, NamespaceRow
from tierd.tiers.places import Places


class Ledger:
    def __init__(self, disk: DiskTier, index: NodeIndex, changed: Signal) -> None:
        self.stale_places: list[int] = []
        self._stale_namespaces: set[Namespace] = set()
        self._disk = disk
        self._index = index
        self._changed = changed
        disk.level.on_removed = self.removed

    @property
    def settled(self) -> bool:
        return not (self.stale_places or self._stale_namespaces)

    @property
    def has_purges(self) -> bool:
        """Whether a purged namespace could still come back after a crash."""
        return any(namespace.purged for namespace in self._stale_namespaces)

    def purged(self, namespace: Namespace) -> None:
        self._stale_namespaces.add(namespace)
        self._disk.work.fire()

    def purge_emptied(self, doomed: Callable[[NamespaceId], bool]) -> None:
        """A namespace that eviction took out of the index may still have rows in the catalog."""
        for namespace in self._stale_namespaces:
            if not namespace.uses and doomed(namespace.id):
                namespace.purged = True

    def removed(self, namespace: Namespace, places: Places) -> None:
        self.stale_places += places.offsets.tolist()
        if not namespace.blocks[Tier.DISK] and not namespace.purged:
            self._stale_namespaces.add(namespace)
        self._disk.work.fire()

    async def commit(self, written: Iterable[tuple[Namespace, Handles, Places]]) -> None:
        """Syncs the blocks' bytes, then records them."""
        namespaces, blocks = {}, []
        for namespace, handles, places in written:
            if not namespace.purged:
                blocks += self._rows(namespace, handles, places)
                namespaces[namespace] = NamespaceRow(
                    namespace.salt,
                    namespace.id,
                    namespace.model,
                    namespace.key_scheme,
                    namespace.born,
                    namespace.generation,
                )
        await self._disk.writers.run(self._disk.drive.commit, list(namespaces.values()), blocks)

    async def remove_stale(self) -> None:
        """Removes the rows of everything that has left the tier so far."""
        catalog, left = self._disk.drive.catalog, len(self.stale_places)
        await self._remove_namespaces()
        while left:
            places = self.stale_places[: min(left, catalog.rows_per_commit)]
            await self._disk.writers.run(catalog.remove_blocks, places)
            del self.stale_places[: len(places)]
            left -= len(places)
            await self._remove_namespaces()  # a purge must not wait for a long sweep
        self._changed.fire()

    async def _remove_namespaces(self) -> None:
        # One that was emptied may have been written to since.
        self._stale_namespaces = {
            each for each in self._stale_namespaces if each.purged or not each.blocks[Tier.DISK]
        }
        if namespaces := list(self._stale_namespaces):
            salts = [each.salt for each in namespaces]
            await self._disk.writers.run(self._disk.drive.catalog.remove_namespaces, salts)
            self._stale_namespaces.difference_update(namespaces)
            self._changed.fire()

    def _rows(self, namespace: Namespace, handles: Handles, places: Places) -> list[BlockRow]:
        index, salt, now = self._index, namespace.salt, int(time.time())
        return [
            BlockRow(place, salt, checksum, now, key, parent, owner, places.splits.get(place, []))
            for place, checksum, key, parent, owner in zip(
                places.offsets.tolist(),
                self._disk.checksums[handles].tolist(),
                index.keys(handles),
                index.keys(index.parent[handles]),
                index.owners.get(handles),
            )
        ]
