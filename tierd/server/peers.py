"""The listener at which other nodes read this one's blocks. See peer.proto."""

import asyncio
import logging
import socket
import time

from tierd.core.blocks import MAX_GENERATION, NamespaceId
from tierd.core.errors import Invalid, StartError
from tierd.core.units import Address
from tierd.runtime import metrics
from tierd.runtime.tasks import spawn, until_ready
from tierd.runtime.workers import TENANT, Workers
from tierd.server import requests
from tierd.settings.schema import ClusterSettings
from tierd.store.lending import Lender
from tierd.store.tiers import Tiers
from tierd.tiers.peer.peer import IDLE_SECONDS, count_error
from tierd.tiers.peer.protocol import MAX_READ_BYTES, Channel, ProtocolError, Segments, read_seconds
from tierd.v1 import block_store_pb2 as pb
from tierd.v1.peer_pb2 import PeerRequest, PeerResponse

log = logging.getLogger(__name__)

MAX_PEER_CONNECTIONS = 4096
_MAX_STRANGERS = 256  # connections that have yet to prove themselves; the oldest gives way


class PeerServer:
    def __init__(self, settings: ClusterSettings, tiers: Tiers) -> None:
        assert settings.listen and tiers.handshake
        self._timeout, self._handshake, self._tiers = settings.timeout, tiers.handshake, tiers
        self._lender = Lender(tiers)
        self._senders = Workers("peer-send", 16)
        self._strangers: dict[Channel, None] = {}
        self._connections = 0
        self._listener = _listen(settings.listen)
        self.address = settings.advertise or settings.listen._replace(
            port=self._listener.getsockname()[1]
        )
        if self.address.is_wildcard:
            self.address = self.address._replace(host=socket.gethostname())
            log.warning("peers will dial %s: set cluster.advertise if they cannot", self.address)

    async def run(self) -> None:
        while True:
            await until_ready(self._listener)
            try:
                channel = Channel(self._listener.accept()[0])
            except OSError:
                await asyncio.sleep(0.05)  # the caller gave up, or descriptors ran out
                continue
            if self._connections >= MAX_PEER_CONNECTIONS:
                channel.close()
                continue
            self._connections += 1
            self._strangers[channel] = None
            if len(self._strangers) > _MAX_STRANGERS:
                del self._strangers[oldest := next(iter(self._strangers))]
                oldest.abort()
            spawn(self._serve(channel))

    async def _serve(self, channel: Channel) -> None:
        try:
            with channel.within(self._timeout):
                await self._handshake.as_listener(channel)
            self._strangers.pop(channel, None)
            while request := await _next_request(channel):
                await self._answer(channel, request)
        except OSError as error:
            count_error(error)
            log.debug("a peer's connection failed: %s", error)
        finally:
            self._strangers.pop(channel, None)
            self._connections -= 1
            channel.close()

    async def _answer(self, channel: Channel, request: PeerRequest) -> None:
        id, keys, theirs = _check(request)
        generation = self._tiers.generations.confirm(id, theirs)
        response = PeerResponse(generation=generation._asdict())
        with channel.within(read_seconds(self._timeout, len(keys) * id.block_bytes * request.read)):
            if not request.read:
                response.present = self._lender.has(id, keys).tobytes()
                await channel.send(response)
                return
            TENANT.set(id.tenant)
            async with self._lender.lend(id, keys, time.monotonic() + self._timeout / 2) as loan:
                present, parents, places = loan
                response.present, response.parents[:] = present.tobytes(), parents
                await channel.send(response)
                keys = [key for key, there in zip(keys, present) if there]
                segments = Segments(id, generation, keys, parents, places)
                await channel.on_thread(self._senders, segments.send, self._tiers.arena.view)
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
        with channel.within(2 * IDLE_SECONDS):
            return await channel.receive(PeerRequest)
    except (ConnectionError, TimeoutError):
        return None  # it has no more


def _check(request: PeerRequest) -> tuple[NamespaceId, list[bytes], tuple[int, int]]:
    try:
        given = pb.Namespace(name=request.name, block_bytes=request.block_bytes)
        id = requests.namespace(requests.tenant(request.tenant), given)
        keys = requests.keys(request.keys)
    except Invalid as error:
        raise ProtocolError(str(error)) from None
    generation = request.generation.tenant, request.generation.namespace
    too_large = request.read and len(keys) > max(1, MAX_READ_BYTES // id.block_bytes)
    if too_large or max(generation) > MAX_GENERATION:
        raise ProtocolError("the request is over a limit")
    return id, keys, generation
