"""What happened between two readings. None stands for a figure that cannot be known."""

from typing import Any

from tierd.cli.view.reading import VIEWER_POD, Reading
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire

Summary = dict[str, Any]
PERCENTILES = (50, 95, 99)


class _Interval:
    def __init__(self, before: Reading, now: Reading) -> None:
        self._before, self._now = before, now
        self.seconds = now.time - before.time
        same_daemon = before.status.boot_id == now.status.boot_id
        self._known = bool(same_daemon and self.seconds and before.samples and now.samples)

    def rates(self, label: str, name: str, **labels: str) -> dict[str, float]:
        if not self._known:
            return {}
        old, new = (each.by(label, name, **labels) for each in (self._before, self._now))
        return {key: (value - old.get(key, 0)) / self.seconds for key, value in new.items()}


def summarize(before: Reading, now: Reading) -> Summary:
    status, interval = now.status, _Interval(before, now)
    lookups = interval.rates("tier", "lookup_blocks_total")
    total = sum(lookups.values())
    shares = {tier: rate / total for tier, rate in lookups.items() if total}
    namespaces = sorted(status.namespaces, key=lambda each: -each.last_use)
    return {
        "version": status.version,
        "node": status.node,
        "uptime_seconds": status.uptime_seconds,
        "interval_seconds": interval.seconds,
        "problem": now.problem,
        "index_blocks": status.index_blocks,
        "index_max_blocks": status.index_max_blocks,
        "pinned_bytes": status.pinned_bytes,
        "hit_rate": 1 - shares["none"] if shares else None,
        "tiers": [_tier(tier, interval, shares) for tier in status.tiers],
        "calls": [
            _call(op, rate, interval)
            for op, rate in interval.rates("op", "call_seconds_count").items()
            if op in ("lookup", "get", "put") or (rate and op != "status")
        ],
        "per_second": {
            "missed": _nonzero(interval.rates("reason", "lookup_misses_total")),
            "promoted": _nonzero(interval.rates("tier", "promoted_blocks_total")),
            "demoted": _nonzero(interval.rates("reason", "demoted_blocks_total")),
            "refused": _nonzero(interval.rates("reason", "refusals_total")),
        },
        "queues": _nonzero(now.by("queue", "queue_depth")),
        "tenant": ", ".join(tenant.name for tenant in status.tenants),
        "tenants": [_tenant(tenant, interval) for tenant in status.tenants],
        "clients": sorted(each.pod for each in status.clients if each.pod != VIEWER_POD),
        "namespaces": [
            {
                "name": each.namespace.name,
                "block_bytes": each.namespace.block_bytes,
                "ram_bytes": each.ram_bytes,
                "disk_bytes": each.disk_bytes,
            }
            for each in namespaces
        ],
    }


def percentile(percent: float, buckets: dict[str, float]) -> float | None:
    """Interpolates in cumulative buckets, as Prometheus does."""
    rank, low, below = buckets["+Inf"] * percent / 100, 0.0, 0.0
    if not rank:
        return None
    for bound, count in sorted((float(le), n) for le, n in buckets.items() if le != "+Inf"):
        if count >= rank:
            return low + (bound - low) * (rank - below) / (count - below)
        low, below = bound, count
    return low


def _tier(tier: pb.TierStatus, interval: _Interval, shares: dict[str, float]) -> Summary:
    name = wire.TIER_NAMES[tier.tier] or ""
    moved = interval.rates("op", "transfer_bytes_sum", tier=name)
    return {
        "tier": name,
        "used_bytes": tier.used_bytes,
        "capacity_bytes": tier.capacity_bytes,
        "blocks": tier.blocks,
        "error": tier.error,
        "hit_rate": shares.get(name),
        "read_bytes_per_second": moved.get("read"),
        "write_bytes_per_second": moved.get("write"),
    }


def _tenant(tenant: pb.TenantStatus, interval: _Interval) -> Summary:
    lookups = interval.rates("result", "tenant_lookup_blocks_total", tenant=tenant.name)
    total = sum(lookups.values())
    return {
        "name": tenant.name,
        "ram_bytes": tenant.ram_bytes,
        "ram_quota": tenant.ram_quota or None,
        "disk_bytes": tenant.disk_bytes,
        "disk_quota": tenant.disk_quota or None,
        "hit_rate": lookups["hit"] / total if total else None,
    }


def _call(op: str, rate: float, interval: _Interval) -> Summary:
    buckets = interval.rates("le", "call_seconds_bucket", op=op)
    latencies = {f"p{each}_seconds": percentile(each, buckets) for each in PERCENTILES}
    return {"op": op, "per_second": rate, **latencies}


def _nonzero(values: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in values.items() if value}
