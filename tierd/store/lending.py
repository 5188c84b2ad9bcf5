"""Answers other nodes. Their reads promote nothing, and take a bounded share of the arena."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

import numpy as np

from tierd.blocks import Mask, NamespaceId, Tier, padded
from tierd.store.borrow import borrow
from tierd.store.tiers import Tiers
from tierd.tiers.places import Places


class Loan(NamedTuple):
    present: Mask
    parents: list[bytes]  # of the present blocks
    places: Places


class Lender:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._index = tiers, tiers.index
        self._lent = Counter[tuple[int, bool]]()  # bytes, by tenant and whether the disk is needed

    def has(self, id: NamespaceId, keys: Sequence[bytes]) -> Mask:
        fits = padded(id.block_bytes) <= self._tiers.ram.limit(id.tenant)
        there: Mask = (self._tiers.best(self._index.find(id, keys)) != Tier.NONE) & fits
        return there

    @asynccontextmanager
    async def lend(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float
    ) -> AsyncIterator[Loan]:
        """Waits for room while it holds nothing. At the deadline it lends nothing."""
        while True:
            with ExitStack() as holds:
                loan = await self._borrow(id, keys, holds)
                if (loan.present | ~self.has(id, keys)).all():
                    yield loan
                    return
            if not await self._tiers.changed.wait(deadline):
                yield _nothing(id, keys)
                return

    async def _borrow(self, id: NamespaceId, keys: Sequence[bytes], holds: ExitStack) -> Loan:
        tiers, index = self._tiers, self._index
        if not (namespace := index.namespaces.get(id)) or not (there := self.has(id, keys)).any():
            return _nothing(id, keys)
        handles = namespace.find(keys)[there]
        # Apart, so that reads from a hung disk leave room for those from RAM.
        account = namespace.tenant, bool((tiers.best(handles) == Tier.DISK).any())
        size, lent = len(handles) * namespace.stride, self._lent[account]
        if lent and lent + size > tiers.ram.shares.assured[namespace.tenant] // 8:
            return _nothing(id, keys)
        self._lent[account] += size
        holds.callback(self._lent.subtract, {account: size})
        index.retain(handles)
        holds.callback(index.release, handles)
        tiers.use(handles)
        had, places = await borrow(tiers.ram, tiers.disk, index, namespace, handles, holds)
        if namespace.purged:
            return _nothing(id, keys)
        there[there] = had
        return Loan(there, index.keys(index.parent[handles[had]]), places)


def _nothing(id: NamespaceId, keys: Sequence[bytes]) -> Loan:
    return Loan(np.zeros(len(keys), bool), [], Places.over([], padded(id.block_bytes)))
