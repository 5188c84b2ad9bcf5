"""`tierd status` prints the daemon's tiers, tenants, clients and namespaces."""

import time
from typing import Any

from google.protobuf.message import Message

from tierd.cli import arguments, output
from tierd.cli.parsing import command
from tierd.core.units import format_size
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire


@command(*arguments.connection())
def status(as_json: bool, **daemon: Any) -> None:
    with arguments.connect(**daemon) as client:
        answer = client.status()
    output.report(as_json, _data(answer), _text(answer))


def _data(message: Message) -> dict[str, Any]:
    """Converts a message by hand, because protobuf's own JSON would quote every 64-bit number."""
    data = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type:
            value = _data(value) if isinstance(value, Message) else list(map(_data, value))
        data[field.name] = wire.TIER_NAMES[value] if field.name == "tier" else value
    return data


def _text(status: pb.StatusResponse) -> str:
    tiers = [
        (
            wire.TIER_NAMES[tier.tier],
            format_size(tier.used_bytes),
            format_size(tier.capacity_bytes) if tier.capacity_bytes else "-",
            tier.blocks,
            f"FAILED: {tier.error}" if tier.error else "ok",
            tier.detail,
        )
        for tier in status.tiers
    ]
    tenants = [
        (each.name, _of(each.ram_bytes, each.ram_quota), _of(each.disk_bytes, each.disk_quota))
        for each in status.tenants
    ]
    clients = [
        (client.pod, client.windows, format_size(client.window_bytes), client.gpu_blocks)
        for client in status.clients
    ]
    namespaces = [
        (
            each.namespace.name,
            each.namespace.block_bytes,
            format_size(each.ram_bytes),
            format_size(each.disk_bytes),
            f"{max(0, time.time() - each.last_use):.0f}s ago",
            each.namespace.model,
        )
        for each in status.namespaces
    ]
    return "\n\n".join(
        (
            f"tierd {status.version} on {output.plain(status.node)}, "
            f"up {status.uptime_seconds:.0f}s: "
            f"{status.index_blocks} of {status.index_max_blocks} index entries, "
            f"{format_size(status.pinned_bytes)} pinned",
            output.table(("TIER", "USED", "SIZE", "BLOCKS", "STATE", "DETAIL"), tiers),
            output.table(("TENANT", "RAM", "DISK"), tenants),
            output.table(("CLIENT", "WINDOWS", "LENT", "GPU BLOCKS"), clients),
            output.table(("NAMESPACE", "BLOCK BYTES", "RAM", "DISK", "USED", "MODEL"), namespaces),
        )
    )


def _of(used: int, quota: int) -> str:
    return f"{format_size(used)} of {format_size(quota)}" if quota else format_size(used)
