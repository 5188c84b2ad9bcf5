"""The listener at which other nodes read this node's blocks. See peer.proto.

Their reads neither promote blocks nor count as a use, and may take only a share of RAM.
"""

import asyncio
import logging
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

import numpy as np

from tierd.core.blocks import (
    MAX_GENERATION,
    RAM_RANK,
    Mask,
    NamespaceId,
    Places,
    checked_keys,
    checked_namespace,
    checked_tenant,
    padded,
)
from tierd.core.errors import Invalid, StartError
from tierd.core.units import Address
from tierd.index.node import NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime import metrics
from tierd.runtime.tasks import Waiter, spawn, until_ready
from tierd.runtime.workers import TENANT, Workers
from tierd.settings.schema import ClusterSettings
from tierd.tiers.base import Host
from tierd.tiers.hierarchy import Hierarchy
from tierd.tiers.peer import protocol, records
from tierd.tiers.peer.protocol import Channel, Handshake, ProtocolError, Segments
from tierd.v1.peer_pb2 import PeerRequest, PeerResponse

log = logging.getLogger(__name__)

MAX_PEER_CONNECTIONS = 4096
_MAX_UNPROVEN = 256  # With more connections still in their handshake, the oldest is closed.
_POLL_SECONDS = 0.002


class PeerListener:
    """Accepts other nodes' connections, and answers their questions and reads."""

    def __init__(
        self,
        settings: ClusterSettings,
        handshake: Handshake,
        tiers: Hierarchy,
        index: NodeIndex,
        purges: PurgeLog,
        host: Host,
    ) -> None:
        assert settings.listen
        self._host = host
        self._settings, self._handshake, self._purges = settings, handshake, purges
        self._lender, self._arena = Lender(tiers, index), tiers.ram.arena.view
        self._senders = Workers("peer-send", 16)
        self._unproven: dict[Channel, None] = {}
        self._connections = 0
        self._listener = _listen(settings.listen)
        port = self._listener.getsockname()[1]
        self.address = settings.advertise or settings.listen._replace(port=port)
        if self.address.is_wildcard:
            self.address = self.address._replace(host=socket.gethostname())
            log.warning("peers will dial %s: set cluster.advertise if they cannot", self.address)

    async def run(self) -> None:
        while True:
            await until_ready(self._listener)
            try:
                channel = Channel(self._listener.accept()[0])
            except OSError:
                await asyncio.sleep(0.05)  # The caller gave up, or descriptors ran out.
                continue
            if self._connections >= MAX_PEER_CONNECTIONS:
                channel.close()
                continue
            self._connections += 1
            self._unproven[channel] = None
            if len(self._unproven) > _MAX_UNPROVEN:
                del self._unproven[oldest := next(iter(self._unproven))]
                oldest.abort()
            spawn(self._serve(channel))

    async def _serve(self, channel: Channel) -> None:
        try:
            with channel.within(self._settings.timeout):
                await self._handshake.as_listener(channel)
            self._unproven.pop(channel, None)
            while request := await _next_request(channel):
                if request.HasField("offer") or request.HasField("listing"):
                    response = await self._migrate(request)
                    with channel.within(self._settings.timeout):
                        await channel.send(response)
                else:
                    await self._answer(channel, request)
        except OSError as error:
            protocol.count_error(error)
            log.debug("a peer's connection failed: %s", error)
        finally:
            self._unproven.pop(channel, None)
            self._connections -= 1
            channel.close()

    async def _migrate(self, request: PeerRequest) -> PeerResponse:
        offer, listing, host = request.offer, request.listing, self._host
        if request.HasField("listing"):
            response = await host.hottest(listing.tenant or None, listing.model, listing.start)
        else:
            protocol.check_chain(offer.chain)
            TENANT.set(offer.chain.namespace.tenant)
            waiter, has_room = Waiter(time.monotonic() + protocol.MIGRATE_SECONDS), True
            if offer.source:
                present, has_room = await host.take(offer.source, offer.chain, waiter)
            else:
                present = await host.confirm(offer.chain, waiter)
            response = PeerResponse(present=present.tobytes(), has_room=has_room)
        response.migrates = True
        return response

    async def _answer(self, channel: Channel, request: PeerRequest) -> None:
        id, keys, theirs = _check(request)
        generation = self._purges.confirm(id, theirs)
        response = PeerResponse(generation=generation._asdict())
        size = len(keys) * id.block_bytes if request.read else 0
        with channel.within(protocol.read_seconds(timeout := self._settings.timeout, size)):
            if not request.read:
                response.present = self._lender.has(id, keys).tobytes()
                await channel.send(response)
                return
            TENANT.set(id.tenant)
            async with self._lender.lend(id, keys, time.monotonic() + timeout / 2) as loan:
                present, parents, places = loan
                response.present, response.parents[:] = present.tobytes(), parents
                if request.takes_records and channel.can_use_records:
                    response.record_key = records.new_key()
                await channel.send(response)
                keys = [key for key, there in zip(keys, present) if there]
                segments = Segments(id, generation, keys, parents, places, response.record_key)
                await channel.on_thread(self._senders, segments.send, self._arena)
                metrics.PEER_SENT_BYTES.inc(len(keys) * id.block_bytes)


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(
            address, family=family, backlog=1024, dualstack_ipv6=address.host == "::"
        )
    except (OSError, ValueError) as error:
        raise StartError(f"cannot listen on {address} (cluster.listen): {error}") from None
    listener.setblocking(False)
    return listener


async def _next_request(channel: Channel) -> PeerRequest | None:
    try:
        with channel.within(2 * protocol.IDLE_SECONDS):
            return await channel.receive(PeerRequest)
    except (ConnectionError, TimeoutError):
        return None  # The caller has closed the connection, or left it idle.


def _check(request: PeerRequest) -> tuple[NamespaceId, list[bytes], tuple[int, int]]:
    try:
        id = checked_namespace(checked_tenant(request.tenant), request.name, request.block_bytes)
        keys = checked_keys(request.keys)
    except Invalid as error:
        raise ProtocolError(str(error)) from None
    generation = protocol.generation_in(request)
    too_large = request.read and len(keys) > max(1, protocol.MAX_READ_BYTES // id.block_bytes)
    if too_large or max(generation) > MAX_GENERATION:
        raise ProtocolError("the request is over a limit")
    return id, keys, generation


class Loan(NamedTuple):
    """The blocks of one read that are ready to be sent."""

    present: Mask
    parents: list[bytes]  # This and `places` cover only the blocks that are present.
    places: Places


class Lender:
    """Holds blocks in RAM while they are sent, within an eighth of their tenant's RAM."""

    def __init__(self, tiers: Hierarchy, index: NodeIndex) -> None:
        self._tiers, self._index = tiers, index
        self._lent = Counter[tuple[int, bool]]()  # This counts the bytes on loan in each account.

    def has(self, id: NamespaceId, keys: Sequence[bytes]) -> Mask:
        fits = padded(id.block_bytes) <= self._tiers.ram.limit(id.tenant)
        there: Mask = (self._tiers.local_ranks(self._index.find(id, keys)) != 0) & fits
        return there

    @asynccontextmanager
    async def lend(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float
    ) -> AsyncIterator[Loan]:
        """Holds the blocks in RAM. It holds none while it waits for room, or after the deadline."""
        while True:
            with ExitStack() as holds:
                loan = await self._borrow(id, keys, holds)
                if loan.present.all() or (loan.present | ~self.has(id, keys)).all():
                    yield loan
                    return
            # This polls, since a try fires RAM's signal as it ends: two waiters would never sleep.
            await asyncio.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                yield _nothing(id, keys)
                return

    async def _borrow(self, id: NamespaceId, keys: Sequence[bytes], holds: ExitStack) -> Loan:
        tiers, index = self._tiers, self._index
        namespace = index.namespaces.get(id)
        if not namespace or namespace.stride > tiers.ram.limit(id.tenant):
            return _nothing(id, keys)
        ranks = tiers.local_ranks(handles := namespace.find(keys))
        handles = handles[there := ranks != 0]
        # Reads that need the disk have their own account, so a hung disk cannot stall the others.
        account = namespace.tenant, bool((ranks > RAM_RANK).any())
        size, lent = len(handles) * namespace.stride, self._lent[account]
        if lent and lent + size > tiers.ram.shares.assured[namespace.tenant] // 8:
            return _nothing(id, keys)
        self._lent[account] += size
        holds.callback(self._lent.subtract, {account: size})
        holds.enter_context(index.holding(handles))
        had, places = await tiers.borrow(namespace, handles, holds)
        if namespace.purged:
            return _nothing(id, keys)
        there[there] = had
        return Loan(there, index.keys(index.parent[handles[had]]), places)


def _nothing(id: NamespaceId, keys: Sequence[bytes]) -> Loan:
    return Loan(np.zeros(len(keys), bool), [], Places.over([], padded(id.block_bytes)))
