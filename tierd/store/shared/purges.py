"""Keeps the shared tier's generations and this node's in step.

A generation is part of each object's name and checksum, so old objects are misses once it rises.
A node reads it before it reads or writes objects, and once a second.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tierd.core.blocks import Generation, NamespaceId, scopes, tenant_scope
from tierd.core.errors import OverLimit
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import Signal, spawn
from tierd.store.generations import Generations
from tierd.store.shared.link import Link
from tierd.tiers.shared.objects import Objects, tenant_prefix

_POLL_SECONDS = 1.0
_MAX_PENDING = 4096
_MAX_DELETING = 64


class _Purge(NamedTuple):
    tenant: str
    id: NamespaceId | None  # None for the whole tenant
    number: int


class SharedPurges:
    def __init__(
        self, link: Link, generations: Generations, index: NodeIndex, changed: Signal
    ) -> None:
        self.deleting: list[str] = []  # a tenant for each deletion that is running
        self._link = link
        self._generations = generations
        self._index = index
        self._changed = changed
        self._pending: dict[str, _Purge] = {}  # by scope
        self._lacking: dict[str, int] = {}  # what the backend lost, or was never told
        self._work = Signal()

    def is_pending(self, tenant: str) -> bool:
        """Whether the backend has yet to record one of the tenant's purges."""
        return any(purge.tenant == tenant for purge in self._pending.values())

    def check_room(self, count: int) -> None:
        if len(self._pending) + count > _MAX_PENDING:
            raise OverLimit(f"{len(self._pending)} purges are waiting for the shared tier already")

    def add(self, scope: str, tenant: str, id: NamespaceId | None, number: int) -> None:
        self._pending[scope] = _Purge(tenant, id, number)
        self._work.fire()

    async def current(self, ids: Sequence[NamespaceId]) -> list[Generation | None]:
        """None while a purge is on its way. Raises OSError."""
        asked = [scope for id in ids for scope in scopes(id)]
        numbers = await self._link.call("look", self._link.backend.generations(asked))
        self._generations.learn(zip(asked, numbers))
        for scope, number in zip(asked, numbers):
            if number < (known := self._generations.number(scope)) and scope not in self._pending:
                self._lacking[scope] = known
        return [
            self._generations.confirm(id) if self._pending.keys().isdisjoint(scopes(id)) else None
            for id in ids
        ]

    async def refresh(self) -> None:
        ids = list(self._index.namespaces)
        for start in range(0, len(ids), 32):
            await self.current(ids[start : start + 32])

    async def run(self) -> None:
        link = self._link
        while True:
            with suppress(OSError):  # the link has noted it
                while self._pending and link.writable:
                    await self._record(*next(iter(self._pending.items())))
                while self._lacking and link.writable:
                    await link.call(
                        "write", link.backend.raise_generation(*self._lacking.popitem())
                    )
                if link.readable:
                    await self.refresh()
            if not (self._pending and link.writable):
                await self._work.wait(time.monotonic() + _POLL_SECONDS)

    async def _record(self, scope: str, purge: _Purge) -> None:
        link, (tenant, id, number) = self._link, purge
        asked = scopes(id) if id else [tenant_scope(tenant)]
        old = await link.call("write", link.backend.generations(asked))
        number = max(number, old[-1] + 1)  # this node's clock may be behind the last purger's
        await link.call("write", link.backend.raise_generation(scope, number))
        self._generations.learn([(scope, number)])
        if self._pending[scope] is purge:  # or it was asked for again meanwhile
            del self._pending[scope]
        if len(self.deleting) < _MAX_DELETING:
            prefix = Objects(id, Generation(*old)).prefix if id else tenant_prefix(tenant, old[0])
            self.deleting.append(tenant)
            spawn(self._delete(tenant, prefix))
        self._changed.fire()

    async def _delete(self, tenant: str, prefix: str) -> None:
        """Whatever this misses is never used again, so eviction takes it in its turn."""
        with suppress(Exception):
            await self._link.backend.delete_prefix(prefix)
        self.deleting.remove(tenant)
        self._changed.fire()
