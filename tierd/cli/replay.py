"""`tierd replay` runs a trace through the eviction policies, and reports hits and time saved."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from tierd.cli import output
from tierd.cli.arguments import parse_bytes
from tierd.cli.parsing import JSON, PATH, command, parsed
from tierd.core.blocks import padded
from tierd.core.errors import StartError
from tierd.core.units import format_size, parse_size
from tierd.policy import POLICIES
from tierd.replay import chart
from tierd.replay.simulate import NAMES, Hits, Node, Saving, saving, simulate, simulate_tiers
from tierd.replay.trace import Trace, read
from tierd.settings.load import load
from tierd.settings.schema import DiskSettings

log = logging.getLogger(__name__)

# The default capacities are percentages of the trace's distinct blocks, or multiples of --ram-size.
_PERCENTS = (1, 2, 5, 10, 20)
_FACTORS = (0.25, 0.5, 1, 2, 4)


def _positive(parse: Callable[[str], float], name: str, example: str) -> Callable[[str], object]:
    def checked(text: str) -> float:
        with suppress(ValueError):
            if 0 < (value := parse(text)) < 1 << 62:
                return value
        raise ValueError(f"it must be above 0, such as {example}")

    return parsed(checked, name)


_COUNT = _positive(int, "n", "4096")
_SIZE = _positive(parse_size, "size", "64Gi")
_BYTES = _positive(parse_bytes, "size", "128Ki")
_BANDWIDTH = _positive(lambda text: parse_size(text.removesuffix("/s")), "rate", "3GB/s")


@command(JSON, epilog="TRACE is Mooncake's JSONL, plain or gzipped.")
@click.argument("path", type=click.Path(readable=False, path_type=Path), metavar="TRACE")
@click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    help="the daemon's settings, for the tiers' sizes and disk.policy; it needs --bytes-per-token",
)
@click.option(
    "--policy",
    multiple=True,
    type=click.Choice(NAMES),
    help="may repeat (default: lru and adaptive)",
)
@click.option(
    "--blocks",
    multiple=True,
    type=_COUNT,
    help="a capacity; may repeat (default: around --ram-size, or 1% to 20% of the trace)",
)
@click.option("--bytes-per-token", type=_BYTES, help="of the model's KV cache, such as 128Ki")
@click.option("--block-tokens", type=_COUNT, help="default: what the trace says or shows, or 512")
@click.option("--ram-size", type=_SIZE, help="such as 64Gi")
@click.option("--disk-size", type=_SIZE, help="default: no disk")
@click.option(
    "--disk-policy", type=click.Choice(list(POLICIES)), help="default: that of disk.policy"
)
@click.option("--ram-bandwidth", type=_BANDWIDTH, default="20GB/s", help="default: 20GB/s")
@click.option("--disk-bandwidth", type=_BANDWIDTH, default="3GB/s", help="default: 3GB/s")
@click.option(
    "--prefill-rate",
    type=_positive(float, "rate", "10000"),
    default="10000",
    help="tokens that the engine computes in a second (default: 10000)",
)
def replay(
    path: Path,
    policy: Sequence[str],
    blocks: Sequence[int],
    disk_policy: str | None,
    as_json: bool,
    **sizing: Any,
) -> None:
    if (config := sizing.pop("config")) is not None:
        settings = load(config, os.environ, {})
        if not sizing["bytes_per_token"]:
            raise StartError("--config gives the tiers' sizes, which need --bytes-per-token")
        sizing["ram_size"] = sizing["ram_size"] or settings.ram.size
        sizing["disk_size"] = sizing["disk_size"] or (settings.disk.path and settings.disk.size)
        disk_policy = disk_policy or settings.disk.policy
    numbers: dict[str, Any] = {name: value or 0 for name, value in sizing.items()}
    node = Node(disk_policy=disk_policy or DiskSettings().policy, **numbers)
    if (node.ram_size or node.disk_size) and not (node.ram_size and node.bytes_per_token):
        raise StartError("sizing needs both --ram-size and --bytes-per-token")
    trace = read(path)
    trace = trace._replace(block_tokens=node.block_tokens or trace.block_tokens)
    if node.bytes_per_token and not trace.lengths_agree:
        log.warning(
            "%s: input_length does not fit blocks of %g tokens, so the sizes may be wrong: "
            "give the tokens for each id with --block-tokens",
            *(path, trace.block_tokens),
        )
    block_bytes = padded(math.ceil(node.bytes_per_token * trace.block_tokens))
    policies = list(dict.fromkeys(policy or ("lru", "adaptive")))
    sizes = list(dict.fromkeys(blocks or _default_sizes(node, trace, block_bytes)))
    hits = cache(partial(simulate, trace))
    totals = {(name, size): int(hits(name, size).sum()) for name in policies for size in sizes}
    requested = trace.requested
    data: dict[str, Any] = {
        "results": [
            {"policy": name, "blocks": size, "hits": total, "requested": requested}
            for (name, size), total in totals.items()
        ],
        "block_tokens": trace.block_tokens,
    }
    parts = [
        f"{len(trace.chains)} requests for {requested} blocks, {trace.unique} of them distinct, "
        f"at {trace.block_tokens} tokens a block",
        *_curves(totals, policies, requested, block_bytes),
    ]
    if node.ram_size:
        savings = _savings(node, trace, hits, policies, block_bytes)
        data["sizing"] = [{"policy": name, **each._asdict()} for name, each in savings.items()]
        if node.disk_size:
            data["disk_policy"] = node.disk_policy
        parts.append(_sizing(node, savings))
    output.report(as_json, data, "\n\n".join(parts))


def _default_sizes(node: Node, trace: Trace, block_bytes: int) -> list[int]:
    if node.ram_size:
        return [max(1, int(node.ram_size * factor) // block_bytes) for factor in _FACTORS]
    return [max(1, trace.unique * percent // 100) for percent in _PERCENTS]


def _curves(
    totals: dict[tuple[str, int], int], policies: list[str], requested: int, block_bytes: int
) -> list[str]:
    sizes = sorted({size for _, size in totals})
    labels = [format_size(size * block_bytes) if block_bytes else str(size) for size in sizes]
    rates = {name: [totals[name, size] / requested for size in sizes] for name in policies}
    rows = [
        (name, size, label if block_bytes else "-", totals[name, size], f"{rates[name][at]:.1%}")
        for at, (size, label) in enumerate(zip(sizes, labels))
        for name in policies
    ]
    table = output.table(("POLICY", "BLOCKS", "SIZE", "HITS", "HIT RATE"), rows)
    return [table, chart.draw(sizes, labels, rates)] if len(sizes) > 1 else [table]


def _savings(
    node: Node,
    trace: Trace,
    hits: Callable[[str, int], Hits],
    policies: list[str],
    block_bytes: int,
) -> dict[str, Saving]:
    if node.ram_size < block_bytes:
        raise StartError(f"--ram-size is less than one block, of {format_size(block_bytes)}")
    blocks, disk = node.ram_size // block_bytes, (node.disk_policy, node.disk_size // block_bytes)

    def served(name: str) -> tuple[Hits, Hits]:
        if disk[1]:
            return simulate_tiers(trace, (name, blocks), disk)
        return hits(name, blocks), np.zeros(len(trace.chains), np.int64)

    return {name: saving(trace, *served(name), node) for name in policies}


def _sizing(node: Node, savings: dict[str, Saving]) -> str:
    disk = "no disk"
    if node.disk_size:
        disk = f"{format_size(node.disk_size)} of disk at {node.disk_bandwidth / 1e9:g} GB/s"
        disk += f" under {node.disk_policy},"
    rows = [
        (name, ram, below, misses, f"{saved:.1f} s of {prefill:.1f} s")
        for name, (ram, below, misses, prefill, saved) in savings.items()
    ]
    return (
        f"With {format_size(node.ram_size)} of RAM at {node.ram_bandwidth / 1e9:g} GB/s, {disk} "
        f"and prefill at {node.prefill_rate:g} tokens/s:\n"
    ) + output.table(("RAM POLICY", "RAM HITS", "DISK HITS", "MISSES", "PREFILL SAVED"), rows)
