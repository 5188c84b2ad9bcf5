"""Finds out which namespaces the shared tier has, for commands that know only a name or a model.

An object's name has a hash of its namespace, and its length follows from the block size. So any one
object tells whether its namespace has a given name, and then its block size, whichever release
wrote it. A namespace with traits also gets one small object with its labels.
"""

import asyncio
import math
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from google.protobuf.message import DecodeError

from tierd.core.blocks import Generation, NamespaceId, microseconds, scopes, tenant_scope
from tierd.index.known import described, id_of, merged
from tierd.index.node import Namespace, NodeIndex
from tierd.runtime.tasks import answer_by
from tierd.tiers.shared.base import MAX_SAMPLED_GROUPS, Object
from tierd.tiers.shared.link import Link
from tierd.tiers.shared.objects import CLEAR_NAMES, Naming
from tierd.tiers.shared.remote import all_of
from tierd.v1 import block_store_pb2 as pb

LABELS = "0"  # This ends the name of the object with the labels. No key is this short.
_LABELS_BYTES = 8192
_LABELS_SECONDS = 300  # Labels in use are written again this often, since they can be evicted.
_GROUPS_AT_ONCE = 16


class Listing:
    """Writes the labels of this node's namespaces, and lists those of all nodes."""

    def __init__(self, link: Link, index: NodeIndex) -> None:
        self._link, self._index = link, index
        self._listing = asyncio.Lock()  # A listing may read every name, so one runs at a time.

    async def keep_labels(self) -> None:
        link, written = self._link, WeakKeyDictionary[Namespace, float]()
        while True:
            await asyncio.sleep(1)
            for each in [each for each in self._index.namespaces.values() if each.traits]:
                is_due = each.used_at > written.get(each, -math.inf) + _LABELS_SECONDS
                if is_due and each.generation and link.health.writable and not each.purged:
                    name = link.namings[0].objects(each.id, each.generation).prefix + LABELS
                    text = described(each).SerializeToString()
                    labels = [memoryview(link.keyring.wrap(name.encode(), text))]
                    with suppress(OSError):  # The link has marked the tier failed.
                        write = link.backend.write([Object(name, labels, microseconds())])
                        await link.call("write", write)
                        written[each] = time.monotonic()

    async def namespaces(self, tenant: str, name: str, until: float) -> pb.ListNamespacesResponse:
        """Lists the tenant's namespaces that have labels, and all those that have this name."""
        try:
            if not self._link.health.readable:
                raise OSError(self._link.health.error or "it is not open yet")
            found = []
            # A purge by name must also reach the clear text that this node refuses to read.
            for naming in dict.fromkeys((*self._link.namings, *[CLEAR_NAMES] * bool(name))):
                found += await answer_by(self._list(naming, tenant, name, until), until)
        except OSError as error:
            gap = f"the shared tier cannot be listed ({str(error) or 'it is slow'})"
            return pb.ListNamespacesResponse(gaps=[gap])
        for each in (found := merged(found)):
            each.places[:] = ["shared tier"]
        return pb.ListNamespacesResponse(namespaces=found)

    async def _list(
        self, naming: Naming, tenant: str, name: str, until: float
    ) -> list[pb.KnownNamespace]:
        """Bypasses the link, which would take a long listing for a tier that hangs."""
        backend, groups, found = self._link.backend, dict[str, list[str]](), []
        async with self._listing:
            if time.monotonic() > until:
                raise TimeoutError
            (generation,) = await backend.generations([tenant_scope(tenant)])
            if (samples := await backend.samples(naming.tenant_prefix(tenant, generation))) is None:
                raise OSError("its backend does not offer that")
            for sample in samples:
                groups.setdefault(sample[: sample.rfind("-") + 1], []).append(sample)
            if len(groups) >= MAX_SAMPLED_GROUPS:
                raise OSError(f"it has {MAX_SAMPLED_GROUPS} namespaces or more")
            while groups and time.monotonic() < until:
                some = [groups.popitem() for _ in range(min(len(groups), _GROUPS_AT_ONCE))]
                found += await all_of(self._identify(naming, tenant, name, *each) for each in some)
            if groups:
                raise TimeoutError
        return [each for each in found if each and name in ("", each.namespace.name)]

    async def _identify(
        self, naming: Naming, tenant: str, name: str, prefix: str, samples: list[str]
    ) -> pb.KnownNamespace | None:
        backend, buffer = self._link.backend, memoryview(bytearray(_LABELS_BYTES))
        size = await backend.read(prefix + LABELS, [buffer])
        with suppress(DecodeError, ValueError):
            text = self._link.keyring.unwrap((prefix + LABELS).encode(), bytes(buffer[:size]))
            known = pb.KnownNamespace.FromString(text)
            if await self._is_current(naming, id_of(known), prefix):
                return known
        for sample, size in zip(samples, await backend.sizes(samples) if name else ()):
            for block_bytes in naming.block_sizes(tenant, name, sample.removeprefix(prefix), size):
                if await self._is_current(naming, NamespaceId(tenant, name, block_bytes), prefix):
                    namespace = pb.Namespace(name=name, block_bytes=block_bytes)
                    return pb.KnownNamespace(namespace=namespace, tenant=tenant)
        return None

    async def _is_current(self, naming: Naming, id: NamespaceId, prefix: str) -> bool:
        """Says whether the objects with this prefix are the namespace's, and are not purged."""
        if f"-{naming.namespace_part(id)}-" not in prefix:
            return False
        generation = Generation(*await self._link.backend.generations(scopes(id)))
        return naming.objects(id, generation).prefix == prefix
