"""A daemon with a key beside one without, and how fast a drive is wiped and gets a new key.

Run it from the checkout's root: python -m benchmarks.encryption
"""

import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import HEADER, MIB, Row, Transfers, check, interleaved, speed, timed

SIZE, BLOCK, ROUNDS = 1 << 30, 2 * MIB, 11
CLEAR = "clear text"


def key_flags(folder: Path, name: str, flag: str = "--encryption-key-file") -> tuple[str, str]:
    if not (path := folder / name).exists():
        path.write_bytes(secrets.token_bytes(32))
    return flag, str(path)


def rows(folder: Path, shared: bool) -> Iterator[Row]:
    """RAM has room for all of a put to wait for the disk, so no put is held up by that alone."""
    where = "the volume" if shared else "disk"
    with ExitStack() as stack:
        nodes = []
        for name, flags in ("keyed", key_flags(folder, "key")), ("clear", ()):
            if shared:
                flags += ("--shared-url", (folder / name).as_uri(), "--shared-size", "4Gi")
            daemon = ChildDaemon(SIZE * 9 // 4, 0 if shared else 3 * SIZE, folder, *flags)
            client = stack.enter_context(stack.enter_context(daemon).client())
            nodes.append((daemon, Transfers(client, SIZE)))

        def put(daemon: ChildDaemon, data: Transfers, block: int) -> float:
            seconds = data.put(block, 64 * MIB // block)
            daemon.wait_until_written()
            return seconds

        def write(daemon: ChildDaemon, data: Transfers) -> float:
            return timed(partial(put, daemon, data, BLOCK))

        def get(_: ChildDaemon, data: Transfers, per_call: int) -> float:
            check(data.blocks.demote(data.keys) == len(data.keys), "demote")
            return data.get(per_call)

        def row(name: str, target: float | None, trial: partial[float]) -> Row:
            keyed, clear = interleaved(*(partial(trial, *each) for each in nodes), rounds=ROUNDS)
            return speed(name, keyed, CLEAR, clear, SIZE, target and (None if shared else target))

        yield row(f"put, 2 MiB, while writes to {where} follow", 0.9, partial(put, block=BLOCK))
        yield row(f"put, 2 MiB, until it is on {where}", None, partial(write))
        yield row(f"get from {where}, 2 MiB, one call", 0.75, partial(get, per_call=SIZE // BLOCK))
        if not shared:
            yield row("get from disk, 32 x 2 MiB", 0.75, partial(get, per_call=32))
            for each in nodes:
                put(*each, 64 << 10)
            yield row("get from disk, 512 x 64 KiB", None, partial(get, per_call=512))


def upkeep(folder: Path) -> Iterator[str]:
    def wait_for(field: str) -> None:
        while getattr(client.status().tiers[2], field):
            time.sleep(0.02)

    with ChildDaemon(SIZE, 5 * SIZE, folder) as daemon, daemon.client() as client:
        data = Transfers(client, SIZE)
        for _ in range(4):
            data.put(BLOCK, 32)
            daemon.wait_until_written()
        daemon.kill()
        daemon.start(*key_flags(folder, "key"), "--ram-refill", "off")
        seconds = timed(partial(wait_for, "old_blocks"))
        yield f"rewriting under a new key: {4 * SIZE / seconds / 1e9:.2f} GB/s"
        wait_for("unwiped_bytes")
        check(data.blocks.lookup(data.keys).prefix == len(data.keys), "every block is kept")
        data.blocks.purge()
        yield f"wiping 4 GiB after a purge: {timed(partial(wait_for, 'unwiped_bytes')):.1f} s"


if __name__ == "__main__":
    print(HEADER)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        for on_volume in (False, True):
            for each in rows(Path(temporary), on_volume):
                print(each.line(), flush=True)
        print(*upkeep(Path(temporary)), sep="\n")
