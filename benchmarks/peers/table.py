"""Formats the comparison. A system that did not run leaves a dash."""

from benchmarks.peers.rows import Row
from benchmarks.peers.worker import SYSTEMS

_LINE = "{:<26}{:>12}{:>14}{:>14}{:>12}{:>8}  {:<15}{}"
HEADER = _LINE.format("PATH", *SYSTEMS, "RATIO", "TARGET", "BEATS LMCACHE")


def line(row: Row, seconds: dict[str, float]) -> str:
    """`seconds` is each system's time for one call."""
    figures = [_figure(row, seconds[system]) if system in seconds else "-" for system in SYSTEMS]
    ratio, target, ahead = "-", f">= {row.target:.1f}", "-"
    if {"tierd", "mooncake"} <= seconds.keys():
        speedup = seconds["mooncake"] / seconds["tierd"]
        ratio = f"{speedup:.2f}"
        target += "" if speedup >= row.target else " MISSED"
    if {"tierd", "lmcache"} <= seconds.keys():
        ahead = "yes" if seconds["tierd"] < seconds["lmcache"] else "no, MISSED"
    return _LINE.format(row.name, *figures, ratio, target, ahead)


def _figure(row: Row, seconds: float) -> str:
    if row.operation == "lookup" or row.shape.per_call == 1:
        return f"{seconds * 1e6:,.0f} us"
    return f"{row.shape.per_call * row.shape.block_bytes / seconds / 1e9:.2f} GB/s"
