"""This node as a member of a fleet: one task that talks to the index, off the request path."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from tierd.index.engines import Engines
from tierd.index.fleet.layout import NodeRecord
from tierd.index.identity import Node
from tierd.index.node import NodeIndex
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, spawn_vital, wait_until
from tierd.settings.schema import ClusterSettings
from tierd.store.disk.bay import Bay
from tierd.store.fleet.changes import Changes
from tierd.store.fleet.link import Link
from tierd.store.fleet.memo import Memo
from tierd.store.fleet.peers import PeerTier
from tierd.store.fleet.publisher import Publisher
from tierd.store.fleet.purges import FleetPurges
from tierd.store.generations import Generations
from tierd.tiers.peer.protocol import Handshake

_TICK_SECONDS = 0.2
_RETRY_SECONDS = 0.5
_START_SECONDS = 2.0
_LEAVE_SECONDS = 2.0
_OWNERS = 256


class Fleet:
    memo: Memo  # once started

    def __init__(
        self,
        settings: ClusterSettings,
        node: Node,
        handshake: Handshake | None,
        generations: Generations,
        index: NodeIndex,
        changes: Changes,
        engines: Engines,
        meters: Sequence[Meter],
        arena: memoryview,
        changed: Signal,
    ) -> None:
        """`meters` are those of reads from RAM and from disk."""
        self.settings = settings
        self.link = link = Link(settings, changed)
        self.changes = changes
        self.purges = FleetPurges(link, generations, index)
        self.peers: PeerTier | None = None
        if handshake:
            self.peers = PeerTier(settings, handshake, link, generations, index, arena)
        self.work = Signal()  # that should not wait for the next tick
        self._leaving = False
        self._generations, self._index, self._engines = generations, index, engines
        self._node, self._meters, self._changed = node, meters, changed
        self._publisher = Publisher(link, self.changes, self._describe, settings.lease)

    async def start(self, bays: Sequence[Bay]) -> None:
        """Learns of the purges that this node missed, but a hung index does not hold it up."""
        self.memo = Memo(self._generations, bays, self._changed)
        self._running = spawn_vital(self._run())
        if self.peers:
            spawn_vital(self.peers.tidy())
        deadline = time.monotonic() + _START_SECONDS
        while not ((self.link.life and self.purges.settled) or self.link.health.error):
            if not await self._changed.wait(deadline):
                return

    async def leave(self) -> None:
        """So that nobody is sent here, without waiting for the lease to end."""
        self._leaving = True  # not by cancelling, which the Valkey client can swallow
        self.work.fire()
        await wait_until(self._running, time.monotonic() + _LEAVE_SECONDS)
        if self._running.done() and self.link.life and self.link.health.readable:
            with suppress(OSError):
                await self.link.server.retire(self.link.life)

    async def _run(self) -> None:
        link = self.link
        while not self._leaving:
            try:
                await link.server.open()
                self.purges.start_over()  # a replica that took over may lack the latest
                while not self._leaving:
                    has_more = await self._tick()
                    if link.health.error:
                        link.health.recover()
                    if not has_more:
                        await self.work.wait(time.monotonic() + _TICK_SECONDS)
            except Exception as error:  # an odd reply too: this task must never end
                cause = str(error) or f"no answer in {self.settings.timeout:g}s"
                link.health.fail(f"cannot use the fleet index {link.name}: {cause}", False)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _tick(self) -> bool:
        """Purges come first, since a server that is full or read-only still tells of those."""
        publisher, purges = self._publisher, self.purges
        await purges.exchange()
        if publisher.must_start_over:
            await publisher.start_over(self._node.identity)
        self._changed.fire()
        has_acted = await publisher.publish(purges.acted_on) and purges.acted()
        if publisher.must_start_over:
            purges.start_over()
        return has_acted or not purges.settled or self.changes.fill_a_batch

    def _describe(self) -> NodeRecord:
        attached = defaultdict(set)
        for engine in self._engines.of(None):
            attached[engine.tenant].add(engine.pod)
        return NodeRecord(
            self._node.name,
            self._node.address,
            self._node.peer_address,
            {tenant: sorted(pods - {""}) for tenant, pods in attached.items()},
            sorted(self._index.owners.latest(_OWNERS)),
            *(meter.seconds_per_byte for meter in self._meters),
        )
