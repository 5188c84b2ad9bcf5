"""Eight client processes beside one, and a ninth's lookups while they move blocks.

Run it from the checkout's root: python -m benchmarks.clients
"""

import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import HEADER, MIB, Row, Transfers, check, new_keys, timed
from tierd_client import Client

CLIENTS, ROUNDS, SECONDS = 8, 5, 1.0
CALL_BYTES = 64 * MIB
CALLS_PER_CHAIN = 4  # so that one client's data does not fit in the processor's cache either
LOOKUP_KEYS, LOOKUP_PAUSE = 512, 0.002
CASES = [(op, size) for size in (2 * MIB, 64 << 10) for op in ("get", "put")]


def engine(address: str, orders: Connection) -> None:
    data = Transfers(Client(address, timeout=60), CALL_BYTES * CALLS_PER_CHAIN)
    while True:
        op, block_bytes, start = orders.recv()
        count = CALL_BYTES // block_bytes
        if op == "prepare":
            data.put(block_bytes, count)
        elif op == "verify":
            data.get(count)
        else:
            orders.send(_move(data, op, count, start))
            continue
        orders.send(None)


def _move(data: Transfers, op: str, count: int, start: float) -> tuple[int, float]:
    """The bytes that it moved, and when its last call ended."""
    source, target = (each.reshape(CALLS_PER_CHAIN, -1) for each in (data.source, data.target))
    calls = 0
    time.sleep(max(0, start - time.monotonic()))
    while time.monotonic() < start + SECONDS:
        part = calls % CALLS_PER_CHAIN
        if op == "put":
            fresh = np.random.default_rng().bytes(32 * count)
            data.blocks.put(np.frombuffer(fresh, "V32").tolist(), source[part])
        else:
            keys = data.keys[part * count : (part + 1) * count]
            check(data.blocks.get(keys, target[part]) == count, "every block hits")
        calls += 1
    return calls * CALL_BYTES, time.monotonic()


class Node:
    def __init__(self, address: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.engines = []
        for _ in range(CLIENTS):
            ours, theirs = context.Pipe()
            context.Process(target=engine, args=(address, theirs), daemon=True).start()
            theirs.close()
            self.engines.append(ours)
        self.client = Client(address, timeout=60)
        self._blocks, self._keys = self.client.namespace("lookups", 1), new_keys(LOOKUP_KEYS)
        self._blocks.put(self._keys, bytes(LOOKUP_KEYS))
        self._blocks.pin(self._keys)

    def all_do(self, op: str, block_bytes: int) -> None:
        for each in self.engines:
            each.send((op, block_bytes, 0))
        for each in self.engines:
            each.recv()

    def load(self, op: str, block_bytes: int, clients: int, lookups: list[float]) -> float:
        """GB/s in all. The seconds of each lookup meanwhile are added to `lookups`."""
        start = time.monotonic() + 0.05
        for each in self.engines[:clients]:
            each.send((op, block_bytes, start))
        time.sleep(0.05)
        while time.monotonic() < start + SECONDS:
            lookups.append(timed(self._lookup))
            time.sleep(LOOKUP_PAUSE)
        moved, ends = zip(*(each.recv() for each in self.engines[:clients]))
        return sum(moved) / (max(ends) - start) / 1e9

    def _lookup(self) -> None:
        check(self._blocks.lookup(self._keys).prefix == LOOKUP_KEYS, "the lookup hits")


def measure(node: Node, op: str, block_bytes: int) -> list[Row]:
    if op == "get":
        node.all_do("prepare", block_bytes)
    node.load(op, block_bytes, CLIENTS, [])
    beside_one, beside_all = list[float](), list[float]()
    speeds = [
        (node.load(op, block_bytes, 1, beside_one), node.load(op, block_bytes, CLIENTS, beside_all))
        for _ in range(ROUNDS)
    ]
    if op == "get":
        node.all_do("verify", block_bytes)
    else:
        node.client.namespace("bench", block_bytes).purge()
    one, many = map(statistics.median, zip(*speeds))
    p99, what = np.percentile(beside_all, 99) * 1e3, f"{op}, {block_bytes >> 10} KiB blocks"
    return [
        Row(f"{what}, {CLIENTS} clients", many, "one client", one, "GB/s", many / one, 0.95),
        Row(f"  p99 of {len(beside_all)} lookups", p99, "target", 10, "ms", p99 / 10, at_most=1),
    ]


if __name__ == "__main__":
    print(HEADER)
    with ChildDaemon(3 << 30) as daemon:
        node = Node(daemon.address)
        for case in CASES:
            for row in measure(node, *case):
                print(row.line(), flush=True)
