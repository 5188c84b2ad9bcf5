"""The daemon's own memory."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.rows import Row, check, new_keys
from tierd.cli.measure.transfers import MIB
from tierd_client import Client

_ARENA = 64 * MIB
_CHAIN = 512


def overhead(args: argparse.Namespace) -> Iterator[Row]:
    count = args.size // 4096
    with (
        ChildDaemon(_ARENA, 2 * args.size, args.folder) as daemon,
        Client(daemon.address, timeout=60) as client,
    ):
        empty = (_resident(daemon, "VmRSS") - _ARENA) / MIB
        yield Row(
            "empty daemon, beyond its arena", empty, "limit", 150, "MiB", empty / 150, at_most=1
        )
        before, blocks = _resident(daemon, "RssAnon"), client.namespace("bench", 1)
        for _ in range(count // _CHAIN):
            blocks.put(keys := new_keys(_CHAIN), bytes(_CHAIN))
        blocks.demote(keys)
        check(client.status().index_blocks == count, "every block is indexed")
        each = (_resident(daemon, "RssAnon") - before) / count
        yield Row(
            f"index of {count:,} blocks, per block", each, "limit", 400, "B", each / 400, at_most=1
        )


def _resident(daemon: ChildDaemon, field: str) -> int:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) << 10
