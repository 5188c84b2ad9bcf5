"""A node with a million blocks on disk, beside one with a tenth of that.

Run it from the checkout's root: python -m benchmarks.scale [compare|fill|restart|arena]
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.watched import COLLECT, PEAK, WORST, open_gauges
from tierd.cli.measure.harness import check, interleaved, timed
from tierd.v1 import block_store_pb2 as pb
from tierd_client import Client

BLOCK, CHAIN, RAM = 4096, 500, 256 << 20


def chain(number: int) -> list[bytes]:
    data = np.random.default_rng(number).bytes(32 * CHAIN)
    return [data[at : at + 32] for at in range(0, len(data), 32)]


def content(keys: list[bytes]) -> bytes:
    return b"".join(key * (BLOCK // 32) for key in keys)


def report(what: str, value: float, unit: str, at_most: float | None = None) -> None:
    target = "" if at_most is None else f"<= {at_most:g}" + "  MISSED" * bool(value > at_most)
    print(f"{what:<62}{value:>10.2f} {unit:<4}{target}", flush=True)


class Node:
    """A daemon whose disk has room for `blocks` and 2% more."""

    def __init__(self, folder: Path, blocks: int, namespaces: int, ram: int = RAM) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.count, self.ram = folder, blocks, ram
        self.process = None
        self.gauges = open_gauges(folder / "gauges")
        self.client = Client(
            f"unix://{folder}/tierd.sock", pod="llama-3-8b-5d9c7b-x2k4q", timeout=60
        )
        self.namespaces = [self.client.namespace(f"m{at}", BLOCK) for at in range(namespaces)]

    def __enter__(self) -> "Node":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.client.close()

    def start(self) -> None:
        flags = {
            "socket": self.folder / "tierd.sock",
            "http": "off",
            "ram-size": f"{self.ram}B",
            "disk-path": self.folder / "disk",
            "disk-size": f"{int(self.count * 1.02) * (BLOCK + 600)}B",
        }
        command = [sys.executable, "-m", "benchmarks.watched", str(self.folder / "gauges"), "serve"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        check(any("is ready" in line for line in self.process.stderr), "the daemon starts")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def blocks(self, number: int):
        return self.namespaces[number % len(self.namespaces)]

    def put(self, first: int, count: int) -> None:
        for number in range(first // CHAIN, (first + count) // CHAIN):
            self.blocks(number).put(keys := chain(number), content(keys))
        while self.client.status().tiers[2].unwritten_bytes:
            time.sleep(0.02)

    def verify(self) -> None:
        """That every block is there, and that a sample has the right bytes."""
        time.sleep(2)  # for the client to attach again
        check(self.client.status().tiers[2].blocks == self.count, "every block is on disk")
        out = bytearray(CHAIN * BLOCK)
        for number in random.choices(range(self.count // CHAIN), k=20):
            count = self.blocks(number).get(keys := chain(number), out)
            check(count == CHAIN and out == content(keys), "the bytes come back")

    def lookup(self) -> float:
        number = random.randrange(self.count // CHAIN)
        blocks, keys = self.blocks(number), chain(number)
        return timed(lambda: check(blocks.lookup(keys).prefix == CHAIN, "a lookup hits"))

    def memory(self) -> int:
        """Anonymous bytes beyond the arena."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) * 1024 - self.ram

    def restart(self, at_most: float | None) -> None:
        """With none of the catalog in the page cache."""
        with (self.folder / "disk" / "catalog.mdb").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with self.lag(f"recovery of {self.count:,}"):
            report(f"restart until ready, {self.count:,} blocks", timed(self.start), "s", at_most)
        self.verify()

    def peak(self) -> float:
        return (self.gauges[PEAK] - self.ram) / self.count

    @contextmanager
    def lag(self, during: str) -> Iterator[None]:
        self.gauges[WORST] = 0
        yield
        time.sleep(0.1)
        report(f"worst lag during {during}", self.gauges[WORST] * 1e3, "ms", 50)

    def snapshot(self) -> None:
        seen = 0
        for event in self.client.watch():
            seen += len(event.keys) * (event.tier == pb.TIER_DISK)
            if event.kind == pb.WatchResponse.KIND_SYNCED:
                break
        check(seen == self.count, "the snapshot has every block")

    def collect(self) -> None:
        self.gauges[COLLECT] = 1
        while self.gauges[COLLECT]:
            time.sleep(0.01)


def compare(node: Callable[[int], Node], count: int) -> None:
    with node(count // 10) as small, node(count) as large:
        for each in (small, large):
            each.start()
            empty = each.memory()
            with each.lag(f"puts up to {each.count:,}"):
                each.put(0, each.count)
        report("anonymous memory of the empty daemon, counted below too", empty / 1e6, "MB")
        report("anonymous memory per block, after puts", large.memory() / count, "B", 400)
        for each in (small, large):
            each.kill()
            each.restart(10)
        report("anonymous memory per block, after a restart", large.memory() / count, "B", 400)
        report("anonymous memory per block, the peak so far", large.peak(), "B", 400)
        few, many = interleaved(small.lookup, large.lookup, rounds=1000)
        report(f"lookup of {CHAIN} keys among {small.count:,}", few * 1e3, "ms")
        report(f"lookup of {CHAIN} keys among {count:,}", many * 1e3, "ms")
        report("  their ratio", many / few, "x", 1.3)
        stress(large)
        report("anonymous memory per block, the peak of it all", large.peak(), "B", 400)


def stress(node: Node) -> None:
    with node.lag("a full garbage collection"):
        node.collect()
    with node.lag("a Watch snapshot"):
        node.snapshot()
    with node.lag("eviction of half the blocks"):
        node.put(node.count, node.count // 2)
    report("anonymous memory per block, after that", node.memory() / node.count, "B", 400)
    with node.lag("eviction for blocks of 64 MiB"):
        large = node.client.namespace("large", 64 << 20)
        large.put(keys := chain(0)[:3], bytes(3 << 26))
        check(large.demote(keys) == 3, "large blocks reach the disk")
    stored = node.client.status().tiers[2].blocks
    with node.lag("a purge of everything"):
        check(node.client.purge_tenant() >= stored, "the purge counts the blocks")
        check(not node.client.status().index_blocks, "the purge ends")


def arena(folder: Path) -> None:
    def start(ram: int) -> float:
        with Node(folder / "node", 10_000, 1, ram) as node:
            return timed(node.start)

    seconds: dict[int, list[float]] = {size: [] for size in (1, 4, 8, 16)}
    for _ in range(9):  # shuffled, so that no size always follows the same one
        for size in random.sample(list(seconds), len(seconds)):
            seconds[size].append(start(size << 30))
    for size, each in seconds.items():
        report(f"start until ready, {size} GiB of RAM", np.median(each), "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("compare", "fill", "restart", "arena"))
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--namespaces", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where fill leaves its blocks for restart")
    args = parser.parse_args()
    if args.what in ("fill", "restart") and not args.folder:
        parser.error(f"{args.what} needs --folder")
    with tempfile.TemporaryDirectory(prefix="tierd-", dir="/var/tmp") as temporary:
        folder = args.folder or Path(temporary)

        def node(blocks: int) -> Node:
            return Node(folder / str(blocks), blocks, args.namespaces)

        if args.what == "arena":
            arena(folder)
        elif args.what in (None, "compare"):
            compare(node, args.blocks)
        else:
            with node(args.blocks) as one:
                if args.what == "fill":
                    one.start()
                    one.put(0, one.count)
                else:
                    one.restart(None)
                report("anonymous memory per block, at its peak", one.peak(), "B", 400)
                report("anonymous memory per block", one.memory() / one.count, "B", 400)


if __name__ == "__main__":
    main()
