"""A user's program, written against the first release. It prints which client it ran with."""

import sys

import numpy as np
import torch

import tierd_client
from tierd_client import Client, Refused, block_keys
from tierd_client.torch import PagedCache

SIZE, COUNT = 1 << 20, 40


def round_trip(blocks, seed, source, target):
    keys = block_keys(range(COUNT), 1, salt=seed)
    source[:] = np.frombuffer(np.random.default_rng(len(seed)).bytes(len(source)), np.uint8)
    assert blocks.put(keys, source) == COUNT
    assert blocks.demote(keys[10:]) == COUNT - 10
    assert blocks.lookup(keys).tiers == ["ram"] * 10 + ["disk"] * (COUNT - 10)
    assert blocks.get([*keys[:-1], bytes(32)], target) == COUNT - 1
    assert np.array_equal(target[:-SIZE], source[:-SIZE]) and not target[-SIZE:].any()
    return keys


def ordinary():
    return np.zeros(SIZE * COUNT, np.uint8)


with Client(sys.argv[1], pod="pod", timeout=30) as client, Client(sys.argv[2], timeout=30) as tcp:
    blocks = client.namespace("m", SIZE)
    round_trip(tcp.namespace("m", SIZE), "inline", ordinary(), ordinary())
    windows = (np.frombuffer(client.window(SIZE * COUNT).buffer, np.uint8) for _ in range(2))
    round_trip(blocks, "lent", *windows)
    keys = round_trip(blocks, "ordinary", ordinary(), ordinary())

    assert blocks.promote(keys) == blocks.pin(keys) == blocks.unpin(keys) == COUNT
    blocks.report("holds", keys)
    assert [holder.tier for holder in blocks.locate(keys)] == ["gpu", "ram"]
    assert next(client.watch()).sequence == 1 and client.status().clients[0].pod == "pod"
    try:
        client.namespace("huge", 200 * SIZE).put(keys[:1], bytes(200 * SIZE))
        raise AssertionError("a block larger than RAM was stored")
    except Refused as refusal:
        assert (refusal.reason, refusal.count) == ("no_room", 0)

    layers = [torch.randint(256, (2 * COUNT, SIZE // 4), dtype=torch.uint8) for _ in range(4)]
    with PagedCache(blocks, layers, window_bytes=16 * SIZE) as cache:
        keys = block_keys(range(COUNT), 1, salt="paged")
        assert cache.store(keys, range(COUNT)).result() == COUNT
        assert cache.load(keys, range(COUNT, 2 * COUNT)).result() == COUNT
    assert all(torch.equal(layer[:COUNT], layer[COUNT:]) for layer in layers)
    assert blocks.purge() == 4 * COUNT
print(tierd_client.__file__)
