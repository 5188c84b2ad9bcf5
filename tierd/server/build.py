"""Builds a node from the settings. No other file outside their packages imports lower tiers."""

import time
from collections.abc import Callable

from tierd.core.units import Address
from tierd.index.engines import Engines
from tierd.index.events import Events
from tierd.index.fleet.member import Changes, Fleet
from tierd.index.identity import NodeIdentity
from tierd.index.node import NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime.health import PROGRESS
from tierd.runtime.keyring import Keyring
from tierd.runtime.tasks import spawn_vital
from tierd.runtime.valkey_client import check_url
from tierd.settings.schema import Settings
from tierd.store.recorder import Recorder
from tierd.store.restart.keeper import Keeper
from tierd.store.store import Store
from tierd.tiers.base import LowerTier
from tierd.tiers.disk.tier import DiskTier, check_paths
from tierd.tiers.hierarchy import Hierarchy
from tierd.tiers.peer.listener import PeerListener
from tierd.tiers.peer.protocol import Handshake
from tierd.tiers.peer.tier import PeerTier
from tierd.tiers.ram.file import check_folder
from tierd.tiers.ram.tier import RamTier
from tierd.tiers.shared.base import load_backend
from tierd.tiers.shared.tier import SharedTier
from tierd.v1.tls import SCHEME


class Node:
    """Everything in the daemon but its sockets. Only the server's start and Status see it whole."""

    def __init__(self, settings: Settings, max_blocks: int, mark: object = None) -> None:
        """RAM's seal counts only if it has this `mark`."""
        self.settings_error = ""  # This says why the last reload was refused, if it was.
        self.restart_needed: list[str] = []
        self.settings, cluster = settings, settings.cluster
        self._keyring = _load_keys(settings)
        address = f"unix://{settings.socket}"
        self.identity = NodeIdentity(cluster.node, address, stable_id=f"{cluster.node} {address}")
        self.index = index = NodeIndex(max_blocks, [each.name for each in settings.tenants])
        self.events = events = Events()
        self.engines = engines = Engines(events)
        self.purges = purges = PurgeLog(index, engines)
        quotas = [each.ram_quota for each in settings.tenants]
        ram = RamTier(settings.ram, quotas, index, events, mark)
        self.tiers = tiers = Hierarchy(ram, index, engines)
        self._handshake = Handshake(cluster) if cluster.secret_file else None
        self._listener: PeerListener | None = None
        self.fleet: Fleet | None = None
        if cluster.index:
            events.watchers.add(
                changes := Changes(index, engines, tiers.local_ranks, cluster.lease)
            )
            self.fleet = Fleet(
                cluster, self.identity, index, engines, changes, purges, tiers.speeds
            )
        tiers.set_lower(lower := self.lower_tiers())
        purges.set_recorders([tier.purges for tier in lower])
        self.store = Store(self.identity, index, engines, events, tiers, purges, self.fleet)
        self.keeper = Keeper(index, tiers, purges, self.store.getter.active_at)
        self._recorder = Recorder(settings.record) if settings.record.path else None

    def lower_tiers(self) -> list[LowerTier]:
        """The tiers below RAM, in the order in which a get tries them."""
        settings, index, purges, ram = self.settings, self.index, self.purges, self.tiers.ram
        tiers: list[LowerTier] = []
        if settings.disk.path:
            quotas, in_fleet = [each.disk_quota for each in settings.tenants], bool(self.fleet)
            parts = quotas, ram, index, self.events, purges, in_fleet, self._keyring
            tiers.append(DiskTier(settings.disk, *parts))
        if self.fleet:
            tiers.append(PeerTier(self.fleet, self._handshake, self.identity, index, purges, ram))
        if settings.shared.url:
            tiers.append(SharedTier(settings.shared, self.tiers, index, purges, self._keyring))
        return tiers

    async def start(self) -> None:
        """Opens the tiers, and recovers what they have. Raises StartError."""
        has_pages = self.tiers.ram.start()
        if self._handshake:
            await self._handshake.load()
        if self._recorder:
            await self._recorder.open()
            self.store.usage.requests.on_closed = self._recorder.add
        for local in self.tiers.local:
            await local.start()
        await self.keeper.restore()
        for remote in self.tiers.remote:  # They learn of the purges that the blocks have missed.
            PROGRESS.step = f"connecting to the {remote.name.label} tier"
            await remote.start()
        spawn_vital(self.store.usage.keep_expiring())
        PROGRESS.step = "allocating RAM"
        await has_pages
        if self._handshake and (cluster := self.settings.cluster).listen:
            parts = self._handshake, self.tiers, self.index, self.purges, self.store.intake
            self._listener = PeerListener(cluster, *parts)
            self.identity.peer_address = str(self._listener.address)

    async def join_fleet(self, grpc: Address | None) -> None:
        """`grpc` is where this node listens on TCP. It learns of purges before it serves peers."""
        if grpc:
            host = self._listener.address.host if self._listener else self.identity.name
            dialed = grpc._replace(host=host) if grpc.is_wildcard else grpc
            self.identity.address = f"{SCHEME if self.settings.tls.cert_file else ''}{dialed}"
        if self.fleet:
            await self.fleet.start()
        if self._listener:
            spawn_vital(self._listener.run())

    def apply(self, new: Settings) -> None:
        """Takes the live settings. The parts read those as they need them, except the tenants."""
        tenants_differ = new.tenants != self.settings.tenants
        self.settings.take_live(new)
        if tenants_differ:
            self.tiers.set_tenants(new.tenants)

    async def leave_fleet(self) -> None:
        if self.fleet:
            await self.fleet.leave()

    async def stop(self, leave_mark: Callable[[], object]) -> None:
        """Writes what is still queued, for at most `flush_timeout`, and then saves the state."""
        deadline = time.monotonic() + self.settings.flush_timeout
        PROGRESS.step = "writing the unwritten blocks"
        await self.keeper.prepare_stop()
        if self._recorder:
            self.store.usage.requests.expire(everything=True)
            await self._recorder.flush(self.settings.flush_timeout)
        await self.tiers.flush(deadline)
        await self.keeper.stop(leave_mark)


def _load_keys(settings: Settings) -> Keyring:
    own = settings.encryption
    return Keyring.load(own.key_file, own.old_key_files or (), not own.refuse_clear_text)


async def check_tiers(settings: Settings) -> None:
    """Raises StartError for settings that a tier would refuse. It changes and contacts nothing."""
    keyring = _load_keys(settings)
    if settings.ram.path:
        check_folder(settings.ram.path)
    if settings.disk.path:
        check_paths(settings.disk.path, keyring)
    if settings.shared.url:
        load_backend(settings.shared.url, settings.shared.size)
    if settings.cluster.index:
        check_url("cluster.index", settings.cluster.index)
    if settings.cluster.secret_file:
        await Handshake(settings.cluster).load()
