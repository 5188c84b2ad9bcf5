"""Lays a summary out in 80 columns. What may not fit a short terminal comes last."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

from tierd.cli import output
from tierd.cli.view.summary import PERCENTILES, Summary
from tierd.core.units import format_size

TITLE, HEADER, ALARM = "1", "1;36", "1;31"  # SGR codes
_BAR = 16


class Line(NamedTuple):
    text: str = ""
    style: str = ""


def lines(summary: Summary) -> list[Line]:
    title = (
        f"tierd {summary['version']} on {summary['node']}, "
        f"up {timedelta(seconds=int(summary['uptime_seconds']))}, "
        f"hit rate {_percent(summary['hit_rate'])}"
    )
    index = (
        f"index {summary['index_blocks']:,} of {summary['index_max_blocks']:,}, "
        f"{format_size(summary['pinned_bytes'])} pinned"
    )
    alarms = [f"{t['tier']} FAILED: {t['error']}" for t in summary["tiers"] if t["error"]]
    clients = ", ".join(summary["clients"]) or "none"
    found = [
        Line(title, TITLE),
        Line(index),
        *(Line(text, ALARM) for text in (*alarms, summary["problem"]) if text),
        Line(),
        *_table(
            ("TIER", "FILL", "USED", "SIZE", "HITS", "READ/s", "WRITE/s"),
            map(_tier, summary["tiers"]),
        ),
        Line(),
        *_tenants(summary["tenants"]),
        *_activity(summary),
        Line(f"clients of tenant {summary['tenant']}: {clients}"),
        *_table(("NAMESPACE", "BLOCK", "RAM", "DISK"), map(_namespace, summary["namespaces"])),
    ]
    return [Line(output.plain(line.text), line.style) for line in found]


def _activity(summary: Summary) -> list[Line]:
    if not summary["calls"]:
        return []
    counts = {f"{name}/s": rates for name, rates in summary["per_second"].items()}
    counts["queued"] = summary["queues"]
    header = ("CALL", "CALLS/s", *(f"p{each}" for each in PERCENTILES))
    return [
        *_table(header, map(_call, summary["calls"])),
        Line(),
        *(Line(f"{name:<12}{_counts(values)}") for name, values in counts.items()),
        Line(),
    ]


def _tenants(tenants: list[Summary]) -> list[Line]:
    """One tenant with no quota would only repeat the tiers."""
    if len(tenants) == 1 and not (tenants[0]["ram_quota"] or tenants[0]["disk_quota"]):
        return []
    sizes = ("ram_bytes", "ram_quota", "disk_bytes", "disk_quota")
    rows = [
        (each["name"], *(_size(each[size]) for size in sizes), _percent(each["hit_rate"]))
        for each in tenants
    ]
    return [*_table(("TENANT", "RAM", "QUOTA", "DISK", "QUOTA", "HITS"), rows), Line()]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[Line]:
    # A least width keeps the columns still while the figures change.
    first, *rest = output.table([name.ljust(8) for name in header], rows).split("\n")
    return [Line(first, HEADER), *map(Line, rest)]


def _tier(tier: Summary) -> tuple[str, ...]:
    used, capacity = tier["used_bytes"], tier["capacity_bytes"]
    filled = round(_BAR * min(1, used / capacity)) if capacity else 0
    return (
        tier["tier"],
        "█" * filled + "░" * (_BAR - filled) if capacity else "",
        _size(used),
        _size(capacity or None),
        _percent(tier["hit_rate"]),
        _size(tier["read_bytes_per_second"]),
        _size(tier["write_bytes_per_second"]),
    )


def _call(call: Summary) -> tuple[str, ...]:
    latencies = (_latency(call[f"p{each}_seconds"]) for each in PERCENTILES)
    return call["op"], f"{call['per_second']:,.1f}", *latencies


def _namespace(namespace: Summary) -> tuple[str, ...]:
    name = output.plain(namespace["name"])
    sizes = (_size(namespace[f"{each}_bytes"]) for each in ("block", "ram", "disk"))
    return name if len(name) <= 48 else f"{name[:34]}...{name[-11:]}", *sizes


def _counts(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {round(value, 1):g}" for name, value in values.items()) or "-"


def _or_dash(show: Callable[[float], str]) -> Callable[[float | None], str]:
    return lambda value: "-" if value is None else show(value)


_size = _or_dash(format_size)
_percent = _or_dash(lambda share: f"{share:.0%}")
_latency = _or_dash(lambda seconds: f"{seconds * 1000:.1f}ms")
