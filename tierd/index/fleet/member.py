"""This node as a member of a fleet: one task that talks to the index, off the request path."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from tierd.core.blocks import NamespaceId, Tier
from tierd.index.engines import Engines
from tierd.index.fleet.layout import NodeRecord, Run, fields, pod_number
from tierd.index.fleet.publisher import Changes, Publisher
from tierd.index.fleet.server import PURGES_PAGE, Link
from tierd.index.identity import Holder, NodeIdentity
from tierd.index.node import NodeIndex
from tierd.index.purges import PurgeLog, PurgeRecorder
from tierd.runtime import metrics
from tierd.runtime.tasks import Waiter, spawn, spawn_vital, wait_for_any, wait_until
from tierd.settings.schema import ClusterSettings
from tierd.v1 import wire

_POLL_SECONDS = 0.05
_TICK_SECONDS = 0.2
_RETRY_SECONDS = 0.5
_START_SECONDS = 2.0
_LEAVE_SECONDS = 2.0
_OWNERS = 256


class FleetPurges(PurgeRecorder):
    """Keeps the fleet index's generations and this node's in step.

    Every node follows every purge, not only those of its own namespaces. So any of them can tell an
    index that has lost its data, and through it a node that was down.
    """

    is_shared = True

    def __init__(self, link: Link, log: PurgeLog, index: NodeIndex, timeout: float) -> None:
        super().__init__("fleet index", link.health)
        self.caught_up = False
        self._link, self._log, self._index, self._timeout = link, log, index, timeout
        self._owed: set[str] = set()  # The index may lack these scopes' generations.
        self._read = self.acted_on = 0  # These are places in the index's list of purges.

    @property
    def settled(self) -> bool:
        return self.caught_up and not (self.pending or self._owed)

    def is_behind(self, tenant: str) -> bool:
        return not self.settled

    def generation_rose(self, scope: str) -> None:
        self._owed.add(scope)

    async def ask_generation(self, id: NamespaceId, deadline: float) -> None:
        if self._link.answers:  # The index tells of every purge without being asked.
            self._log.confirm(id)

    def start_over(self) -> None:
        self._owed.update(self._log.generations())
        self._read, self.caught_up = 0, False

    def acted(self) -> bool:
        """Notes that the index lists no purged block of this node. Says if `acted_on` changed."""
        before, self.acted_on = self.acted_on, self._read
        return before != self.acted_on

    async def exchange(self) -> None:
        """Sends what the index lacks, and learns its news. Raises OSError."""
        log = self._log
        if self.caught_up:  # Then any news is later than these namespaces, whatever the clocks say.
            for id in [id for id, each in self._index.namespaces.items() if not each.generation]:
                log.confirm(id)
        pending, self.caught_up = dict(self.pending), False
        told = {scope: log.generation(scope) for scope in islice(self._owed, PURGES_PAGE)}
        told |= {scope: purge.generation for scope, purge in pending.items()}
        raises = {scope: (number, scope in pending) for scope, number in told.items()}
        news = await self._link.server.exchange_purges(self._read, raises)
        log.learn(each[:2] for each in news)
        for scope, number in [*told.items(), *(each[:2] for each in news)]:
            if log.generation(scope) <= number:
                self._owed.discard(scope)
        for purge in pending.values():
            self.recorded(purge)
        self._read = news[-1].at if news else self._read
        self.caught_up = len(news) < PURGES_PAGE

    async def finish(self, tenant: str, waiter: Waiter) -> int:
        """Waits for the other nodes to act on the purge, and returns how many have not.

        Those will do so when they next reach the index or a peer.
        """
        deadline = min(waiter.deadline, time.monotonic() + self._timeout)
        read, behind, server = self._read, 1, self._link.server

        async def poll() -> None:
            nonlocal behind
            with suppress(OSError):
                while (behind := await server.nodes_behind(read)) and time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_SECONDS)

        await wait_until(spawn(poll()), deadline)  # The Valkey client can swallow a cancellation.
        return behind


class Fleet:
    """Publishes this node's blocks, follows other nodes' purges, and says what those nodes hold."""

    def __init__(
        self,
        settings: ClusterSettings,
        node: NodeIdentity,
        index: NodeIndex,
        engines: Engines,
        changes: Changes,
        log: PurgeLog,
        speeds: Callable[[], tuple[float, float]],
    ) -> None:
        """`speeds` gives the seconds that a byte takes to load from RAM, and from below it."""
        self.settings, self.changes = settings, changes
        self.link = link = Link(settings)
        self.purges = FleetPurges(link, log, index, settings.timeout)
        self._node, self._index, self._engines, self._speeds = node, index, engines, speeds
        self._publisher = Publisher(link, changes, self._describe, settings.lease)
        self._leaving = False
        metrics.FLEET_BACKLOG.set_function(lambda: changes.backlog)

    async def start(self) -> None:
        """Learns of the purges that this node missed, but a hung index does not hold it up."""
        self._running = spawn_vital(self._run())
        deadline, health = time.monotonic() + _START_SECONDS, self.link.health
        while not ((self.link.incarnation and self.purges.settled) or health.error):
            if not await wait_for_any(deadline, self.purges.progress, health.changed):
                return

    async def holders(
        self, ids: Sequence[NamespaceId], keys: Sequence[bytes], deadline: float
    ) -> list[Holder]:
        """Says which other nodes hold the chain.

        It takes two round trips for up to 4,096 keys, whatever the fleet's size.
        """
        link, keys = self.link, keys[: wire.MAX_KEYS // len(ids)]
        if keys and link.answers:
            with suppress(OSError):
                asked = np.concatenate([fields(id, keys) for id in ids])
                runs = (await link.holdings(asked, deadline)).runs(len(ids))
                incarnations = list({run.incarnation for run in runs})
                records = await link.ask(link.server.records(incarnations), deadline)
                alive = [run for run in runs if run.incarnation in records]
                return [_holder(run, records[run.incarnation], ids) for run in alive]
        return []

    async def leave(self) -> None:
        """Leaves the index, so that nobody is sent here while the lease runs out."""
        self._leaving = True  # This is a flag since the Valkey client can swallow a cancellation.
        self.changes.urgent.fire()
        await wait_until(self._running, time.monotonic() + _LEAVE_SECONDS)
        if self._running.done() and self.link.incarnation and self.link.health.readable:
            with suppress(OSError):
                await self.link.server.retire(self.link.incarnation)

    async def _run(self) -> None:
        link = self.link
        while not self._leaving:
            try:
                await link.server.open()
                self.purges.start_over()  # A replica that took over may lack the latest purges.
                while not self._leaving:
                    has_more = await self._tick()
                    if link.health.error:
                        link.health.recover()
                    if not has_more:
                        tick = time.monotonic() + _TICK_SECONDS
                        await wait_for_any(tick, self.purges.work, self.changes.urgent)
            except Exception as error:  # This task must never end, even after an odd reply.
                cause = str(error) or f"no answer in {self.settings.timeout:g}s"
                link.health.fail(f"cannot use the fleet index {link.name}: {cause}", False)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _tick(self) -> bool:
        """Purges come first, since a server that is full or read-only still tells of those."""
        publisher, purges = self._publisher, self.purges
        await purges.exchange()
        if publisher.must_start_over:
            await publisher.start_over(self._node.stable_id)
        purges.progress.fire()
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
            *self._speeds(),
        )


def _holder(run: Run, record: NodeRecord, ids: Sequence[NamespaceId]) -> Holder:
    attached, seconds = record.attached.get(ids[0].tenant, []), 0.0
    pod = next((pod for pod in attached + record.owners if pod_number(pod) == run.pod), "")
    if run.tier is not Tier.GPU:
        size = run.prefix * sum(id.block_bytes for id in ids)
        cold = sum(count * id.block_bytes for count, id in zip(run.on_disk, ids))
        seconds = max(size * record.ram_seconds, cold * record.disk_seconds)
    return Holder(record.node, record.address, attached, pod, run.tier, run.prefix, seconds)
