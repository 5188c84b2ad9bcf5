"""Ties each gauge to the number that it shows."""

from collections.abc import Callable
from functools import partial

from prometheus_client import Gauge

from tierd.core.blocks import Tier
from tierd.runtime import metrics
from tierd.server.build import Node
from tierd.server.callers import Clients


def bind_gauges(node: Node, clients: Clients) -> None:
    """The HTTP thread calls these functions, so they only read numbers.

    Call this again when the tenants have changed.
    """
    index, engines, tiers, ram = node.index, node.engines, node.tiers, node.tiers.ram

    def of_tiers(name: Tier, field: str) -> float:
        named = [tier for tier in tiers.lower.values() if tier.name is name]
        return sum([getattr(tier.status(), field) for tier in named])

    def of_tenant(name: Tier, number: int) -> float:
        return sum([each.shares.used[number] for each in tiers.residencies if each.tier is name])

    gauges: dict[Gauge, Callable[[], float]] = {
        metrics.USED_BYTES.labels("gpu"): lambda: engines.used_bytes,
        metrics.USED_BYTES.labels("ram"): lambda: ram.used_bytes,
        metrics.CAPACITY_BYTES.labels("ram"): lambda: ram.space.capacity,
        metrics.PINNED_BYTES: lambda: ram.pins.pinned_bytes,
        metrics.HELD_BYTES: lambda: ram.prefetches.held_bytes,
        metrics.REFILL_BYTES: lambda: node.keeper.refill.bytes_left,
        metrics.UNWIPED_BYTES: partial(of_tiers, Tier.DISK, "unwiped_bytes"),
        metrics.INDEX_BLOCKS: lambda: index.count + engines.count,
        metrics.INDEX_MAX_BLOCKS: lambda: index.max_blocks,
        metrics.CLIENTS: lambda: len(clients.attached),
        metrics.WINDOWS.labels("host"): lambda: clients.windows("host"),
        metrics.WINDOWS.labels("cuda"): lambda: clients.windows("cuda"),
    }
    for tier in tiers.lower.values():
        fields = {"used_bytes": metrics.USED_BYTES, "capacity_bytes": metrics.CAPACITY_BYTES}
        if tier in tiers.writable:
            fields["unwritten_bytes"] = metrics.UNWRITTEN_BYTES
            fields["old_blocks"] = metrics.OLD_KEY_BLOCKS
        for field, gauge in fields.items():
            gauges[gauge.labels(tier.name.label)] = partial(of_tiers, tier.name, field)
    metrics.keep_tenants(index.tenants)
    for each in node.settings.tenants:
        metrics.add_tenant(each.name, each.ram_quota, each.disk_quota)
    for tenant, number in {metrics.UNLISTED: 0, **index.tenants}.items():
        for residency in tiers.residencies:
            gauge = metrics.TENANT_USED_BYTES.labels(tenant, residency.tier.label)
            gauges[gauge] = partial(of_tenant, residency.tier, number)
    for gauge, read in gauges.items():
        gauge.set_function(read)
