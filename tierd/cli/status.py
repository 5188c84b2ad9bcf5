"""`tierd status` prints the tiers, hit rates and tenants of one daemon, or of the whole fleet."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click

from tierd.cli import arguments, output
from tierd.cli.parsing import command
from tierd.core.units import format_size
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire
from tierd_client import Client, Unavailable, Unsupported

_POLL_SECONDS = 0.1
_PROGRESS_SECONDS = 1.0


@command(
    *arguments.connection(),
    epilog="Hit rates count the blocks that were looked up since the daemon started. "
    "It exits with 1 while the daemon is starting or stopping.",
)
@click.option("--wait", is_flag=True, help="wait until the daemon is ready, for at most --timeout")
@click.option("--fleet", is_flag=True, help="show every node that the fleet index lists")
def status(wait: bool, fleet: bool, as_json: bool, **daemon: Any) -> int:
    with arguments.connect(**daemon) as client:
        answer = _ask(client, fleet, time.monotonic() + wait * daemon["timeout"])
    if isinstance(answer, str):
        phase, _, step = answer.partition(": ")
        if as_json:
            output.report(True, {"state": phase, "progress": step}, "")
        print(f"tierd is {output.plain(answer)}", file=sys.stderr if as_json else None)
        return 1
    if fleet and not answer.nodes:
        raise Unsupported(f"tierd at {client.address} is too old for --fleet: upgrade it")
    text = _fleet(answer.nodes) if fleet else _text(answer)
    output.report(as_json, {"state": "ready"} | output.data(answer), text)
    return 0


def _ask(client: Client, fleet: bool, deadline: float) -> pb.StatusResponse | str:
    """Returns the status or, if the daemon is still not ready at the deadline, its state."""
    told, told_at = "", 0.0
    while True:
        try:
            if not (state := arguments.daemon_state(client)):
                return client.status(fleet=fleet)
        except Unavailable:
            if time.monotonic() >= deadline:
                raise
        if state and time.monotonic() >= deadline:
            return state
        if state not in ("", told) and time.monotonic() > told_at + _PROGRESS_SECONDS:
            told, told_at = state, time.monotonic()
            print(f"tierd is {output.plain(state)}", file=sys.stderr)
        time.sleep(_POLL_SECONDS)


def _text(status: pb.StatusResponse) -> str:
    tiers = [
        (
            wire.TIER_NAMES[tier.tier],
            format_size(tier.used_bytes),
            format_size(tier.capacity_bytes) if tier.capacity_bytes else "-",
            tier.blocks,
            _rate(tier.hit_blocks, status.lookup_blocks * (tier.tier != pb.TIER_GPU)),
            f"FAILED: {tier.error}" if tier.error else "ok",
            f"{tier.detail}, encrypted with key {tier.key_id}" if tier.key_id else tier.detail,
        )
        for tier in status.tiers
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
    head = (
        f"tierd {status.version} on {status.node}, up {status.uptime_seconds:.0f}s: "
        f"{status.index_blocks} of {status.index_max_blocks} index entries, "
        f"{format_size(status.pinned_bytes)} pinned"
    )
    return "\n\n".join(
        (
            "\n".join(map(output.plain, (head, *_hits([status]), *_notices(status)))),
            output.table(("TIER", "USED", "SIZE", "BLOCKS", "HITS", "STATE", "DETAIL"), tiers),
            _tenants([status]),
            output.table(("CLIENT", "WINDOWS", "LENT", "GPU BLOCKS"), clients),
            output.table(("NAMESPACE", "BLOCK BYTES", "RAM", "DISK", "USED", "MODEL"), namespaces),
        )
    )


def _fleet(nodes: Sequence[pb.StatusResponse]) -> str:
    header = "NODE", "VERSION", "UP", "RAM", "DISK", "HITS", "PODS", "ADDRESS", "STATE"
    head = "\n".join((f"{len(nodes)} node(s)", *_hits(nodes)))
    return "\n\n".join((head, output.table(header, map(_node_row, nodes)), _tenants(nodes)))


def _node_row(node: pb.StatusResponse) -> tuple[object, ...]:
    pods = len({each.pod for each in node.clients})
    if not node.version:
        return node.node, "older", *"----", pods, node.address, "alive, and reports no more"
    used = {each.tier: _of(each.used_bytes, each.capacity_bytes) for each in node.tiers}
    failed = [f"{wire.TIER_NAMES[each.tier]} FAILED" for each in node.tiers if each.error]
    return (
        *(node.node, node.version, f"{node.uptime_seconds:.0f}s"),
        *(used.get(tier, "-") for tier in (pb.TIER_RAM, pb.TIER_DISK)),
        _rate(_hit_blocks(node), node.lookup_blocks),
        *(pods, node.address, "; ".join([*failed, *_notices(node)]) or "ok"),
    )


def _tenants(nodes: Sequence[pb.StatusResponse]) -> str:
    """Adds up each tenant's figures on the nodes."""
    rows, fields = [], ("ram_bytes", "ram_quota", "disk_bytes", "disk_quota", "hit_blocks")
    by_name: dict[str, list[pb.TenantStatus]] = {}
    for each in (each for node in nodes for each in node.tenants):
        by_name.setdefault(each.name, []).append(each)
    for name, own in by_name.items():
        ram, ram_quota, disk, disk_quota, hits, blocks = (
            sum(getattr(each, field) for each in own) for field in (*fields, "lookup_blocks")
        )
        row = name, _of(ram, ram_quota), _of(disk, disk_quota), _rate(hits, blocks)
        rows.append((*row, f"{len(own)} of {len(nodes)}", sum(map(_is_at_quota, own))))
    header = "TENANT", "RAM", "DISK", "HITS", "NODES", "AT QUOTA"
    width = None if len(nodes) > 1 else -2
    return output.table(header[:width], [row[:width] for row in rows])


def _is_at_quota(tenant: pb.TenantStatus) -> bool:
    """Whether the lowest of its tiers that has a quota is nearly full."""
    used, quota = tenant.disk_bytes, tenant.disk_quota
    used, quota = (used, quota) if quota else (tenant.ram_bytes, tenant.ram_quota)
    return used >= 0.95 * quota > 0


def _hits(nodes: Sequence[pb.StatusResponse]) -> Iterator[str]:
    if blocks := sum(each.lookup_blocks for each in nodes):
        yield f"{_rate(sum(map(_hit_blocks, nodes)), blocks)} of {blocks:,} looked-up blocks hit"


def _hit_blocks(node: pb.StatusResponse) -> int:
    """Tiers that share a name each report the hits of them all."""
    return sum({each.tier: each.hit_blocks for each in node.tiers}.values())


def _notices(status: pb.StatusResponse) -> Iterator[str]:
    if status.settings_error:
        yield f"the last reload changed nothing: {status.settings_error}"
    if status.restart_needed:
        yield f"a restart is needed for {', '.join(status.restart_needed)}"
    if status.refill_bytes:
        yield f"refilling RAM from disk: {format_size(status.refill_bytes)} to go"
    for tier in status.tiers:
        name = wire.TIER_NAMES[tier.tier]
        if tier.old_blocks:
            yield f"{name}: {tier.old_blocks:,} blocks left under an old key or in clear text"
        if tier.unreadable_blocks:
            yield f"{name}: {tier.unreadable_blocks:,} blocks that this node's keys cannot read"
        if tier.unwiped_bytes:
            yield f"{name}: {format_size(tier.unwiped_bytes)} of freed space left to wipe"


def _rate(hits: int, blocks: int) -> str:
    return f"{hits / blocks:.1%}" if blocks else "-"


def _of(used: int, quota: int) -> str:
    return f"{format_size(used)} of {format_size(quota)}" if quota else format_size(used)
