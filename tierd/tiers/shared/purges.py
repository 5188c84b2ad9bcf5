"""How the shared tier records purges, and tells this node of other nodes' purges.

A generation is part of each object's name and checksum, so old objects are misses once it rises.
A node reads it before it reads or writes objects, and once a second.
"""

import time
from collections.abc import Sequence
from contextlib import suppress

from tierd.core.blocks import Generation, NamespaceId, scopes, tenant_scope
from tierd.index.node import NodeIndex
from tierd.index.purges import Purge, PurgeLog, PurgeRecorder, every_size
from tierd.runtime.tasks import Waiter, answer_by, spawn, spawn_vital
from tierd.tiers.shared.link import Link
from tierd.tiers.shared.listing import Listing
from tierd.tiers.shared.objects import CLEAR_NAMES
from tierd.v1 import block_store_pb2 as pb

_POLL_SECONDS = 1.0
_FIRST_PUT_SECONDS = 0.25  # A namespace's first put waits at most this long for its generation.
_MAX_DELETING = 64


class SharedPurges(PurgeRecorder):
    """Raises generations in the backend, and then deletes the objects of the old ones."""

    is_shared = True

    def __init__(self, link: Link, log: PurgeLog, index: NodeIndex) -> None:
        super().__init__("shared tier", link.health)
        self._link, self._log, self._index = link, log, index
        self._listing = Listing(link, index)
        self._deleting: list[str] = []  # It has a tenant for each deletion that is running.
        self._lacking: dict[str, int] = {}  # The backend lost these generations, or never had them.

    async def ask_generation(self, id: NamespaceId, deadline: float) -> None:
        seconds = min(self._link.settings.lookup_timeout, _FIRST_PUT_SECONDS)
        if self._link.answers_within(seconds):
            with suppress(OSError):
                await answer_by(self.current([id]), min(deadline, time.monotonic() + seconds))

    async def finish(self, tenant: str, waiter: Waiter) -> int:
        while tenant in self._deleting and await waiter.wait(self.progress):
            pass
        return 0

    async def namespaces(
        self, tenant: str, name: str, deadline: float, quick: bool = False
    ) -> pb.ListNamespacesResponse:
        if quick:
            return pb.ListNamespacesResponse()
        return await self._listing.namespaces(tenant, name, deadline)

    async def current(self, ids: Sequence[NamespaceId]) -> list[Generation | None]:
        """Returns each namespace's generation, or None if a purge is pending. Raises OSError."""
        names = [scopes(every_size(id))[1] for id in ids] if self._link.keyring.keys else []
        asked = [*names, *(scope for id in ids for scope in scopes(id))]
        numbers = await self._link.call("look", self._link.backend.generations(asked))
        self._log.learn(zip(asked, numbers))
        for scope, number in zip(asked, numbers):
            if number < (known := self._log.generation(scope)) and scope not in self.pending:
                self._lacking[scope] = known
        return [
            self._log.confirm(id) if self.pending.keys().isdisjoint(scopes(id)) else None
            for id in ids
        ]

    async def refresh(self) -> None:
        ids, link = list(self._index.namespaces), self._link
        for start in range(0, len(ids), 32):
            # A purge by name raises this scope last, so it is read first and acted on last.
            names = [scopes(every_size(id))[1] for id in ids[start : start + 32]]
            numbers = await link.call("look", link.backend.generations(names))
            await self.current(ids[start : start + 32])
            self._log.learn(zip(names, numbers))

    async def run(self) -> None:
        link = self._link
        spawn_vital(self._listing.keep_labels())
        while True:
            with suppress(OSError):  # The link has marked the tier failed.
                while self.pending and link.health.writable:
                    await self._record(next(iter(self.pending.values())))
                while self._lacking and link.health.writable:
                    scope, number = self._lacking.popitem()
                    await link.call("write", link.backend.raise_generation(scope, number))
                if link.health.readable:
                    await self.refresh()
            if not (self.pending and link.health.writable):
                await self.work.wait(time.monotonic() + _POLL_SECONDS)

    async def _record(self, purge: Purge) -> None:
        link, (tenant, id, scope, number) = self._link, purge
        asked = scopes(id) if id else [tenant_scope(tenant)]
        old = await link.call("write", link.backend.generations(asked))
        number = max(number, old[-1] + 1)  # This node's clock may be behind the last purger's.
        await link.call("write", link.backend.raise_generation(scope, number))
        self._log.learn([(scope, number)])
        if len(self._deleting) < _MAX_DELETING and (not id or id.block_bytes):
            prefixes = [
                each.objects(id, Generation(*old)).prefix
                if id
                else each.tenant_prefix(tenant, old[0])
                for each in dict.fromkeys((CLEAR_NAMES, *link.namings))
            ]
            self._deleting.append(tenant)
            spawn(self._delete(tenant, prefixes))
        self.recorded(purge)

    async def _delete(self, tenant: str, prefixes: list[str]) -> None:
        """Deletes an old generation's objects. Any that it misses are evicted in time.

        It cannot name those of a key that this node lacks.
        """
        for prefix in prefixes:
            with suppress(Exception):
                await self._link.backend.delete_prefix(prefix)
        self._deleting.remove(tenant)
        self.progress.fire()
