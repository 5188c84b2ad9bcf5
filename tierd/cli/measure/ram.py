"""The RAM tier, beside memcpy."""

import argparse
import random
from collections.abc import Iterator
from functools import partial

import numpy as np

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.memcpy import NAME as TUNED_MEMCPY
from tierd.cli.measure.memcpy import tuned_memcpy
from tierd.cli.measure.rows import Row, Trial, check, interleaved, new_keys, sooner, speed, timed
from tierd.cli.measure.transfers import MIB, Transfers
from tierd_client import Client

MEMCPY = "memcpy, 1 thread"
_LAYERS = 32
# The name, block size and blocks of a call, and the targets of its put and get.
_CALLS = (("32 x 2 MiB", 2 * MIB, 32, (1.0, 1.0)), ("512 x 64 KiB", 64 << 10, 512, (None, 0.7)))
_CHURN_SIZES = (4096, 20_000, 64 << 10, 300_000, MIB, 2 * MIB, 5 * MIB)


def windows(args: argparse.Namespace) -> Iterator[Row]:
    capacity = args.size * 5 // 4
    with (
        ChildDaemon(capacity) as daemon,
        Client(daemon.address, timeout=60) as client,
        tuned_memcpy(args.size) as tuned,
    ):
        data, baselines = Transfers(client, args.size), (tuned, _memcpy(args.size))
        yield from _window_rows(data, baselines, "")
        yield _lookups(data)
        yield _churn(data, capacity)
        yield from _window_rows(data, baselines, ", after churn")


def paged(args: argparse.Namespace) -> Iterator[Row]:
    import torch

    from tierd_client.torch import PagedCache

    capacity = args.size * 5 // 4
    with ChildDaemon(capacity) as daemon, Client(daemon.address, timeout=60) as client:
        data, memcpy, count = (
            Transfers(client, args.size),
            _memcpy(args.size),
            args.size // (2 * MIB),
        )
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
            yield speed(
                f"PagedCache.load, 32 layers, 2 MiB{when}", seconds, MEMCPY, base, args.size, 0.6
            )


def _memcpy(size: int) -> Trial:
    source = np.random.SFC64().random_raw(size // 8).view(np.uint8).reshape(-1, 2 * MIB)
    target = np.ones_like(source)

    def copy() -> None:
        for to, piece in zip(target, source):
            np.copyto(to, piece)

    return lambda: timed(copy)


def _window_rows(data: Transfers, baselines: tuple[Trial, Trial], when: str) -> Iterator[Row]:
    """Each path beside the most that the daemon's threads can copy, and beside a plain memcpy."""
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
    """Ten capacities of short chains. Heads are used again at random, to scatter the holes."""
    chance, chains, written = random.Random(0), [], 0
    while written < 10 * capacity:
        blocks = data.client.namespace("churn", size := chance.choice(_CHURN_SIZES))
        keys = new_keys(chance.randint(1, min(64, 16 * MIB // size)))
        written += blocks.put(keys, data.source[: len(keys) * size]) * size
        chains.append((blocks, keys))
        blocks, keys = chance.choice(chains[-400:])
        blocks.get(keys[: chance.randint(1, len(keys))], data.target)
    used = data.client.status().tiers[1].used_bytes
    return Row(
        "RAM holding blocks after churn",
        used / MIB,
        "ram.size",
        capacity / MIB,
        "MiB",
        used / capacity,
        0.9,
    )
