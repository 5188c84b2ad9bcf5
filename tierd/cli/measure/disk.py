"""The disk tier, beside plain O_DIRECT reads."""

import argparse
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.rows import Row, check, interleaved, speed, timed
from tierd.cli.measure.transfers import MIB, Transfers
from tierd.tiers.ram import Arena
from tierd_client import Client

_BLOCK = 2 * MIB
_THREADS = 4
_PLAIN = "O_DIRECT, 4 threads"


def reads(args: argparse.Namespace) -> Iterator[Row]:
    with (
        ChildDaemon(args.size * 5 // 4, 2 * args.size, args.folder) as daemon,
        Client(daemon.address, timeout=60) as client,
        ThreadPoolExecutor(_THREADS) as threads,
        open(
            os.open(daemon.folder / "plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT), "rb", 0
        ) as file,
    ):
        data, memory = Transfers(client, args.size), Arena(args.size).view  # as the daemon's
        data.put(_BLOCK, 32)
        memory[:] = data.source.data
        for at in range(0, args.size, _BLOCK):
            os.pwrite(file.fileno(), memory[at : at + _BLOCK], at)
        os.fdatasync(file.fileno())

        def read_share(thread: int) -> None:
            for at in range(thread * _BLOCK, args.size, _THREADS * _BLOCK):
                check(os.preadv(file.fileno(), [memory[at : at + _BLOCK]], at) == _BLOCK, "read")

        def get(per_call: int) -> float:
            check(data.blocks.demote(data.keys) == len(data.keys), "demote")
            return data.get(per_call)

        def plain() -> float:
            return timed(lambda: list(threads.map(read_share, range(_THREADS))))

        whole, split, base = interleaved(lambda: get(len(data.keys)), lambda: get(32), plain)
        yield speed("get from disk, 2 MiB blocks, one call", whole, _PLAIN, base, args.size, 0.7)
        yield speed("get from disk, 32 x 2 MiB", split, _PLAIN, base, args.size, 0.8)
