"""This node as a member of a fleet: one task that talks to the index, off the request path."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tierd.index.engines import Engines
from tierd.index.fleet.layout import NodeRecord
from tierd.index.identity import Node
from tierd.index.node import NodeIndex
from tierd.secret import keep_fresh
from tierd.settings.cluster import ClusterSettings
from tierd.store.fleet.changes import Changes
from tierd.store.fleet.link import Link
from tierd.store.fleet.memo import Memo
from tierd.store.fleet.peers import PeerTier
from tierd.store.fleet.publisher import Publisher
from tierd.store.fleet.purges import FleetPurges
from tierd.store.generations import Generations
from tierd.store.meter import Meter
from tierd.tasks import Signal, spawn

_TICK_SECONDS = 0.2
_RETRY_SECONDS = 0.5
_START_SECONDS = 2.0
_OWNERS = 256


class Fleet:
    memo: Memo  # once started

    def __init__(
        self,
        settings: ClusterSettings,
        node: Node,
        generations: Generations,
        index: NodeIndex,
        engines: Engines,
        meters: Sequence[Meter],
        arena: memoryview,
        changed: Signal,
    ) -> None:
        """`meters` are those of reads from RAM and from disk."""
        self.settings = settings
        self.link = link = Link(settings, changed)
        self.changes = Changes(index, engines)
        self.purges = FleetPurges(link, generations, index)
        self.peers = (
            PeerTier(settings, link, generations, index, arena) if settings.secret_file else None
        )
        self.work = Signal()  # that should not wait for the next tick
        self._generations, self._index, self._engines = generations, index, engines
        self._node, self._meters, self._changed = node, meters, changed
        self._publisher = Publisher(link, self.changes, self._describe, settings.lease)

    async def start(self, folders: Sequence[Path]) -> None:
        """Learns of the purges that this node missed, but a hung index does not hold it up."""
        self.memo = Memo(self._generations, folders, self._changed)
        self._running = spawn(self._run())
        if self.peers:
            spawn(self.peers.tidy())
            spawn(keep_fresh([self.peers.handshake.secret]))
        deadline = time.monotonic() + _START_SECONDS
        while not (self.purges.settled or self.link.health.error):
            if not await self._changed.wait(deadline):
                return

    async def leave(self) -> None:
        """So that nobody is sent here, without waiting for the lease to end."""
        self._running.cancel()
        if self.link.answers:
            with suppress(OSError):
                await self.link.server.retire(self.link.life)

    async def _run(self) -> None:
        link = self.link
        while True:
            try:
                await link.server.open()
                while True:
                    await self._tick()
                    if link.health.error:
                        link.health.recover()
                    if self.purges.settled and not (
                        self.purges.has_news or self.changes.fill_a_batch
                    ):
                        await self.work.wait(time.monotonic() + _TICK_SECONDS)
            except OSError as error:
                cause = str(error) or f"no answer in {self.settings.timeout:g}s"
                link.health.fail(f"cannot use the fleet index {link.name}: {cause}", False)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _tick(self) -> None:
        if self._publisher.must_start_over:
            await self._publisher.start_over(self._node.identity)
            self.purges.start_over()
        await self.purges.exchange()
        self._changed.fire()
        swept = not self._index.is_sweeping
        if await self._publisher.publish() and swept:
            self.purges.acted()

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
