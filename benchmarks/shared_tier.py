"""The shared tier: reads from file://, what it costs the puts beside it, and valkey:// and s3://.

Run it from the checkout's root: python -m benchmarks.shared_tier [reads] [puts] [valkey] [s3]
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from tests.support.daemon import Daemon
from tests.support.faulty import FaultyDaemon
from tests.support.s3 import ENVIRONMENT, S3
from tests.support.valkey import Valkey
from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import (
    MIB,
    Row,
    Transfers,
    check,
    interleaved,
    new_keys,
    sooner,
    speed,
    timed,
)
from tierd.tiers.ram.tier import Arena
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


def valkey(folder: Path) -> list[Row]:
    server = Valkey(folder / "server")
    try:
        return on_server(folder, server.url, server.client.set, server.client.get)
    finally:
        server.kill()


def s3(folder: Path) -> list[Row]:
    (folder / "server").mkdir()
    server = S3(folder / "server")
    try:
        return on_server(folder, server.start().new_url(), server.write, server.read)
    finally:
        server.kill()


def on_server(
    folder: Path, url: str, write: Callable[[str, bytes], object], read: Callable[[str], bytes]
) -> list[Row]:
    """The baseline is the server's usual Python client. The store is full, so each write evicts."""
    size, scheme = 256 * MIB, url.partition(":")[0]
    settings = {"shared_url": url, "shared_size": "1100Mi", "shared_lookup_timeout": "5s"}
    with closing(Daemon(folder, env=ENVIRONMENT, ram_size="2Gi", **settings)) as daemon:
        data = Transfers(daemon.start().client(timeout=60), size)
        plain = {f"plain-{at}": data.source[at:][:BLOCK].tobytes() for at in range(0, size, BLOCK)}

        def store(block: int = BLOCK) -> float:
            seconds = data.put(block, 32)
            return seconds + timed(lambda: check(data.blocks.demote(data.keys) > 0, "demote"))

        def on_threads(call: Callable[..., object], *arguments: object) -> float:
            with ThreadPoolExecutor(4) as threads:
                return timed(lambda: all(threads.map(call, *arguments)))

        for _ in range(3):
            store()
        stored, written, got, fetched = interleaved(
            store,
            partial(on_threads, write, plain, plain.values()),
            partial(data.get, 32),
            partial(on_threads, read, plain),
            rounds=3,
        )
        absent = [timed(partial(data.blocks.lookup, new_keys(512))) for _ in range(5)]
        print(f"{scheme}: a lookup of 512 absent keys takes {sorted(absent)[2] * 1e3:.0f} ms")
        rows = [
            speed(f"put and demote, {scheme}", stored, "plain, 4 threads", written, size, None),
            speed(f"get, {scheme}", got, "plain, 4 threads", fetched, size, None),
        ]
        for block in (BLOCK, size):
            with probing(daemon) as waits:
                store(block)
                data.get(32)
            row = sooner(f"slowest answer, {block >> 20} MiB blocks", max(waits), "limit", 0.05, 1)
            rows.append(row)
        return rows


@contextmanager
def probing(daemon: Daemon) -> Iterator[list[float]]:
    """How long lookups of a block in RAM take meanwhile, which bounds the event loop's stalls."""
    blocks, keys = daemon.client().namespace("probe", 8), new_keys(1)
    blocks.put(keys, bytes(8))
    blocks.pin(keys)
    waits, done = [], threading.Event()

    def probe() -> None:
        while not done.wait(0.002):
            waits.append(timed(partial(blocks.lookup, keys)))

    with ThreadPoolExecutor(1) as thread:
        probes = thread.submit(probe)
        try:
            yield waits
        finally:
            done.set()
        probes.result()


if __name__ == "__main__":
    measures = {each.__name__: each for each in (reads, puts, valkey, s3)}
    for measure in [measures[name] for name in sys.argv[1:] or measures]:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
            for row in measure(Path(temporary)):
                print(row.line(), flush=True)
