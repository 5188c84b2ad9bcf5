import argparse
import logging
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tierd.cli import arguments, output
from tierd.core.blocks import padded
from tierd.core.errors import StartError
from tierd.core.units import format_size, parse_size
from tierd.replay import chart
from tierd.replay.simulate import NAMES, Hits, simulate
from tierd.replay.sizing import Hardware, Saving, saving
from tierd.replay.trace import Trace, read

log = logging.getLogger(__name__)

_PERCENTS = (1, 2, 5, 10, 20)  # of the trace's distinct blocks
_FACTORS = (0.25, 0.5, 1, 2, 4)  # of --ram-size


def _positive(parse: Callable[[str], float], example: str) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            if 0 < (value := parse(text)) < 1 << 62:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r}: it must be above 0, such as {example}")

    return checked


_count = _positive(int, "4096")
_size = _positive(parse_size, "64Gi")
_bytes = _positive(lambda text: int(text) if text.isdecimal() else parse_size(text), "128Ki")
_bandwidth = _positive(lambda text: parse_size(text.removesuffix("/s")), "3GB/s")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=Path, metavar="TRACE", help="Mooncake's JSONL, plain or gzipped")
    add("--policy", action="append", choices=NAMES, help="may repeat (default: lru and adaptive)")
    add(
        "--blocks",
        action="append",
        type=_count,
        metavar="N",
        help="a capacity; may repeat (default: around --ram-size, or 1%% to 20%% of the trace)",
    )
    arguments.add_json(parser)
    add = parser.add_argument_group("sizing").add_argument
    add("--bytes-per-token", type=_bytes, help="of the model's KV cache, such as 128Ki")
    add("--block-tokens", type=_count, help="default: what the trace says or shows, or 512")
    add("--ram-size", type=_size, help="such as 64Gi")
    add("--disk-size", type=_size, help="default: no disk")
    add("--ram-bandwidth", type=_bandwidth, default="20GB/s", help="default: 20GB/s")
    add("--disk-bandwidth", type=_bandwidth, default="3GB/s", help="default: 3GB/s")
    add(
        "--prefill-rate",
        type=_positive(float, "10000"),
        default=10_000,
        help="tokens that the engine computes in a second (default: 10000)",
    )


def run(args: argparse.Namespace) -> None:
    if (args.ram_size or args.disk_size) and not (args.ram_size and args.bytes_per_token):
        raise StartError("sizing needs both --ram-size and --bytes-per-token")
    trace = read(args.trace)
    trace = trace._replace(block_tokens=args.block_tokens or trace.block_tokens)
    if args.bytes_per_token and not trace.lengths_agree:
        log.warning(
            "%s: input_length does not fit blocks of %g tokens, so the sizes may be wrong: "
            "give the tokens for each id with --block-tokens",
            *(args.trace, trace.block_tokens),
        )
    block_bytes = padded(math.ceil((args.bytes_per_token or 0) * trace.block_tokens))
    policies = list(dict.fromkeys(args.policy or ("lru", "adaptive")))
    sizes = list(dict.fromkeys(args.blocks or _default_sizes(args, trace, block_bytes)))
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
        *_curves(totals, policies, sorted(sizes), requested, block_bytes),
    ]
    if args.ram_size:
        savings = _savings(args, trace, hits, policies, block_bytes)
        data["sizing"] = [{"policy": name, **each._asdict()} for name, each in savings.items()]
        parts.append(_sizing(args, savings))
    output.report(args, data, "\n\n".join(parts))


def _default_sizes(args: argparse.Namespace, trace: Trace, block_bytes: int) -> list[int]:
    if args.ram_size:
        return [max(1, int(args.ram_size * factor) // block_bytes) for factor in _FACTORS]
    return [max(1, trace.unique * percent // 100) for percent in _PERCENTS]


def _curves(
    totals: dict[tuple[str, int], int],
    policies: list[str],
    sizes: list[int],
    requested: int,
    block_bytes: int,
) -> list[str]:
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
    args: argparse.Namespace,
    trace: Trace,
    hits: Callable[[str, int], Hits],
    policies: list[str],
    block_bytes: int,
) -> dict[str, Saving]:
    if args.ram_size < block_bytes:
        raise StartError(f"--ram-size is less than one block, of {format_size(block_bytes)}")
    hardware = Hardware(
        args.bytes_per_token, args.ram_bandwidth, args.disk_bandwidth, args.prefill_rate
    )
    no_disk = np.zeros(len(trace.chains), np.int64)
    disk = hits("lru", args.disk_size // block_bytes) if args.disk_size else no_disk
    blocks = args.ram_size // block_bytes
    return {name: saving(trace, hits(name, blocks), disk, hardware) for name in policies}


def _sizing(args: argparse.Namespace, savings: dict[str, Saving]) -> str:
    disk = "no disk"
    if args.disk_size:
        disk = f"{format_size(args.disk_size)} of disk at {args.disk_bandwidth / 1e9:g} GB/s"
    rows = [
        (name, ram, below, misses, f"{saved:.1f} s of {prefill:.1f} s")
        for name, (ram, below, misses, prefill, saved) in savings.items()
    ]
    return (
        f"With {format_size(args.ram_size)} of RAM at {args.ram_bandwidth / 1e9:g} GB/s, {disk} "
        f"and prefill at {args.prefill_rate:g} tokens/s:\n"
    ) + output.table(("RAM POLICY", "RAM HITS", "DISK HITS", "MISSES", "PREFILL SAVED"), rows)
