"""Measures what needs no GPU: RAM beside memcpy, disk beside O_DIRECT, and memory use."""

import os
import random
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import (
    MIB,
    Row,
    Setup,
    Transfers,
    Trial,
    check,
    interleaved,
    new_keys,
    sooner,
    speed,
    timed,
)
from tierd.cli.measure.memcpy import NAME as TUNED_MEMCPY
from tierd.cli.measure.memcpy import tuned_memcpy
from tierd.tiers.ram.tier import Arena

MEMCPY = "memcpy, 1 thread"
_LAYERS = 32
# Each kind of call has a name, a block size, a number of blocks, and targets for its put and get.
_CALLS = (("32 x 2 MiB", 2 * MIB, 32, (1.0, 1.0)), ("512 x 64 KiB", 64 << 10, 512, (None, 0.7)))
_CHURN_SIZES = (4096, 20_000, 64 << 10, 300_000, MIB, 2 * MIB, 5 * MIB)
_DISK_BLOCK = 2 * MIB
_DISK_THREADS = 4
_O_DIRECT = "O_DIRECT, 4 threads"
_ARENA = 64 * MIB
_CHAIN = 512


def ram(setup: Setup) -> Iterator[Row]:
    capacity = setup.size * 5 // 4
    with (
        ChildDaemon(capacity) as daemon,
        daemon.client() as client,
        tuned_memcpy(setup.size) as tuned,
    ):
        data, baselines = Transfers(client, setup.size), (tuned, _memcpy(setup.size))
        yield from _window_rows(data, baselines, "")
        yield _lookups(data)
        yield _churn(data, capacity)
        yield from _window_rows(data, baselines, ", after churn")


def paged(setup: Setup) -> Iterator[Row]:
    import torch

    from tierd_client.torch import PagedCache

    capacity = setup.size * 5 // 4
    with ChildDaemon(capacity) as daemon, daemon.client() as client:
        data, memcpy = Transfers(client, setup.size), _memcpy(setup.size)
        count = setup.size // (2 * MIB)
        layers = [torch.zeros((count, 2, 16, 8, 128), dtype=torch.bfloat16) for _ in range(_LAYERS)]
        cache = PagedCache(client.namespace("bench", 2 * MIB), layers)
        expected = data.source.view(np.uint64).reshape(count, _LAYERS, -1)

        def load() -> float:
            ids = random.sample(range(count), count)
            seconds = timed(
                lambda: check(cache.load(data.keys, ids).result() == count, "every block hits")
            )
            for number, layer in enumerate(layers):
                loaded = layer.view(torch.uint8).numpy().reshape(count, -1).view(np.uint64)
                check(np.array_equal(loaded[ids], expected[:, number]), "PagedCache.load")
            return seconds

        for when in ("", ", after churn"):
            if when:
                _churn(data, capacity)
            data.put(2 * MIB, 32)
            seconds, base = interleaved(load, memcpy)
            name = f"PagedCache.load, 32 layers, 2 MiB{when}"
            yield speed(name, seconds, MEMCPY, base, setup.size, 0.6)


def _memcpy(size: int) -> Trial:
    source = np.random.SFC64().random_raw(size // 8).view(np.uint8).reshape(-1, 2 * MIB)
    target = np.ones_like(source)

    def copy() -> None:
        for to, piece in zip(target, source):
            np.copyto(to, piece)

    return lambda: timed(copy)


def _window_rows(data: Transfers, baselines: tuple[Trial, Trial], when: str) -> Iterator[Row]:
    """Compares each path with the most that the daemon's threads can copy, and a plain memcpy."""
    for name, size, count, targets in _CALLS:
        put, get = partial(data.put, size, count), partial(data.get, count)
        *seconds, tuned, plain = interleaved(put, get, *baselines)
        for op, took, target in zip(("put", "get"), seconds, targets):
            yield speed(f"{op}, {name}{when}", took, TUNED_MEMCPY, tuned, data.size, None)
            yield speed(f"{op}, {name}{when}", took, MEMCPY, plain, data.size, target)


def _lookups(data: Transfers) -> Row:
    def lookup(count: int) -> Trial:
        keys = data.keys[:count]
        return lambda: timed(lambda: check(data.blocks.lookup(keys).prefix == count, "lookup"))

    many, one = interleaved(lookup(512), lookup(1), rounds=500)
    row = sooner("lookup, 512 keys", many, "lookup, 1 key", one, None)
    return row._replace(ratio=many / one, at_most=3)


def _churn(data: Transfers, capacity: int) -> Row:
    """Fills RAM ten times over with short chains. Random gets of heads scatter the holes."""
    chance, chains, written = random.Random(0), [], 0
    while written < 10 * capacity:
        blocks = data.client.namespace("churn", size := chance.choice(_CHURN_SIZES))
        keys = new_keys(chance.randint(1, min(64, 16 * MIB // size)))
        written += blocks.put(keys, data.source[: len(keys) * size]) * size
        chains.append((blocks, keys))
        blocks, keys = chance.choice(chains[-400:])
        blocks.get(keys[: chance.randint(1, len(keys))], data.target)
    used, room = data.client.status().tiers[1].used_bytes / MIB, capacity / MIB
    return Row("RAM holding blocks after churn", used, "ram.size", room, "MiB", used / room, 0.9)


def disk(setup: Setup) -> Iterator[Row]:
    flags = os.O_RDWR | os.O_CREAT | os.O_DIRECT
    with (
        ChildDaemon(setup.size * 5 // 4, 2 * setup.size, setup.folder) as daemon,
        daemon.client() as client,
        ThreadPoolExecutor(_DISK_THREADS) as threads,
        open(os.open(daemon.folder / "plain", flags), "rb", 0) as file,
    ):
        # Plain reads go into the same kind of memory as the daemon's do.
        data, buffer = Transfers(client, setup.size), Arena(setup.size).view
        data.put(_DISK_BLOCK, 32)
        buffer[:] = data.source.data
        for at in range(0, setup.size, _DISK_BLOCK):
            os.pwrite(file.fileno(), buffer[at : at + _DISK_BLOCK], at)
        os.fdatasync(file.fileno())

        def read_share(thread: int) -> None:
            for at in range(thread * _DISK_BLOCK, setup.size, _DISK_THREADS * _DISK_BLOCK):
                count = os.preadv(file.fileno(), [buffer[at : at + _DISK_BLOCK]], at)
                check(count == _DISK_BLOCK, "read")

        def get(per_call: int) -> float:
            check(data.blocks.demote(data.keys) == len(data.keys), "demote")
            return data.get(per_call)

        def plain() -> float:
            return timed(lambda: list(threads.map(read_share, range(_DISK_THREADS))))

        whole, split, base = interleaved(lambda: get(len(data.keys)), lambda: get(32), plain)
        yield speed(
            "get from disk, 2 MiB blocks, one call", whole, _O_DIRECT, base, setup.size, 0.7
        )
        yield speed("get from disk, 32 x 2 MiB", split, _O_DIRECT, base, setup.size, 0.8)


def memory(setup: Setup) -> Iterator[Row]:
    count = setup.size // 4096
    with ChildDaemon(_ARENA, 2 * setup.size, setup.folder) as daemon, daemon.client() as client:
        empty = (_resident(daemon, "VmRSS") - _ARENA) / MIB
        yield _limited("empty daemon, beyond its arena", empty, 150, "MiB")
        before, blocks = _resident(daemon, "RssAnon"), client.namespace("bench", 1)
        for _ in range(count // _CHAIN):
            blocks.put(keys := new_keys(_CHAIN), bytes(_CHAIN))
        blocks.demote(keys)
        check(client.status().index_blocks == count, "every block is indexed")
        each = (_resident(daemon, "RssAnon") - before) / count
        yield _limited(f"index of {count:,} blocks, per block", each, 400, "B")


def _limited(name: str, value: float, limit: int, unit: str) -> Row:
    return Row(name, value, "limit", limit, unit, value / limit, at_most=1)


def _resident(daemon: ChildDaemon, field: str) -> int:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) << 10
