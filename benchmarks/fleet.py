"""The fleet: reads from a peer, what the index costs a node, and what a node costs the index.

Run it from the checkout's root: python -m benchmarks.fleet [fetch] [beside] [locate] [size]
It needs valkey-server, which scripts/install_tools.sh installs.
"""

import multiprocessing
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from tests.support.daemon import Daemon, eventually
from tests.support.fleet import Fleet
from tests.support.valkey import Valkey, make_certificate
from tierd.cli.measure.harness import MIB, Transfers, check, interleaved, new_keys, speed, timed
from tierd.tiers.ram.tier import Arena

SIZE, BLOCK, SMALL = 512 * MIB, 2 * MIB, 64 << 10


class Bench(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))

    def daemon(self, started: bool = True, kind: type = Daemon, **settings: object) -> Daemon:
        daemon = kind(Path(tempfile.mkdtemp(dir=self.folder)), **settings)
        self.enter_context(closing(daemon))
        return daemon.start() if started else daemon

    def fleet(self) -> Fleet:
        self.callback((index := Valkey(Path(tempfile.mkdtemp(dir=self.folder)))).kill)
        return Fleet(self.daemon, index, self.folder)


def _send(listener: socket.socket) -> None:
    (memory := Arena(SIZE)).fault(0, SIZE)
    connection, _ = listener.accept()
    while connection.recv(1):
        connection.sendall(memory.view)


def fetch(bench: Bench) -> Iterator[str]:
    listener = bench.enter_context(socket.create_server(("127.0.0.1", 0)))
    (sender := multiprocessing.Process(target=_send, args=(listener,))).start()
    bench.callback(sender.kill)
    plain, memory = socket.create_connection(listener.getsockname()), Arena(SIZE).view

    def receive() -> None:
        plain.send(b"?")
        for at in range(0, SIZE, BLOCK):
            check(plain.recv_into(memory[at:], BLOCK, socket.MSG_WAITALL) == BLOCK, "recv_into")

    cert, key = make_certificate(bench.folder)
    for tls in {}, {"cluster_tls_cert_file": cert, "cluster_tls_key_file": key}:
        fleet = bench.fleet()
        there, here = (fleet.node(name, ram_size="640Mi", **tls).client() for name in "ab")
        data = Transfers(here, SIZE)

        def trial(how: str, block: int, there=there, here=here, data=data) -> float:
            here.purge_tenant()
            data.blocks, data.keys = here.namespace("bench", block), new_keys(SIZE // block)
            there.namespace("bench", block).put(data.keys, data.source)
            eventually(lambda: data.blocks.lookup(data.keys).prefix == len(data.keys))
            time.sleep(0.3)
            if how == "get":
                return data.get(len(data.keys))
            seconds = timed(lambda: check(data.blocks.promote(data.keys) == len(data.keys), how))
            data.get(len(data.keys))
            return seconds

        cases = [("get", BLOCK)] if tls else [("promote", BLOCK), ("get", BLOCK), ("get", SMALL)]
        trials = [partial(trial, *case) for case in cases]
        base, *times = interleaved(partial(timed, receive), *trials, rounds=5)
        for (how, block), seconds in zip(cases, times):
            name = f"{how} from a peer, {block >> 10} KiB" + ", TLS" * bool(tls)
            target = (0.4 if tls else 0.6) if block == BLOCK else None
            yield speed(name, seconds, "plain socket, recv_into", base, SIZE, target).line()


def beside(bench: Bench) -> Iterator[str]:
    """RAM is full, so every put also evicts, and both are news for the index."""
    live, frozen = bench.fleet(), bench.fleet()
    nodes = [
        bench.daemon(ram_size="640Mi"),
        *(f.node("a", ram_size="640Mi") for f in (live, frozen)),
    ]
    bench.enter_context(frozen.index.frozen())
    clients = [Transfers(node.client(), SIZE) for node in nodes]

    def settle() -> None:
        """So that one node's writes to the index do not slow the next trial."""
        eventually(lambda: not nodes[1].metric("fleet_backlog_blocks"))

    def put(data: Transfers, block: int, per_call: int) -> float:
        seconds = sum(data.put(block, per_call) for _ in range(4)) / 4
        settle()
        return seconds

    def get(data: Transfers, block: int, per_call: int) -> float:
        data.client.namespace("bench", block).put(data.keys, data.source)
        settle()
        return min(data.get(per_call) for _ in range(2))

    for block, per_call in (BLOCK, 32), (SMALL, 512):
        for work in put, get:
            base, *times = interleaved(*(partial(work, d, block, per_call) for d in clients))
            for state, seconds in zip(("on", "frozen"), times):
                name = f"{work.__name__} {block >> 10} KiB, index {state}"
                yield speed(name, seconds, "no index", base, SIZE, 0.9 * (block == BLOCK)).line()


def locate(bench: Bench) -> Iterator[str]:
    fleet = bench.fleet()
    there, here = (fleet.node(name).client().namespace("bench", 4096) for name in "ab")
    delays = []
    for _ in range(30):
        time.sleep(np.random.random() / 5)
        there.put(keys := new_keys(512), bytes(512 * 4096))
        delays.append(timed(partial(eventually, lambda k=keys: here.locate(k[-1:]))))
    yield f"a put shows elsewhere in {statistics.median(delays):.2f} s, {max(delays):.2f} at most"
    for name, call, asked in (
        ("locate of 512 keys on another node", here.locate, keys),
        ("lookup of those", here.lookup, keys),
        ("lookup of 512 keys that no node has", here.lookup, new_keys(512)),
    ):
        seconds = statistics.median(timed(partial(call, asked)) for _ in range(200))
        yield f"{name}: {seconds * 1e3:.1f} ms"


def size(bench: Bench) -> Iterator[str]:
    count, fleet = 200_000, bench.fleet()
    client, keys = fleet.index.client, new_keys(count)
    nodes = [fleet.node(name, ram_size="1Gi") for name in "ab"]

    def cost() -> np.ndarray:
        info = client.info()
        return np.array([info["used_memory"], info["used_cpu_user"] + info["used_cpu_sys"]])

    for node, what in zip(nodes, ("a block's first holder", "each further holder")):
        before = cost()
        node.client().namespace("bench", 16).put(keys, bytes(16 * count))
        eventually(lambda n=node: not n.metric("fleet_backlog_blocks"), 60)
        time.sleep(2)
        memory, seconds = (cost() - before) / count
        yield f"{what}: {memory:.0f} bytes, {seconds * 1e6:.1f} us of the server's processor"
    for node in nodes:
        node.kill()
    client.flushall()

    def load(work: Callable[[], object]) -> float:
        """The share of a server's core, while `work` is done four times a second."""
        before, start = cost(), time.monotonic()
        for _ in range(60):
            work()
            time.sleep(0.25)
        return float((cost() - before)[1] / (time.monotonic() - start))

    alone, node = load(lambda: None), fleet.node("c", ram_size="8Mi", disk_size="32Mi")
    yield f"an idle node: {load(lambda: None) - alone:.2%} of a server's core"
    blocks = node.client().namespace("bench", SMALL)

    def request() -> None:
        blocks.lookup(keys := new_keys(25))
        blocks.put(keys, bytes(25 * SMALL))

    load(request)  # until the disk is full
    writes = node.metric("fleet_writes_total")
    yield f"a node that misses and stores 100 blocks a second: {load(request) - alone:.2%}"
    writes = (node.metric("fleet_writes_total") - writes) / (60 * 25)
    yield f"writes for each block that passes through RAM and disk: {writes:.1f}"


if __name__ == "__main__":
    parts = {each.__name__: each for each in (fetch, beside, locate, size)}
    if not parts.keys() >= set(sys.argv[1:]):
        raise SystemExit(__doc__)
    for part in sys.argv[1:] or parts:
        with Bench() as stack:
            for line in parts[part](stack):
                print(line, flush=True)
