"""Full tiers: what goes, what stays, and that nothing outgrows its limit."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, get, put
from tests.support.traffic import both_policies
from tierd_client import Refused

SIZES = (4 * KI, 5000, 20 * KI, 64 * KI, 100_000, 256 * KI, MI)


def churn(client, total, seed=0):
    """Puts chains of mixed sizes and reads some again. Yields the bytes put so far."""
    chance, chains, done = random.Random(seed), [], 0
    while done < total:
        blocks = client.namespace("m", size := chance.choice(SIZES))
        keys = chain(f"{seed}/{done}", chance.randint(1, min(64, MI // size)))
        put(blocks, keys)
        chains.append((blocks, keys))
        get(*chance.choice(chains[-80:]))
        yield (done := done + len(keys) * size)


def test_ram_stays_ninety_percent_full_and_memory_levels_off_under_churn(start_daemon):
    daemon = start_daemon(ram_size="16Mi")
    client = daemon.client()
    assert daemon.resident_bytes() < (16 + 150) * MI
    warm = 0
    for done in churn(client, 160 * MI):
        if done > 32 * MI:
            warm = warm or daemon.resident_bytes()
            assert 0.9 * 16 * MI <= client.status().tiers[1].used_bytes <= 16 * MI
    assert daemon.resident_bytes() < warm + 16 * MI


@pytest.mark.abuse
def test_disk_stays_three_quarters_full_and_within_its_size_under_churn(start_daemon):
    daemon = start_daemon(ram_size="4Mi", disk_size="16Mi")
    for _ in churn(daemon.client(), 160 * MI):
        assert daemon.disk_bytes() <= 16 * MI
    daemon.wait_until_written()
    assert daemon.metric("used_bytes", tier="disk") >= 0.75 * 16 * MI
    assert daemon.metric("corrupt_blocks_total") == 0


def test_catalog_of_the_smallest_blocks_and_longest_names_fits_in_the_disk_size(start_daemon):
    daemon = start_daemon(ram_size="1Mi", disk_size="4Mi")
    blocks = daemon.client(pod="p" * 63).namespace("m" * 1024, 1)
    for name in range(40):
        put(blocks, [key * 2 for key in chain(name, 200)])
    daemon.wait_until_written()
    assert daemon.metric("used_bytes", tier="disk") >= 0.75 * 4 * MI
    assert daemon.disk_bytes() <= 4 * MI


@pytest.mark.parametrize("lower", [{}, {"disk_size": "8Mi"}], ids=["ram", "disk"])
@both_policies
def test_overflow_takes_the_tail_of_a_chain_stored_in_several_puts(start_daemon, lower, policy):
    daemon = start_daemon(ram_size="2Mi" if lower else "6Mi", ram_policy=policy, **lower)
    blocks, keys = daemon.client().namespace("m", 64 * KI), chain("a", 80)
    for start in range(0, 80, 10):
        put(blocks, keys[start : start + 10], keys[start - 1] if start else None)
    put(blocks, chain("b", 60))
    daemon.wait_until_written()
    found = blocks.lookup(keys)
    assert 25 <= found.prefix < 80
    assert not any(found.tiers[found.prefix :])
    assert get(blocks, keys) == found.prefix


@both_policies
def test_chain_longer_than_ram_keeps_its_head(start_daemon, policy):
    client = start_daemon(ram_size="4Mi", ram_policy=policy).client()
    blocks, keys = client.namespace("m", 64 * KI), chain("a", 200)
    put(blocks, keys)
    assert get(blocks, keys) >= 48


def test_loads_longer_than_ram_run_side_by_side(start_daemon):
    client = start_daemon(ram_size="4Mi", disk_size="256Mi").client()
    blocks = client.namespace("m", 512 * KI)

    def round_trip(name):
        put(blocks, keys := chain(name, 40))
        return get(blocks, keys)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(round_trip, range(3))) == [40] * 3


def test_new_block_size_gets_the_whole_of_a_full_arena(start_daemon):
    client = start_daemon(ram_size="8Mi").client()
    for size in (4 * KI, 2 * MI, 12 * KI, 8 * MI):
        blocks, keys = client.namespace("m", size), chain("a", 8 * MI // size)
        put(blocks, keys)
        assert get(blocks, keys) >= 0.9 * len(keys)
    with pytest.raises(Refused, match=r"9Mi does not fit in ram\.size of 8Mi"):
        put(client.namespace("m", 9 * MI), chain("a", 1))


@both_policies
def test_promotes_that_nobody_loads_block_no_put_and_end_by_themselves(start_daemon, policy):
    daemon = start_daemon(ram_size="4Mi", ram_policy=policy, disk_size="64Mi", ram_hold="500ms")
    client = daemon.client()
    blocks, keys = client.namespace("m", 4 * KI), chain("a", 10_000)
    put(blocks, keys)
    for start in range(0, 10_000, 50):
        assert blocks.promote(keys[start : start + 50]) == 50
    assert client.status().held_bytes > 0
    put(blocks, chain("b", 500))
    eventually(lambda: client.status().held_bytes == 0)
    put(whole := client.namespace("m", 4 * MI), keys[:1])
    assert get(whole, keys[:1]) == 1


@pytest.mark.parametrize("lower", [{}, {"disk_size": "64Mi"}], ids=["ram", "disk"])
def test_full_index_evicts_like_a_full_tier(start_daemon, lower):
    client = start_daemon(index_max_blocks=100, **lower).client()
    blocks = client.namespace("m", KI)
    for name in range(20):
        put(blocks, keys := chain(name, 30))
        assert get(blocks, keys) == 30
        assert client.status().index_blocks <= 100
    blocks.report("holds", chain("gpu", 50))
    assert client.status().index_blocks == 100
    with pytest.raises(Refused, match=r"index\.max_blocks"):
        blocks.report("holds", chain("more", 1))


@pytest.mark.abuse
def test_index_takes_at_most_400_bytes_for_each_block(start_daemon):
    daemon = start_daemon(ram_size="4Mi", disk_size="1Gi")
    blocks, keys = daemon.client().namespace("m", 1), chain("a", 120_000)

    def private_bytes(keys):
        """The catalog's mapped pages are page cache, which the kernel can take back."""
        assert blocks.put(keys, bytes(len(keys))) == len(keys)
        daemon.wait_until_written()
        return int(re.search(r"RssAnon:\s*(\d+)", daemon.proc("status").read_text())[1]) * KI

    before = private_bytes(keys[:20_000])
    assert private_bytes(keys[20_000:]) - before <= 400 * 100_000


CYCLES = {
    "two puts": lambda a, b, c: [([a], b), ([b], a)],
    "three puts": lambda a, b, c: [([b], a), ([a], c), ([c], b)],
    "one put": lambda a, b, c: [([a, b, c], c)],
    "a repeated key": lambda a, b, c: [([a, b, c, a], None)],
}


@both_policies
def test_blocks_that_name_each_other_as_parent_are_evicted_in_their_turn(start_daemon, policy):
    daemon = start_daemon(ram_size="1Mi", disk_size="4Mi", ram_policy=policy)
    blocks = daemon.client().namespace("m", 32 * KI)
    for name, puts in CYCLES.items():
        for keys, parent in puts(*chain(name, 3)):
            put(blocks, keys, parent)
    for number in range(100):
        put(blocks, chain(number, 4))
    daemon.wait_until_written()
    assert [name for name in CYCLES if any(blocks.lookup(chain(name, 3)).tiers)] == []


def test_cycle_that_a_drive_holds_from_an_earlier_version_is_evicted_in_its_turn(start_daemon):
    daemon, keys = start_daemon(disk_size="4Mi"), chain("cycle", 3)
    put(daemon.client().namespace("m", 32 * KI), keys, parent := b"x" * 32)
    assert daemon.stop() == 0
    catalog = daemon.disk_path / "catalog.mdb"
    assert parent in catalog.read_bytes()
    catalog.write_bytes(catalog.read_bytes().replace(parent, keys[-1]))
    blocks = daemon.start().client().namespace("m", 32 * KI)
    assert blocks.lookup(keys).prefix == 3
    for number in range(50):
        put(blocks, chain(number, 4))
    assert daemon.stop() == 0
    assert not any(daemon.start().client().namespace("m", 32 * KI).lookup(keys).tiers)


def test_head_that_comes_after_its_tail_still_outlasts_it(start_daemon):
    blocks = start_daemon(ram_size="2Mi", ram_policy="lru").client().namespace("m", 64 * KI)
    keys = chain("a", 24)
    put(blocks, keys[:8])
    put(blocks, keys[16:], keys[15])
    put(blocks, keys[8:16], keys[7])
    put(blocks, chain("b", 20))
    found = blocks.lookup(keys)
    assert 8 <= found.prefix < 16 and not any(found.tiers[found.prefix :])
