"""One tenant's gets, alone and beside another tenant's flood of puts.

Run it from the checkout's root: python -m benchmarks.tenants
"""

import json
import multiprocessing
import tempfile
import time
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import MIB, Transfers, check, new_keys, sooner, timed
from tierd_client import Client

BLOCK, GETS, ROUNDS = 2 * MIB, 200, 4


def flood(address: str, flooding: Event, started: Event) -> None:
    data = Transfers(Client(address, tenant="flood", token="flood", timeout=60), 64 * MIB)
    blocks = data.client.namespace("bench", BLOCK)
    while flooding.wait():
        blocks.put(new_keys(32), data.source)
        started.set()


def measure(folder: Path, disk: int) -> None:
    for name in ("flood", "quiet"):
        (folder / name).write_text(name)
    tenants = json.dumps({name: {"token_file": str(folder / name)} for name in ("flood", "quiet")})
    context = multiprocessing.get_context("spawn")
    flooding, started = context.Event(), context.Event()
    with ChildDaemon(1 << 30, disk, folder, "--tenants", tenants) as daemon:
        flooder = context.Process(
            target=flood, args=(daemon.address, flooding, started), daemon=True
        )
        flooder.start()
        data = Transfers(
            Client(daemon.address, tenant="quiet", token="quiet", timeout=60), 32 * BLOCK
        )
        data.put(BLOCK, 32)

        def gets(count: int) -> list[float]:
            get = partial(data.blocks.get, data.keys[:count], data.target)
            return [timed(lambda: check(get() == count, "get")) for _ in range(GETS)]

        for count in (4, 32):
            alone, beside = [], []
            for _ in range(ROUNDS):
                alone += gets(count)
                started.clear()
                flooding.set()
                check(started.wait(60), "the flood starts")
                beside += gets(count)
                flooding.clear()
                time.sleep(1)  # for its last writes
            data.get(32)
            p99, base = np.percentile(beside, 99), np.percentile(alone, 99)
            row = sooner(
                f"p99 of get, {count} x 2 MiB, {'with' if disk else 'no'} disk",
                p99,
                "with no flood",
                base,
                None,
            )
            print(row._replace(ratio=p99 / base, at_most=3).line(), flush=True)
        flooder.kill()


if __name__ == "__main__":
    for disk in (0, 4 << 30):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
            measure(Path(temporary), disk)
