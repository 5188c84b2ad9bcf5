"""The peer tier: asks which other nodes have blocks, and reads from them.

The fleet index, or the caller, only suggests whom to ask. A block counts as a hit once its node has
said so itself, under this node's generation.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import compress
from typing import Literal, get_args

import numpy as np

from tierd.core.blocks import MAX_GENERATION, Handles, Mask, NamespaceId, Places, Tier, unique
from tierd.core.units import Address, parse_address
from tierd.index.fleet.layout import NodeRecord, fields
from tierd.index.fleet.member import Fleet
from tierd.index.fleet.server import ASK_KEYS
from tierd.index.identity import NodeIdentity
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime import metrics
from tierd.runtime.health import Health
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Patience, answer_by, spawn_vital
from tierd.runtime.workers import Workers
from tierd.settings.schema import ClusterSettings
from tierd.tiers.base import Locations, Peers, TierStatus
from tierd.tiers.peer import protocol
from tierd.tiers.peer.protocol import Channel, Handshake, ProtocolError, Segments, generation_in
from tierd.tiers.peer.records import KEY_BYTES
from tierd.tiers.ram.tier import RamTier
from tierd.v1.peer_pb2 import PeerChain, PeerListing, PeerOffer, PeerRequest, PeerResponse

log = logging.getLogger(__name__)

_REST_SECONDS = 3.0  # A peer is left alone for this long after a failure.
_FORGET_SECONDS = 60
_LOG_SECONDS = 60.0
_REQUESTS_AT_ONCE = 4  # One peer gets this many requests of each kind at once.
_CANDIDATES = 32
_ASKED_PEERS = 4  # At most this many peers are asked about each ASK_KEYS keys.
_MAX_FINDS = 512

Kind = Literal["question", "read", "migration"]


class Peer:
    """One other node: the connections to it, and whether it is worth asking."""

    def __init__(self, address: Address, handshake: Handshake, settings: ClusterSettings) -> None:
        self.address = address
        self.asks = Patience(lambda: settings.lookup_timeout)
        self.last_use = time.monotonic()
        self.suspect = False  # This is set while its last request has failed.
        self._handshake, self._settings = handshake, settings
        self._turns = {kind: asyncio.Semaphore(_REQUESTS_AT_ONCE) for kind in get_args(Kind)}
        self._idle: deque[tuple[float, Channel]] = deque()  # The longest idle comes first.
        self._failed_at = self._logged_at = -math.inf

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._failed_at + _REST_SECONDS

    @property
    def is_usable(self) -> bool:
        return self.asks.lasts and not self.resting

    @asynccontextmanager
    async def connection(self, kind: Kind, seconds: float) -> AsyncIterator[Channel]:
        """Lends a connection for one request, which may then take `seconds`. Raises OSError."""
        async with self._turns[kind]:
            if self.resting:
                raise OSError("it failed a moment ago")
            self.close_idle()
            channel = None
            try:
                if self._idle:
                    _, channel = self._idle.pop()
                else:
                    timeout = seconds if kind == "migration" else self._settings.timeout
                    channel = await Channel.dial(self.address, timeout)
                    await self._handshake.as_caller(channel, timeout)
                with channel.within(seconds):
                    yield channel
                self.last_use, self.suspect = time.monotonic(), False
                if not channel.aborted:
                    self._idle.append((self.last_use, channel))
                    channel = None
            except OSError as error:
                self._fail(error)
                raise
            finally:
                if channel:
                    channel.close()

    def close_idle(self, seconds: float = protocol.IDLE_SECONDS) -> None:
        while self._idle and self._idle[0][0] <= time.monotonic() - seconds:
            self._idle.popleft()[1].close()

    def _fail(self, error: OSError) -> None:
        self._failed_at = self.last_use = time.monotonic()
        self.suspect = True
        self.close_idle(0)
        protocol.count_error(error)
        if self._failed_at > self._logged_at + _LOG_SECONDS:
            self._logged_at = self._failed_at
            log.warning("cannot use the peer at %s: %s", self.address, str(error) or "no answer")


class PeerTier(Peers):
    """The other nodes of the fleet. A block's location is the incarnation of a node that has it."""

    name = Tier.PEER
    read_bytes = protocol.MAX_READ_BYTES  # Each request has a fixed cost on both nodes.

    def __init__(
        self,
        fleet: Fleet,
        handshake: Handshake | None,
        node: NodeIdentity,
        index: NodeIndex,
        log: PurgeLog,
        ram: RamTier,
    ) -> None:
        """Without a `handshake` there is no cluster secret, so it asks nobody."""
        super().__init__(index)
        # Each peer fails by itself, and a read goes on while the fleet index is down.
        self.health, self.purges = Health(), fleet.purges
        self.meter = Meter("read", Tier.PEER, guess=1e9)
        self._settings, self._link, self._handshake = fleet.settings, fleet.link, handshake
        self._node, self._index, self._log, self._arena = node, index, log, ram.arena.view
        self._readers = Workers("peer-read", 16 if handshake else 0)
        self._peers: dict[int, Peer] = {}  # The keys are incarnations.
        self._finds = 0

    async def start(self) -> None:
        self.health.recover()
        spawn_vital(self._close_idle())

    def status(self) -> TierStatus:
        serving = f", serving at {self._node.peer_address}" if self._node.peer_address else ""
        return TierStatus(error=self._link.health.error, detail=f"index {self._link.name}{serving}")

    @property
    def can_answer(self) -> bool:
        return bool(self._handshake) and self._link.can_answer

    async def find(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float, to_first_miss: bool = False
    ) -> Locations:
        return await self.find_on((), id, keys, deadline)

    async def find_on(
        self,
        nodes: Sequence[str],
        id: NamespaceId,
        keys: Sequence[bytes],
        deadline: float,
        to_first_miss: bool = False,
    ) -> Locations:
        """Asks `nodes`, then the peers that the index names. A late answer ends the search."""
        found = np.zeros(len(keys), np.uint32)
        if keys and self.can_answer and self._finds < _MAX_FINDS:
            self._finds += 1
            try:
                named = await self._incarnations(nodes, deadline)
                for start in range(0, len(keys), ASK_KEYS):
                    part = slice(start, start + ASK_KEYS)
                    await self._find(id, keys[part], found[part], named, deadline)
            except OSError:
                pass  # If the index has failed, its next write will show that.
            finally:
                self._finds -= 1
        return found

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        intact, incarnations = np.zeros(len(handles), bool), self.locations[handles]
        with self.meter.moving(target.size):
            for incarnation in unique(incarnations).tolist():
                if peer := self._peers.get(incarnation):
                    with suppress(OSError):
                        its = incarnations == incarnation
                        intact[its] = await self._read(peer, namespace, handles[its], target[its])
        return intact

    async def nodes(self, deadline: float, reading: bool) -> dict[int, str]:
        link = self._link
        if not (self._handshake and (reading or self._node.peer_address)):
            needed = "cluster.secret_file" if reading else "cluster.listen"
            raise OSError(f"this node cannot use its peers: set {needed}")
        if link.health.error:
            raise OSError(link.health.error)
        try:
            records = await answer_by(link.server.live_nodes(), deadline)
        except OSError as error:
            raise OSError(f"cannot ask the fleet index: {str(error) or 'it is slow'}") from None
        records.pop(link.incarnation, None)
        if not (nodes := {each: it.node for each, it in records.items() if it.peer_address}):
            raise OSError("no other live node serves peers")
        return nodes

    async def can_reach(self, node: int, deadline: float) -> bool:
        """A long job waits for a slow index or a resting peer, where a call would go without."""
        with suppress(OSError):
            if node not in self._peers:
                self._meet(await answer_by(self._link.server.records([node]), deadline))
        while (peer := self._peers.get(node)) and peer.resting and time.monotonic() < deadline:
            await asyncio.sleep(_REST_SECONDS / 10)
        if peer:
            peer.last_use = time.monotonic()
        return bool(peer)

    async def offer(self, node: int, chain: PeerChain, fetch: bool) -> tuple[Mask, bool]:
        offer = PeerOffer(chain=chain, source=self._link.incarnation * fetch)
        response = await self._migrate(node, PeerRequest(offer=offer))
        if len(response.present) != len(chain.keys):
            raise ProtocolError("its response does not fit the request")
        return np.frombuffer(response.present, np.uint8) != 0, response.has_room

    async def hottest(self, node: int, tenant: str | None, model: str, start: int) -> PeerResponse:
        listing = PeerListing(tenant=tenant, model=model, start=start)
        response = await self._migrate(node, PeerRequest(listing=listing))
        for chain in response.chains:
            protocol.check_chain(chain)
        return response

    async def _migrate(self, node: int, request: PeerRequest) -> PeerResponse:
        request.name, request.block_bytes = "-", 1  # An older peer hangs up without a namespace.
        if not await self.can_reach(node, time.monotonic() + protocol.MIGRATE_SECONDS):
            raise OSError("it has gone")
        async with self._peers[node].connection(
            "migration", 2 * protocol.MIGRATE_SECONDS
        ) as channel:
            await channel.send(request)
            response = await channel.receive(PeerResponse)
        if not response.migrates:
            raise OSError("it runs an older tierd")
        return response

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(1)
            for incarnation, peer in list(self._peers.items()):
                peer.close_idle()
                if time.monotonic() > peer.last_use + _FORGET_SECONDS:
                    del self._peers[incarnation]

    async def _incarnations(self, nodes: Sequence[str], deadline: float) -> list[int]:
        link = self._link
        found = await link.ask(link.server.incarnations(nodes), deadline) if nodes else []
        return [each for each in found if each != link.incarnation]

    async def _find(
        self,
        id: NamespaceId,
        keys: Sequence[bytes],
        found: Locations,
        named: list[int],
        deadline: float,
    ) -> None:
        link, asked = self._link, set[int]()

        async def ask_one_of(nodes: Sequence[int]) -> bool:
            """Asks the first usable one about the missing keys. Returns whether to ask another."""
            new = [each for each in nodes if each not in asked]
            if not (node := await self._first_usable(new[:_CANDIDATES], deadline)):
                return False
            asked.add(node)
            missing = found == 0
            question = self._has(self._peers[node], id, list(compress(keys, missing)))
            found[missing] = await answer_by(question, link.limit(deadline)) * np.uint32(node)
            return not found.all()

        while await ask_one_of(named):
            pass
        if not found.all():
            holdings = await link.holdings(fields(id, keys), deadline)
            for _ in range(_ASKED_PEERS):
                if not await ask_one_of(holdings.stores(found == 0)):
                    break

    async def _first_usable(self, incarnations: list[int], deadline: float) -> int:
        """Returns the first that is worth asking, which is then in `_peers`, or else 0."""
        if not (incarnations and self._handshake):
            return 0
        if (best := self._peers.get(incarnations[0])) and best.is_usable and not best.suspect:
            return incarnations[0]
        # The index knows where a new peer is, and whether one that failed is still alive.
        records = await self._link.ask(self._link.server.records(incarnations), deadline)
        self._meet(records)
        return next((it for it in records if it in self._peers and self._peers[it].is_usable), 0)

    def _meet(self, records: Mapping[int, NodeRecord]) -> None:
        for incarnation, record in records.items():
            with suppress(ValueError):  # That node serves no peers, so it has no address.
                if self._handshake and incarnation not in self._peers:
                    address = parse_address(record.peer_address)
                    self._peers[incarnation] = Peer(address, self._handshake, self._settings)

    async def _has(self, peer: Peer, id: NamespaceId, keys: list[bytes]) -> Mask:
        with suppress(OSError), peer.asks.one():
            async with peer.connection("question", self._settings.timeout) as channel:
                response, present = await self._request(channel, id, keys, read=False)
                return present & (generation_in(response) == self._log.generation_of(id))
        return np.zeros(len(keys), bool)

    async def _read(
        self, peer: Peer, namespace: Namespace, handles: Handles, target: Places
    ) -> Mask:
        id, keys = namespace.id, self._index.keys(handles)
        seconds = protocol.read_seconds(self._settings.timeout, target.size)
        async with peer.connection("read", seconds) as channel:
            response, present = await self._request(channel, id, keys, read=True)
            keys, parents = list(compress(keys, present)), list(response.parents)
            if len(parents) != len(keys):
                raise ProtocolError("it sent the wrong number of parents")
            generation, record_key = generation_in(response), response.record_key
            segments = Segments(id, generation, keys, parents, target[present], record_key)
            intact = await channel.on_thread(self._readers, segments.receive, self._arena)
        metrics.CORRUPT_BLOCKS.labels("peer").inc(int((~intact).sum()))
        # A get's keys need not be a chain, so the parents come from the peer.
        known = namespace.find(parents) * intact
        self._index.link(handles[present][known != 0], known[known != 0])
        present[present] = intact & (generation == namespace.generation)
        return present

    async def _request(
        self, channel: Channel, id: NamespaceId, keys: list[bytes], read: bool
    ) -> tuple[PeerResponse, Mask]:
        generation = self._log.generation_of(id)._asdict()
        request = PeerRequest(**id._asdict(), generation=generation, keys=keys, read=read)
        request.takes_records = read and channel.can_use_records
        await channel.send(request)
        response = await channel.receive(PeerResponse)
        if len(response.present) != len(keys) or max(generation_in(response)) > MAX_GENERATION:
            raise ProtocolError("its response does not fit the request")
        if len(response.record_key) not in (0, KEY_BYTES * request.takes_records):
            raise ProtocolError("it sent a record key that does not fit the request")
        self._log.confirm(id, generation_in(response))
        return response, np.frombuffer(response.present, np.uint8) != 0
