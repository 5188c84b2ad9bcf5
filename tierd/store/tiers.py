"""The node's tiers and index, wired together: the state that every operation works on."""

import asyncio
import logging
import sys
import time
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, Places, Tier, every, without_repeats
from tierd.core.columns import column
from tierd.index.engines import Engines
from tierd.index.events import Events
from tierd.index.identity import Node
from tierd.index.node import IN_RAM, ON_DISK, ON_PEER, ON_SHARED, Namespace, NodeIndex
from tierd.policy import POLICIES
from tierd.runtime.metrics import Meter
from tierd.runtime.secret import keep_fresh
from tierd.runtime.tasks import Signal, spawn_vital
from tierd.settings.schema import Settings
from tierd.store.call import Call
from tierd.store.disk.opening import open_disk
from tierd.store.disk.tier import DiskTier
from tierd.store.disk.writer import DiskWriter
from tierd.store.fleet.changes import Changes
from tierd.store.fleet.fleet import Fleet
from tierd.store.generations import Generations
from tierd.store.leases import Leases
from tierd.store.level import Level
from tierd.store.pins import Pins
from tierd.store.recorder import Recorder
from tierd.store.shared.tier import SharedTier
from tierd.store.shared.writer import SharedWriter
from tierd.store.uses import Request, Step, Uses
from tierd.tiers.peer.protocol import Handshake
from tierd.tiers.ram import Arena
from tierd.tiers.space import Space

log = logging.getLogger(__name__)

# The fastest local tier, for every value of a block's flags.
_FLAGS = np.arange(1 << 16)
_BEST = np.select([_FLAGS & IN_RAM != 0, _FLAGS & ON_DISK != 0], [Tier.RAM, Tier.DISK]).astype("u1")


class Source(Protocol):
    """A tier that RAM is filled from."""

    meter: Meter

    async def read(self, namespace: Namespace, handles: Handles, target: Places) -> Mask:
        """Reads blocks into the arena, and says which arrived intact."""


class Tiers:
    def __init__(self, settings: Settings, arena: Arena, max_blocks: int) -> None:
        self.changed = Signal()  # space, holds or a tier's health
        self.arena = arena
        name, address = settings.cluster.node, f"unix://{settings.socket}"
        self.node = Node(name, address, identity=f"{name} {address}")
        self.index = index = NodeIndex(max_blocks, [each.name for each in settings.tenants])
        self.events = Events()
        self.engines = Engines(self.events)
        space, policy = Space(arena.size, [(0, arena.size)]), POLICIES[settings.ram.policy]
        quotas = [each.ram_quota for each in settings.tenants]
        self.ram = Level(Tier.RAM, space, policy, quotas, index, self.events, self.changed)
        self.ram_reads = Meter("read", Tier.RAM, guess=8e9)
        self.ram_writes = Meter("write", Tier.RAM, guess=8e9)
        self.origin = column(np.uint8, index.length)  # the tier credited with a block's next get
        self.pins = Pins(self.ram, index, settings.ram.pin_percent)
        self.leases = Leases(self.ram, index, settings.ram.hold)
        # With no disk.path the disk tier has no space, and so never gets a block.
        quotas = [each.disk_quota for each in settings.tenants]
        self.disk = DiskTier(settings.disk, quotas, index, self.events, self.changed)
        self.writer = DiskWriter(self.disk, self.ram, index, self.changed)
        self.generations = generations = Generations(index, self.engines)
        self.shared = SharedTier(settings.shared, generations, index, arena.view, self.changed)
        self.uploader = SharedWriter(self.shared, self.ram, self.disk, index, self.changed)
        self.handshake = Handshake(settings.cluster) if settings.cluster.secret_file else None
        self.fleet: Fleet | None = None
        if settings.cluster.index:
            meters = self.ram_reads, self.disk.meter
            self.fleet = Fleet(
                settings.cluster,
                self.node,
                self.handshake,
                generations,
                index,
                Changes(index, self.engines, self.best, settings.cluster.lease),
                self.engines,
                meters,
                arena.view,
                self.changed,
            )
            self.events.watchers.add(self.fleet.changes)
        self.peers = self.fleet.peers if self.fleet else None
        self.lower: dict[Tier, Source] = {Tier.DISK: self.disk, Tier.SHARED: self.shared}
        if self.peers:
            self.lower[Tier.PEER] = self.peers
        self.uses = Uses()
        self.recorder = Recorder(settings.record) if settings.record.path else None
        if self.recorder:
            self.uses.on_closed = self.recorder.add

    @property
    def can_ask_elsewhere(self) -> bool:
        return self.shared.link.readable or bool(
            self.fleet and self.peers and self.fleet.link.answers
        )

    async def start(self) -> None:
        if self.disk.settings.path:
            await open_disk(self.disk, self.writer, self.index, self.arena)
            self.generations.learn_from_disk()
        if self.shared.settings.url:
            await self.shared.start()
            spawn_vital(self.uploader.run())
            spawn_vital(self.uploader.catch_up())
        if self.handshake:
            spawn_vital(keep_fresh([self.handshake.secret]))
        spawn_vital(self._expire())

    async def flush(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if self.recorder:
            self.uses.expire(everything=True)
            await self.recorder.flush(seconds)
        while (self.disk.writable and not self.writer.settled) or (
            self.shared.link.writable and not self.uploader.settled
        ):
            if not await self.changed.wait(deadline):
                unwritten = max(self.writer.unwritten_bytes, self.uploader.unwritten_bytes)
                log.warning("exiting with %d bytes unwritten", unwritten)
                return

    def save(self, namespace: Namespace, chain: Handles, demanded: bool = False) -> None:
        """Queues the blocks for each lower tier that lacks them."""
        self.writer.save(namespace, chain, demanded)
        if self.shared.settings.url:
            self.uploader.save(namespace, chain)

    def best(self, handles: Handles) -> NDArray[np.uint8]:
        """The fastest local tier that a get could load each block from."""
        if not self.disk.health.error:
            return _BEST.take(self.index.flags[handles])
        tiers = self.disk.loadable(handles) * np.uint8(Tier.DISK)
        tiers[self.index.has(handles, IN_RAM)] = Tier.RAM
        return tiers

    def source(self, handles: Handles) -> NDArray[np.uint8]:
        """Like `best`, for blocks that peers and the shared tier have just been asked about."""
        tiers = self.best(handles)
        if self.peers:
            tiers[(tiers == 0) & self.index.has(handles, ON_PEER)] = Tier.PEER
        if self.shared.link.readable:
            tiers[(tiers == 0) & self.index.has(handles, ON_SHARED)] = Tier.SHARED
        return tiers

    def learn(
        self,
        call: Call,
        namespace: Namespace,
        step: Step,
        chain: Handles,
        for_ram: Mask | None = None,
    ) -> Request:
        """Adds a call to its request. The policy hears of the blocks that RAM has or will get."""
        namespace.used_at, known_as = time.monotonic(), self.index.fingerprint
        parent = known_as.item(self.index.parent.item(chain.item(0)))
        request = self.uses.join(call.request_id, namespace.id, step, known_as[chain], parent)
        if self.fleet:
            self.fleet.changes.used(namespace.id, chain)
        chain = chain if for_ram is None or every(for_ram) else chain[for_ram]
        self.ram.policies[namespace.tenant].learn(request, without_repeats(chain))
        return request

    def own(self, namespace: Namespace, handles: Handles, pod: str) -> None:
        # The fleet hears only of the last block: pods that share a prefix take turns owning it.
        if self.fleet and self.index.owners.get(last := handles[-1:]) != [pod]:
            self.fleet.changes.note(namespace.id, self.index.keys(last))
        self.index.owners.set(handles, pod)

    def use(self, handles: Handles) -> None:
        self.ram.use(handles)
        if self.disk.level.blocks:
            self.disk.level.use(handles)

    def drop(self, handles: Handles, reason: str) -> None:
        """Drops blocks from RAM and disk, except those that are pinned or being copied."""
        self.leases.end(handles)
        self.ram.drop(handles, reason)
        self.disk.level.drop(handles, reason)

    async def make_index_room(self, count: int, deadline: float) -> bool:
        """Evicts whole blocks, from the bottom, until `count` more entries fit."""
        index = self.index
        while (excess := index.count + self.engines.count + count - index.max_blocks) > 0:
            if not self._evict_entries(excess) and not await self.changed.wait(deadline):
                return False
            if excess > 1024:
                await asyncio.sleep(0)
        return True

    def _evict_entries(self, count: int) -> bool:
        """From the tenant that has the most. False if every block is held."""
        entries = list(map(max, self.ram.shares.blocks, self.disk.level.shares.blocks))
        for tenant in sorted(range(len(entries)), key=entries.__getitem__, reverse=True):
            victims = self.disk.level.evict(sys.maxsize, count, "index_full", tenant)
            if victims is not None:
                self.ram.drop(victims, "index_full")
            else:
                victims = self.ram.evict(sys.maxsize, count, "index_full", tenant)
            if victims is not None or self.ram.on_all_held(tenant):
                return True
        return False

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(0.05)
            self.pins.expire()
            self.leases.expire()
            self.uses.expire()
