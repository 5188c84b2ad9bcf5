"""Answers other nodes. Their reads neither promote nor count as a use, and take a share of RAM."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

import numpy as np

from tierd.core.blocks import Mask, NamespaceId, Places, Tier, padded
from tierd.store.borrow import borrow
from tierd.store.tiers import Tiers

_POLL_SECONDS = 0.002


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
                if loan.present.all() or (loan.present | ~self.has(id, keys)).all():
                    yield loan
                    return
            await asyncio.sleep(_POLL_SECONDS)  # on a signal, two would keep waking each other
            if time.monotonic() > deadline:
                yield _nothing(id, keys)
                return

    async def _borrow(self, id: NamespaceId, keys: Sequence[bytes], holds: ExitStack) -> Loan:
        tiers, index = self._tiers, self._index
        namespace = index.namespaces.get(id)
        if not namespace or namespace.stride > tiers.ram.limit(id.tenant):
            return _nothing(id, keys)
        sources = tiers.best(handles := namespace.find(keys))
        handles = handles[there := sources != Tier.NONE]
        # Apart, so that reads from a hung disk leave room for those from RAM.
        account = namespace.tenant, bool((sources == Tier.DISK).any())
        size, lent = len(handles) * namespace.stride, self._lent[account]
        if lent and lent + size > tiers.ram.shares.assured[namespace.tenant] // 8:
            return _nothing(id, keys)
        self._lent[account] += size
        holds.callback(self._lent.subtract, {account: size})
        index.retain(handles)
        holds.callback(index.release, handles)
        had, places = await borrow(tiers.ram, tiers.disk, index, namespace, handles, holds)
        if namespace.purged:
            return _nothing(id, keys)
        there[there] = had
        return Loan(there, index.keys(index.parent[handles[had]]), places)


def _nothing(id: NamespaceId, keys: Sequence[bytes]) -> Loan:
    return Loan(np.zeros(len(keys), bool), [], Places.over([], padded(id.block_bytes)))
