"""Keeps each drive's catalog in step with the disk tier."""

import time
from collections import deque
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, NamespaceId, Places, Tier
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime.tasks import Signal
from tierd.store.disk.bay import Bay
from tierd.store.disk.tier import DiskTier
from tierd.tiers.disk.purges import Purges
from tierd.tiers.disk.records import BlockRow, NamespaceRow


class Account:
    """What one catalog holds, and what has yet to leave it."""

    def __init__(self, recorded: int = 0) -> None:
        self.namespaces: dict[int, NamespaceId] = {}  # by salt
        self.dead: set[int] = set()  # salts
        self.emptied: set[Namespace] = set()  # dead too, unless they get a block first
        self.stale_places: deque[NDArray[np.int64]] = deque()
        self.recorded = recorded  # the time of the latest purge that the drive has, with all before

    def add_stale(self, places: NDArray[np.int64]) -> None:
        if len(places):
            self.stale_places.append(places)


class Ledger:
    """Only the task that has made a bay busy may await these methods for it."""

    def __init__(self, disk: DiskTier, index: NodeIndex, changed: Signal) -> None:
        self.accounts = {bay: Account() for bay in disk.bays}
        self.purges = Purges()
        self._disk = disk
        self._index = index
        self._changed = changed
        disk.level.on_removed = self.removed

    def is_settled(self, bay: Bay) -> bool:
        account = self.accounts[bay]
        pending = account.stale_places or account.dead or account.emptied
        return not pending and account.recorded == self.purges.latest

    @property
    def has_purges(self) -> bool:
        """Whether a drive that works, or else every drive, has yet to record a purge."""
        behind = [bay for bay, own in self.accounts.items() if own.recorded != self.purges.latest]
        return any(bay.writable for bay in behind) or 0 < len(behind) == len(self.accounts)

    def purge(self, tenant: str, ids: Collection[NamespaceId] | None) -> None:
        """Covers what only a catalog still has, on whichever drive, here or away."""
        for purged in [tenant] if ids is None else ids:
            self.purges.add(purged)
        for account in self.accounts.values():
            account.dead.update(
                salt
                for salt, id in account.namespaces.items()
                if (id.tenant == tenant if ids is None else id in ids)
            )
        self._disk.work.fire()

    def purged(self, namespaces: Collection[Namespace]) -> None:
        for namespace in namespaces:
            self.purges.add(namespace.id)
        for account in self.accounts.values():
            account.dead |= account.namespaces.keys() & {each.salt for each in namespaces}
        self._disk.work.fire()

    def removed(self, namespace: Namespace, places: Places) -> None:
        for bay, mine in self._disk.by_bay(places):
            if bay.opened:
                self.accounts[bay].add_stale(places.offsets[mine] - bay.base)
        if not namespace.blocks[Tier.DISK]:
            for account in self.accounts.values():
                if namespace.salt in account.namespaces:
                    account.emptied.add(namespace)
        self._disk.work.fire()

    def start_over(self, bay: Bay) -> None:
        """For an empty catalog."""
        self.accounts[bay] = Account(self.accounts[bay].recorded)

    async def commit(self, bay: Bay, written: Iterable[tuple[Namespace, Handles, Places]]) -> None:
        """Syncs the blocks' bytes, then records them."""
        namespaces, blocks = {}, []
        for namespace, handles, places in written:
            if not namespace.purged:
                blocks += self._rows(namespace, handles, places.shifted(-bay.base))
                self.accounts[bay].namespaces[namespace.salt] = namespace.id
                namespaces[namespace] = NamespaceRow(
                    namespace.salt,
                    namespace.id,
                    namespace.model,
                    namespace.key_scheme,
                    namespace.born,
                    namespace.generation,
                )
        await bay.writers.run(bay.drive.commit, list(namespaces.values()), blocks)

    async def settle(self, bay: Bay) -> None:
        """Removes the rows of everything that has left the drive so far."""
        stale, catalog = self.accounts[bay].stale_places, bay.drive.catalog
        left = len(stale)
        await self._remove_namespaces(bay)
        while left:
            places: list[int] = []
            while left and len(places) < catalog.rows_per_commit:
                places += stale.popleft().tolist()
                left -= 1
            try:
                await bay.writers.run(catalog.remove_blocks, places)
            except BaseException:
                stale.appendleft(np.array(places))
                raise
            await self._remove_namespaces(bay)  # a purge must not wait for a long sweep

    async def _remove_namespaces(self, bay: Bay) -> None:
        account, latest = self.accounts[bay], self.purges.latest
        purges = self.purges.encode() if account.recorded != latest else b""
        account.dead.update(each.salt for each in account.emptied if not each.blocks[Tier.DISK])
        account.emptied.clear()
        if salts := list(account.dead):
            await bay.writers.run(bay.drive.catalog.remove_namespaces, salts)
            account.dead.difference_update(salts)
            for salt in salts:
                account.namespaces.pop(salt, None)
        if purges:  # only now: a drive that has a purge on record is trusted to have done it
            await bay.writers.run(bay.drive.record_purges, purges)
            account.recorded = latest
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
