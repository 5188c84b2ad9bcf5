"""Makes a purge hold on the shared tier, and on every node that uses it.

A purge raises a generation on the backend. It is part of each object's name and checksum, so old
objects are misses from then on. Every node reads the generation before it reads or writes objects,
and once a second, and drops its own copies when it has risen. Otherwise it would upload them again.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tierd.blocks import Generation, NamespaceId
from tierd.errors import OverLimit
from tierd.index.node import Namespace, NodeIndex
from tierd.store.shared.link import Link
from tierd.tasks import Signal, spawn
from tierd.tiers.shared.objects import Objects, namespace_scope, tenant_prefix, tenant_scope

_POLL_SECONDS = 1.0
_MAX_PENDING = 4096


class _Purge(NamedTuple):
    tenant: str
    id: NamespaceId | None  # None for the whole tenant


class Generations:
    def __init__(self, link: Link, index: NodeIndex, changed: Signal) -> None:
        self.on_purged: Callable[[Namespace], object] = lambda _: None
        self.deleting: set[asyncio.Task[None]] = set()
        self._link = link
        self._index = index
        self._changed = changed
        self._pending: dict[_Purge, int] = {}  # and when it was asked for
        self._purges = 0
        self._work = Signal()

    def is_pending(self, tenant: str) -> bool:
        """Whether the backend has yet to record one of the tenant's purges."""
        return any(purge.tenant == tenant for purge in self._pending)

    def purge(self, tenant: str, id: NamespaceId | None) -> None:
        if len(self._pending) >= _MAX_PENDING and (tenant, id) not in self._pending:
            raise OverLimit(f"{_MAX_PENDING} purges are waiting for the shared tier already")
        self._pending[_Purge(tenant, id)] = time.time_ns() // 1000
        self._purges += 1
        self._work.fire()

    async def current(self, ids: Sequence[NamespaceId]) -> list[Generation | None]:
        """None while a purge is on its way. Raises OSError."""
        while True:
            purges, asked = self._purges, time.monotonic()
            scopes = [
                scope for id in ids for scope in (tenant_scope(id.tenant), namespace_scope(id))
            ]
            numbers = await self._link.call("look", self._link.backend.generations(scopes))
            if purges == self._purges:  # or the answer may be from before one
                pairs = map(Generation, numbers[::2], numbers[1::2])
                return [self._learn(id, generation, asked) for id, generation in zip(ids, pairs)]

    async def refresh(self) -> None:
        ids = list(self._index.namespaces)
        for start in range(0, len(ids), 32):
            await self.current(ids[start : start + 32])

    async def run(self) -> None:
        while True:
            with suppress(OSError):  # the link has noted it
                while self._pending and self._link.writable:
                    await self._record(*next(iter(self._pending.items())))
                if self._link.readable:
                    await self.refresh()
            if not (self._pending and self._link.writable):
                await self._work.wait(time.monotonic() + _POLL_SECONDS)

    def _learn(self, id: NamespaceId, generation: Generation, asked: float) -> Generation | None:
        if (id.tenant, None) in self._pending or (id.tenant, id) in self._pending:
            return None
        namespace = self._index.namespaces.get(id)
        if namespace and asked > namespace.checked:
            # A generation is also the purge's time, for blocks from before we first could ask.
            known = namespace.generation or (namespace.born, namespace.born)
            if any(new > old for new, old in zip(generation, known)):
                self.on_purged(namespace)
            else:
                namespace.generation, namespace.checked = generation, asked
        return generation

    async def _record(self, purge: _Purge, asked: int) -> None:
        backend, (tenant, id) = self._link.backend, purge
        scopes = [tenant_scope(tenant), *([namespace_scope(id)] if id else [])]
        old = await self._link.call("write", backend.generations(scopes))
        await self._link.call("write", backend.raise_generation(scopes[-1], asked))
        if self._pending[purge] == asked:  # or it was asked for again meanwhile
            del self._pending[purge]
        self._purges += 1
        prefix = Objects(id, Generation(*old)).prefix if id else tenant_prefix(tenant, old[0])
        self.deleting.add(spawn(self._delete(prefix)))
        self._changed.fire()

    async def _delete(self, prefix: str) -> None:
        """Whatever this misses is never used again, so eviction takes it in its turn."""
        with suppress(OSError):
            await self._link.backend.delete_prefix(prefix)
        self.deleting.discard(asyncio.current_task())
        self._changed.fire()
