"""The peer tier as the store sees it: asking which nodes have blocks, and reads from them.

The fleet index only suggests whom to ask. A block counts as a hit once its node has said so itself,
under this node's generation.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import (
    MAX_GENERATION,
    Generation,
    Handles,
    Mask,
    NamespaceId,
    Places,
    Tier,
    unique,
)
from tierd.core.columns import column
from tierd.core.units import parse_address
from tierd.index.fleet.layout import fields
from tierd.index.node import ON_PEER, Namespace, NodeIndex
from tierd.runtime import metrics
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import answer_by
from tierd.runtime.workers import Workers
from tierd.settings.schema import ClusterSettings
from tierd.store.fleet.link import ASK_KEYS, Link
from tierd.store.generations import Generations
from tierd.tiers.peer.peer import Peer
from tierd.tiers.peer.protocol import Channel, Handshake, ProtocolError, Segments, read_seconds
from tierd.v1.peer_pb2 import PeerRequest, PeerResponse

Lives = NDArray[np.uint32]

_CANDIDATES = 32
_ASKED_PEERS = 4  # about each ASK_KEYS of a namespace
_MAX_FINDS = 512
_FORGET_SECONDS = 60


class PeerTier:
    def __init__(
        self,
        settings: ClusterSettings,
        handshake: Handshake,
        link: Link,
        generations: Generations,
        index: NodeIndex,
        arena: memoryview,
    ) -> None:
        self._handshake = handshake
        self.meter = Meter("read", Tier.PEER, guess=1e9)
        self._life_of = column(np.uint32, index.length)  # of a block that is ON_PEER
        self._settings, self._link, self._generations = settings, link, generations
        self._index, self._arena = index, arena
        self._readers = Workers("peer-read", 16)
        self._peers: dict[int, Peer] = {}  # by life
        self._finds = 0

    async def find(self, id: NamespaceId, keys: Sequence[bytes], deadline: float) -> Lives:
        """The life of a node that has each key, or 0. The first late answer ends the search."""
        found = np.zeros(len(keys), np.uint32)
        if keys and self._link.answers and self._finds < _MAX_FINDS:
            self._finds += 1
            try:
                for start in range(0, len(keys), ASK_KEYS):
                    part = slice(start, start + ASK_KEYS)
                    await self._find(id, keys[part], found[part], deadline)
            except OSError:
                pass  # If the index has failed, its next write will show that.
            finally:
                self._finds -= 1
        return found

    def remember(self, handles: Handles, lives: Lives) -> None:
        """Where `read` is to go for these blocks."""
        self._index.mark(handles, ON_PEER)
        self._life_of[handles] = lives

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        """Reads blocks into the arena, and says which arrived intact."""
        intact, lives = np.zeros(len(handles), bool), self._life_of[handles]
        with self.meter.moving(target.size):
            for life in unique(lives).tolist():
                if peer := self._peers.get(life):
                    with suppress(OSError):
                        its = lives == life
                        intact[its] = await self._read(peer, namespace, handles[its], target[its])
        return intact

    async def tidy(self) -> None:
        while True:
            await asyncio.sleep(1)
            for life, peer in list(self._peers.items()):
                peer.close_idle()
                if time.monotonic() > peer.last_use + _FORGET_SECONDS:
                    del self._peers[life]

    async def _find(
        self, id: NamespaceId, keys: Sequence[bytes], found: Lives, deadline: float
    ) -> None:
        link, asked = self._link, set[int]()
        holdings = await link.holdings(fields(id, keys), deadline)
        while len(asked) < _ASKED_PEERS:
            missing = found == 0
            lives = [life for life in holdings.stores(missing) if life not in asked]
            if not (life := await self._first_usable(lives[:_CANDIDATES], deadline)):
                return
            asked.add(life)
            question = self._has(self._peers[life], id, list(compress(keys, missing)))
            found[missing] = await answer_by(question, link.limit(deadline)) * np.uint32(life)

    async def _first_usable(self, lives: list[int], deadline: float) -> int:
        if not lives:
            return 0
        if (best := self._peers.get(lives[0])) and best.is_usable and not best.suspect:
            return lives[0]
        # The index knows where a new peer is, and whether one that failed is still alive.
        records = await self._link.ask(self._link.server.records(lives), deadline)
        for life, record in records.items():
            with suppress(ValueError):  # it serves no peers
                if life not in self._peers:
                    address = parse_address(record.peer_address)
                    self._peers[life] = Peer(address, self._handshake, self._settings)
                if self._peers[life].is_usable:
                    return life
        return 0

    async def _has(self, peer: Peer, id: NamespaceId, keys: list[bytes]) -> Mask:
        with suppress(OSError), peer.asks.one():
            async with peer.connection(False, self._settings.timeout) as channel:
                response, present = await self._request(channel, id, keys, read=False)
                return present & (_generation(response) == self._generations.of(id))
        return np.zeros(len(keys), bool)

    async def _read(
        self, peer: Peer, namespace: Namespace, handles: Handles, target: Places
    ) -> Mask:
        id, keys = namespace.id, self._index.keys(handles)
        seconds = read_seconds(self._settings.timeout, target.size)
        async with peer.connection(True, seconds) as channel:
            response, present = await self._request(channel, id, keys, read=True)
            keys, parents = list(compress(keys, present)), list(response.parents)
            if len(parents) != len(keys):
                raise ProtocolError("it sent the wrong number of parents")
            segments = Segments(id, _generation(response), keys, parents, target[present])
            intact = await channel.on_thread(self._readers, segments.receive, self._arena)
        metrics.CORRUPT_BLOCKS.labels("peer").inc(int((~intact).sum()))
        # A get's keys need not be a chain, so the parents come from the peer.
        known = namespace.find(parents) * intact
        self._index.link(handles[present][known != 0], known[known != 0])
        present[present] = intact & (_generation(response) == namespace.generation)
        return present

    async def _request(
        self, channel: Channel, id: NamespaceId, keys: list[bytes], read: bool
    ) -> tuple[PeerResponse, Mask]:
        generation = self._generations.of(id)._asdict()
        await channel.send(PeerRequest(**id._asdict(), generation=generation, keys=keys, read=read))
        response = await channel.receive(PeerResponse)
        if len(response.present) != len(keys) or max(_generation(response)) > MAX_GENERATION:
            raise ProtocolError("its response does not fit the request")
        self._generations.confirm(id, _generation(response))
        return response, np.frombuffer(response.present, np.uint8) != 0


def _generation(response: PeerResponse) -> Generation:
    return Generation(response.generation.tenant, response.generation.namespace)
