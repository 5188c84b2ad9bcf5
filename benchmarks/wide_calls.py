"""How long the event loop stalls under calls that name many namespaces, beside a fleet index.

Run it from the checkout's root: python -m benchmarks.wide_calls
It needs valkey-server, which scripts/install_tools.sh installs.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks.fleet import Bench
from benchmarks.scale import report
from benchmarks.watched import WORST, open_gauges
from tests.support.daemon import eventually
from tests.support.fleet import listed_blocks
from tierd.cli.measure.harness import check, new_keys, timed
from tierd.index.node import MAX_NAMESPACES
from tierd.v1 import wire

STORED = 1024  # in each namespace of a wide call
FEW = 12  # in each of the many namespaces


def run(bench: Bench) -> None:
    fleet, gauges = bench.fleet(), open_gauges(path := bench.folder / "gauges")
    daemon = fleet.node(
        "a",
        command=(sys.executable, "-m", "benchmarks.watched", str(path)),
        ram_size="3Gi",
        disk_size="3Gi",
        index_max_blocks=16_000_000,
    )
    client, keys = daemon.client(timeout=60), new_keys(wire.MAX_KEYS)

    def measure(what: str, work: Callable[[], object]) -> None:
        gauges[WORST] = 0
        seconds = timed(work)
        time.sleep(0.5)
        report(f"worst lag, {what} ({seconds:.1f} s)", gauges[WORST] * 1e3, "ms", 50)

    def fill(prefix: str, namespaces: int, count: int) -> list:
        filled = [client.namespace(f"{prefix}{number}", 1) for number in range(namespaces)]
        for blocks in filled:
            blocks.put(keys[:count], bytes(count))
        daemon.wait_until_written()
        return filled

    first, *also = fill("wide", wire.MAX_NAMESPACES_PER_CALL, STORED)
    eventually(lambda: not daemon.metric("fleet_backlog_blocks"), 60)
    for name in "lookup", "locate", "promote", "pin", "unpin", "demote":
        measure(name, partial(getattr(first, name), keys, also=also))
    check(first.lookup(keys, also=also).prefix == STORED, "the lookup hits")
    for kind in "holds", "uses", "dropped", "holds", "cleared":
        measure(f"report of {kind}", partial(first.report, kind, keys, also=also))
    measure("purge of them", client.purge_tenant)

    for what, purger in ("here", client), ("on another node", fleet.node("b").client()):
        fill("many", MAX_NAMESPACES, FEW)
        eventually(lambda: listed_blocks(fleet.index) == MAX_NAMESPACES * FEW, 120)
        measure(f"purge of {MAX_NAMESPACES:,} namespaces {what}", purger.purge_tenant)
        eventually(lambda: not client.status().index_blocks, 60)
    fill("many", MAX_NAMESPACES, FEW)
    measure("1,000 namespaces past the limit", partial(fill, "new", 1000, FEW))


if __name__ == "__main__":
    with Bench() as opened:
        run(opened)
