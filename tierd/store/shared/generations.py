"""Makes a purge hold on the shared tier, and on every node that uses it.

A purge raises a generation on the backend. It is part of each object's name and checksum, so old
objects are misses from then on. Every node reads the generation before it reads or writes objects,
and once a second, and drops its own copies when it has risen. Otherwise it would upload them again.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tierd.blocks import Generation, NamespaceId, microseconds
from tierd.errors import OverLimit
from tierd.index.node import Namespace, NodeIndex
from tierd.store.shared.link import Link
from tierd.tasks import Signal, spawn
from tierd.tiers.shared.objects import Objects, namespace_scope, tenant_prefix, tenant_scope

_POLL_SECONDS = 1.0
_MAX_PENDING = 4096
_MAX_SCOPES = 32_768
_MAX_DELETING = 64


class _Purge(NamedTuple):
    tenant: str
    id: NamespaceId | None  # None for the whole tenant


class _Seen(NamedTuple):
    number: int
    at: int  # when this node first heard of it


class Generations:
    def __init__(self, link: Link, index: NodeIndex, changed: Signal) -> None:
        self.on_purged: Callable[[Namespace], object] = lambda _: None
        self.deleting: list[str] = []  # a tenant for each deletion that is running
        self._link = link
        self._index = index
        self._changed = changed
        self._pending: dict[_Purge, int] = {}  # and when it was asked for
        self._highest: dict[str, _Seen] = {}  # by scope, least recently asked first
        self._lost: dict[str, int] = {}  # what the backend has forgotten, if it was wiped
        self._work = Signal()

    def is_pending(self, tenant: str) -> bool:
        """Whether the backend has yet to record one of the tenant's purges."""
        return any(purge.tenant == tenant for purge in self._pending)

    def purge(self, tenant: str, id: NamespaceId | None) -> None:
        if len(self._pending) >= _MAX_PENDING and (tenant, id) not in self._pending:
            raise OverLimit(f"{_MAX_PENDING} purges are waiting for the shared tier already")
        self._pending[_Purge(tenant, id)] = microseconds()
        self._work.fire()

    async def current(self, ids: Sequence[NamespaceId]) -> list[Generation | None]:
        """None while a purge is on its way. Raises OSError."""
        scopes = [scope for id in ids for scope in (tenant_scope(id.tenant), namespace_scope(id))]
        numbers = await self._link.call("look", self._link.backend.generations(scopes))
        seen = list(map(self._see, scopes, numbers))
        return list(map(self._learn, ids, seen[::2], seen[1::2]))

    async def refresh(self) -> None:
        ids = list(self._index.namespaces)
        for start in range(0, len(ids), 32):
            await self.current(ids[start : start + 32])

    async def run(self) -> None:
        while True:
            with suppress(OSError):  # the link has noted it
                while self._pending and self._link.writable:
                    await self._record(*next(iter(self._pending.items())))
                while self._lost and self._link.writable:
                    await self._link.call(
                        "write", self._link.backend.raise_generation(*self._lost.popitem())
                    )
                if self._link.readable:
                    await self.refresh()
            if not (self._pending and self._link.writable):
                await self._work.wait(time.monotonic() + _POLL_SECONDS)

    def _see(self, scope: str, number: int) -> _Seen:
        """It never falls: answers can overtake each other, or come from an empty mount."""
        seen = self._highest.pop(scope, _Seen(0, 0))
        if number > seen.number:
            seen = _Seen(number, microseconds())
        elif number < seen.number:
            self._lost[scope] = seen.number
        if seen.number:
            self._highest[scope] = seen
            if len(self._highest) > _MAX_SCOPES:
                del self._highest[next(iter(self._highest))]
        return seen

    def _learn(self, id: NamespaceId, *seen: _Seen) -> Generation | None:
        if (id.tenant, None) in self._pending or (id.tenant, id) in self._pending:
            return None
        generation = Generation(*(each.number for each in seen))
        if not (namespace := self._index.namespaces.get(id)):
            return generation
        if namespace.generation:
            purged = any(new > old for new, old in zip(generation, namespace.generation))
            generation = Generation(*map(max, generation, namespace.generation))
        else:
            # Its blocks came before we could ask. A generation is also the time of its purge.
            purged = any(min(each) > namespace.born for each in seen)
        if purged:
            self.on_purged(namespace)
        else:
            namespace.generation = generation
        return generation

    async def _record(self, purge: _Purge, asked: int) -> None:
        link, (tenant, id) = self._link, purge
        scopes = [tenant_scope(tenant), *([namespace_scope(id)] if id else [])]
        numbers = await link.call("write", link.backend.generations(scopes))
        old = [seen.number for seen in map(self._see, scopes, numbers)]
        new = max(old[-1] + 1, asked)
        await link.call("write", link.backend.raise_generation(scopes[-1], new))
        if self._see(scopes[-1], new).number == new:
            self._highest[scopes[-1]] = _Seen(new, asked)  # this node dropped its own blocks then
        if self._pending[purge] == asked:  # or it was asked for again meanwhile
            del self._pending[purge]
        if len(self.deleting) < _MAX_DELETING:
            prefix = Objects(id, Generation(*old)).prefix if id else tenant_prefix(tenant, old[0])
            self.deleting.append(tenant)
            spawn(self._delete(tenant, prefix))
        self._changed.fire()

    async def _delete(self, tenant: str, prefix: str) -> None:
        """Whatever this misses is never used again, so eviction takes it in its turn."""
        with suppress(OSError):
            await self._link.backend.delete_prefix(prefix)
        self.deleting.remove(tenant)
        self._changed.fire()
