"""Every operation at once, on tiers so small that each call evicts."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, get, put
from tierd_client import Refused


@pytest.mark.parametrize("index", [{}, {"index_max_blocks": 64}], ids=["tiers", "index"])
@pytest.mark.abuse
def test_racing_calls_give_right_bytes_and_leak_nothing(start_daemon, index):
    daemon = start_daemon(ram_size="4Mi", disk_size="12Mi", **index)

    def work(seed):
        chance, client = random.Random(seed), daemon.client(pod=f"pod-{seed}")
        for _ in range(120):
            blocks = client.namespace("m", chance.choice([1000, 100_000, 300 * KI]))
            keys = chain(chance.randrange(4), chance.randint(1, 12))
            match chance.choice(["put", "get"] * 8 + ["promote", "demote", "pin"] * 2 + ["purge"]):
                case "put":
                    try:
                        put(blocks, keys)
                    except Refused as refusal:
                        assert refusal.reason == "purged"
                case "get":
                    get(blocks, keys)
                case "promote" | "demote" as name:
                    getattr(blocks, name)(keys, wait=chance.random() < 0.5)
                case "pin":
                    with suppress(Refused):
                        blocks.pin(keys[:3], ttl=0.02)
                case "purge":
                    blocks.purge()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    client = daemon.client()
    client.purge_tenant()
    eventually(lambda: client.status().index_blocks == 0)
    for name in ("used_bytes", "held_bytes", "pinned_bytes", "corrupt_blocks_total"):
        assert daemon.metric(name) == 0
    put(blocks := client.namespace("m", 4 * MI), keys := chain("a", 2))
    assert blocks.demote(keys) == get(blocks, keys) == 2
