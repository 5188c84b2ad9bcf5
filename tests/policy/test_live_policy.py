"""The default policy in a real daemon, once it has learned something."""

import pytest

from tests.support.data import KI, chain, get, put
from tests.support.traffic import chat, jsonl, play
from tierd.replay.simulate import simulate
from tierd.replay.trace import read

CHAINS, BLOCKS, SIZE = chat(400), 128, 8 * KI


@pytest.fixture(scope="module")
def taught(start_shared_daemon):
    client = start_shared_daemon(ram_size=f"{BLOCKS * SIZE}B").client()
    return client, play(client.namespace("chat", SIZE), CHAINS, piece=8)


def test_daemon_gets_nearly_the_hits_of_a_replay(taught, tmp_path):
    (path := tmp_path / "trace").write_text(jsonl(CHAINS))
    lru, adaptive = (simulate(read(path), name, BLOCKS).sum() for name in ("lru", "adaptive"))
    assert taught[1] > 0.85 * adaptive > 1.5 * lru


def test_unpromising_chain_is_whole_after_its_puts_and_then_loses_its_tail_first(taught):
    blocks, keys = taught[0].namespace("tail", SIZE), chain("a", 20)
    for at in range(0, 20, 4):
        put(blocks, keys[at : at + 4], keys[at - 1] if at else None)
    assert blocks.lookup(keys).prefix == 20
    for name in range(100):
        put(blocks, chain(name, 3))
        found = blocks.lookup(keys)
        assert not any(found.tiers[found.prefix :])
    assert found.prefix == 0


def test_chain_longer_than_ram_keeps_its_head(taught):
    put(blocks := taught[0].namespace("long", SIZE), keys := chain("a", 3 * BLOCKS))
    assert get(blocks, keys) >= 0.75 * BLOCKS


def test_pin_keeps_an_unpromising_chain_among_mixed_sizes_and_a_purge_leaves_nothing(taught):
    client, _ = taught
    put(blocks := client.namespace("pinned", SIZE), keys := chain("a", 20))
    assert blocks.pin(keys[9:10]) == 1
    for name in range(60):
        put(other := client.namespace("mixed", SIZE << name % 3), fresh := chain(name, 3))
        assert get(other, fresh) == 3
    assert get(blocks, keys) >= 10
    client.purge_tenant()
    assert client.status().index_blocks == 0
    put(blocks, keys := chain("b", BLOCKS))
    assert get(blocks, keys) == BLOCKS
