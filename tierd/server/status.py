"""What the daemon says about itself: the Status reply and the gauges."""

import time
from collections.abc import Callable
from functools import partial

from prometheus_client import Gauge

from tierd.core.blocks import Tier
from tierd.runtime import metrics
from tierd.server.clients import Clients
from tierd.store.call import Call
from tierd.store.tiers import Tiers
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire


def describe(tiers: Tiers, clients: Clients, call: Call) -> pb.StatusResponse:
    epoch = time.time() - time.monotonic()
    namespaces = [
        pb.NamespaceStatus(
            namespace=pb.Namespace(
                name=id.name,
                block_bytes=id.block_bytes,
                model=each.model,
                key_scheme=each.key_scheme,
            ),
            tenant=id.tenant,
            ram_bytes=each.blocks[Tier.RAM] * each.stride,
            disk_bytes=each.blocks[Tier.DISK] * each.stride,
            last_use=epoch + each.used_at,
        )
        for id, each in tiers.index.namespaces.items()
        if call.admin or id.tenant == call.tenant
    ]
    return pb.StatusResponse(
        version=wire.VERSION,
        boot_id=tiers.node.boot_id,
        node=tiers.node.name,
        uptime_seconds=time.monotonic() - tiers.node.started,
        tiers=_tiers(tiers),
        tenants=[
            _tenant(tiers, name, namespaces)
            for name in (tiers.index.tenants if call.admin else [call.tenant])
        ],
        clients=[
            pb.ClientStatus(
                pod=client.engine.pod,
                tenant=client.engine.tenant,
                windows=len(client.windows),
                window_bytes=sum(window.size for window in client.windows.values()),
                gpu_blocks=client.engine.count,
            )
            for client in clients.attached.values()
            if call.admin or client.engine.tenant == call.tenant
        ],
        namespaces=namespaces,
        index_blocks=tiers.index.count + tiers.engines.count,
        index_max_blocks=tiers.index.max_blocks,
        pinned_bytes=tiers.pins.pinned_bytes,
        held_bytes=tiers.leases.held_bytes,
    )


def _tenant(tiers: Tiers, name: str, namespaces: list[pb.NamespaceStatus]) -> pb.TenantStatus:
    own, number = (
        [each for each in namespaces if each.tenant == name],
        tiers.index.tenant_number(name),
    )
    return pb.TenantStatus(
        name=name,
        ram_bytes=sum(each.ram_bytes for each in own),
        disk_bytes=sum(each.disk_bytes for each in own),
        ram_quota=tiers.ram.shares.quotas[number],
        disk_quota=tiers.disk.level.shares.quotas[number],
    )


def _tiers(tiers: Tiers) -> list[pb.TierStatus]:
    engines, ram, disk = tiers.engines, tiers.ram, tiers.disk
    found = [
        pb.TierStatus(tier=pb.TIER_GPU, used_bytes=engines.used_bytes, blocks=engines.count),
        pb.TierStatus(
            tier=pb.TIER_RAM,
            capacity_bytes=ram.space.capacity,
            used_bytes=ram.used_bytes,
            blocks=ram.blocks,
        ),
    ]
    if disk.settings.path:
        found.append(
            pb.TierStatus(
                tier=pb.TIER_DISK,
                capacity_bytes=disk.settings.size,
                used_bytes=disk.level.used_bytes,
                blocks=disk.level.blocks,
                error=disk.health.error or (tiers.fleet and tiers.fleet.memo.error) or "",
                detail=disk.detail,
                unwritten_bytes=tiers.writer.unwritten_bytes,
            )
        )
    if fleet := tiers.fleet:
        serving = f", serving at {tiers.node.peer_address}" if tiers.node.peer_address else ""
        detail = f"index {fleet.link.name}{serving}"
        found.append(pb.TierStatus(tier=pb.TIER_PEER, error=fleet.link.health.error, detail=detail))
    if (shared := tiers.shared).settings.url:
        found.append(
            pb.TierStatus(
                tier=pb.TIER_SHARED,
                capacity_bytes=shared.settings.size,
                used_bytes=shared.used_bytes,
                error=shared.health.error,
                detail=shared.link.name,
                unwritten_bytes=tiers.uploader.unwritten_bytes,
            )
        )
    return found


def bind_gauges(tiers: Tiers, clients: Clients) -> None:
    """The HTTP thread reads these, so each only reads a number."""
    used, capacity, queue = metrics.USED_BYTES, metrics.CAPACITY_BYTES, metrics.QUEUE_DEPTH
    gauges: dict[Gauge, Callable[[], float]] = {
        used.labels("gpu"): lambda: tiers.engines.used_bytes,
        used.labels("ram"): lambda: tiers.ram.used_bytes,
        used.labels("disk"): lambda: tiers.disk.level.used_bytes,
        capacity.labels("ram"): lambda: tiers.ram.space.capacity,
        capacity.labels("disk"): lambda: tiers.disk.settings.size,
        queue.labels("disk_read"): lambda: tiers.disk.readers.pending,
        queue.labels("disk_write"): lambda: len(tiers.writer.queue) + tiers.disk.writers.pending,
        metrics.UNWRITTEN_BYTES.labels("disk"): lambda: tiers.writer.unwritten_bytes,
        used.labels("shared"): lambda: tiers.shared.used_bytes,
        capacity.labels("shared"): lambda: tiers.shared.settings.size,
        queue.labels("shared_read"): lambda: len(tiers.shared.link.calls["read"]),
        queue.labels("shared_write"): lambda: len(tiers.uploader.queue),
        metrics.UNWRITTEN_BYTES.labels("shared"): lambda: tiers.uploader.unwritten_bytes,
        metrics.PINNED_BYTES: lambda: tiers.pins.pinned_bytes,
        metrics.HELD_BYTES: lambda: tiers.leases.held_bytes,
        metrics.INDEX_BLOCKS: lambda: tiers.index.count + tiers.engines.count,
        metrics.INDEX_MAX_BLOCKS: lambda: tiers.index.max_blocks,
        metrics.CLIENTS: lambda: len(clients.attached),
        metrics.WINDOWS.labels("host"): lambda: clients.windows("host"),
        metrics.WINDOWS.labels("cuda"): lambda: clients.windows("cuda"),
    }
    if fleet := tiers.fleet:
        gauges[metrics.FLEET_BACKLOG] = lambda: fleet.changes.backlog
    for number, name in enumerate([metrics.UNLISTED, *tiers.index.tenants]):
        metrics.add_tenant(name)
        for level in (tiers.ram, tiers.disk.level):
            labels, shares = (name, level.tier.label), level.shares
            gauges[metrics.TENANT_USED_BYTES.labels(*labels)] = partial(
                shares.used.__getitem__, number
            )
            metrics.TENANT_QUOTA_BYTES.labels(*labels).set(shares.quotas[number] or 0)
    for gauge, read in gauges.items():
        gauge.set_function(read)
