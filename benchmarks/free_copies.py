"""How many GB a second of CPU can feed to GPUs, in the daemon and in the client.

The GPU is a stand-in whose copies are free, and the client has no kernels to launch, so the bytes
cannot be checked. Puts go into empty RAM, and into full RAM. The slots are those of `PagedCache`.

Run it from the checkout's root: python -m benchmarks.free_copies
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path

from tests.support.daemon import Daemon, eventually
from tests.support.free_copies import FreeDriver
from tierd.cli.measure.harness import HEADER, MIB, ROUNDS, Row, check, new_keys
from tierd_client._transport.cuda import GpuWindows, slot_layout
from tierd_client._transport.pipeline import Pipeline

CHAIN_BYTES, RAM_BYTES = 4 << 30, 5 << 30
TARGETS = {2 * MIB: 400, 64 << 10: 50}


def cpu_seconds(daemon: Daemon) -> float:
    threads = daemon.proc("task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def cost(daemon: Daemon, start: Callable[[], Future[int]], count: int) -> tuple[float, float]:
    """The CPU seconds of the daemon and of this process, over all their threads."""
    before, own = cpu_seconds(daemon), time.process_time()
    check(start().result() == count, "every block moves")
    own = time.process_time() - own
    return cpu_seconds(daemon) - before, own


def measure(daemon: Daemon, block_bytes: int) -> Iterator[Row]:
    blocks, count = daemon.client().namespace("bench", block_bytes), CHAIN_BYTES // block_bytes
    size, slots = slot_layout(block_bytes, None)
    windows = GpuWindows(blocks.connection, 0, "ipc", size, slots)
    costs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    with closing(Pipeline(blocks.connection, windows.open, size, slots, True)) as pipeline:

        def start(move: Callable[..., Future[int]], keys: list[bytes]) -> Future[int]:
            return move(blocks.batch(keys, None, None), lambda *_: None)

        for _ in range(2 + ROUNDS):
            blocks.purge()
            eventually(lambda: not daemon.metric("index_blocks"))
            for op in ("put", "fill RAM", "put that evicts"):
                keys = new_keys(count)
                costs[op].append(cost(daemon, partial(start, pipeline.store, keys), count))
            costs["get"].append(cost(daemon, partial(start, pipeline.load, keys), count))
            eventually(lambda: daemon.metric("page_locked_bytes") == RAM_BYTES, 60)
    eventually(lambda: not any(daemon.folder.glob("gpu-*")))
    del costs["fill RAM"]
    for op, rounds in costs.items():
        for who, seconds in zip(("daemon", "client"), zip(*rounds[2:])):
            speed, target = CHAIN_BYTES / statistics.median(seconds) / 1e9, TARGETS[block_bytes]
            path = f"{op}, {block_bytes >> 10} KiB, {who}"
            yield Row(path, speed, "target", target, "GB/s", speed / target, 1)


def main() -> None:
    print(HEADER)
    with tempfile.TemporaryDirectory(prefix="tierd-", dir="/var/tmp") as folder:
        sys.modules["cuda.bindings.driver"] = FreeDriver(folder, "engine")
        command = (sys.executable, "-m", "tests.support.free_copies")
        for block_bytes in TARGETS:
            daemon = Daemon(Path(folder), command, {"STAND_IN_FOLDER": folder})
            with closing(daemon.start(ram_size=f"{RAM_BYTES}B")):
                eventually(lambda: daemon.resident_bytes() > RAM_BYTES, 120)  # noqa: B023
                time.sleep(1)  # for the last of the arena's pages
                for row in measure(daemon, block_bytes):
                    print(row.line(), flush=True)


if __name__ == "__main__":
    main()
