"""The shared tier on file://: its reads, and what it costs the puts beside it.

Run it from the checkout's root: python -m benchmarks.shared_tier
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from tests.support.faulty import FaultyDaemon
from tierd.cli.child import ChildDaemon
from tierd.cli.measure.rows import Row, check, interleaved, new_keys, sooner, speed, timed
from tierd.cli.measure.transfers import MIB, Transfers
from tierd.tiers.ram import Arena
from tierd_client import Client

SIZE, BLOCK, PUT_BLOCKS, PUTS = 1 << 30, 2 * MIB, 16, 16


def reads(folder: Path) -> list[Row]:
    flags = "--shared-url", (folder / "volume").as_uri(), "--shared-size", "2Gi"
    with (
        ChildDaemon(SIZE * 5 // 4, 0, folder, *flags) as daemon,
        Client(daemon.address, timeout=60) as client,
    ):
        data, memory = Transfers(client, SIZE), Arena(SIZE).view
        data.put(BLOCK, 32)
        daemon.wait_until_written()
        files = list(enumerate(folder.glob("volume/blocks/*/*")))

        def read(number: int, path: Path) -> None:
            with path.open("rb", 0) as file:
                check(file.readinto(memory[number * BLOCK :][:BLOCK]) == BLOCK, "read")

        def forget(cold: bool) -> None:
            for _, path in files if cold else ():
                with path.open("rb", 0) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def plain(cold: bool) -> float:
            forget(cold)
            with ThreadPoolExecutor(4) as threads:
                return timed(lambda: list(threads.map(read, *zip(*files))))

        def get(cold: bool) -> float:
            check(data.blocks.demote(data.keys) == len(files), "demote")
            forget(cold)
            return data.get(len(files))

        rows = []
        for cold, name in ((True, "from the volume"), (False, "from the page cache")):
            seconds, base = interleaved(partial(get, cold), partial(plain, cold), rounds=3)
            rows.append(
                speed(
                    f"get {name}",
                    seconds,
                    "plain reads, 4 threads",
                    base,
                    SIZE,
                    0.5 if cold else None,
                )
            )
        return rows


def puts(folder: Path) -> list[Row]:
    """The hung mount is the tests' stand-in, and all three daemons run on it alike."""
    with ExitStack() as stack:
        nodes = []
        for name in ("none", "healthy", "hung"):
            (folder / name).mkdir()
            shared = {"shared_url": (folder / name / "volume").as_uri(), "shared_size": "2Gi"}
            daemon = FaultyDaemon(
                folder / name,
                ram_size="256Mi",
                disk_size="2Gi",
                **(shared if name != "none" else {}),
            )
            nodes.append(stack.enter_context(closing(daemon)).start())
        nodes[2].set_fault("hung_mount")
        clients = [Transfers(node.client(), PUT_BLOCKS * BLOCK) for node in nodes]

        def put(data: Transfers) -> float:
            blocks = data.client.namespace("bench", BLOCK)
            return timed(partial(blocks.put, new_keys(PUT_BLOCKS), data.source))

        def flood() -> None:
            for _ in range(2 * PUTS):
                put(clients[0])
            nodes[0].wait_until_written()

        each = min(timed(flood) for _ in range(2)) / (2 * PUTS)
        print(f"the disk takes {PUT_BLOCKS * BLOCK / each / 1e9:.2f} GB/s; puts offer a quarter")

        def paced(data: Transfers) -> float:
            seconds = []
            for _ in range(PUTS):
                seconds.append(put(data))
                time.sleep(max(0, 4 * each - seconds[-1]))
            nodes[1].wait_until_written()
            return statistics.median(seconds)

        base, *beside = interleaved(*(partial(paced, data) for data in clients), rounds=5)
        return [
            sooner(f"put, shared tier {name}", seconds, "disk tier alone", base, None)._replace(
                ratio=seconds / base, at_most=1.1
            )
            for name, seconds in zip(("healthy", "hung"), beside)
        ]


if __name__ == "__main__":
    for measure in (reads, puts):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
            for row in measure(Path(temporary)):
                print(row.line(), flush=True)
