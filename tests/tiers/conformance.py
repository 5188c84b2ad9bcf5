"""What every tier must do, checked through a real daemon.

To run it on a tier, subclass the class that fits, and give it a `rig` fixture that returns a `Rig`.
Each test has a namespace of its own, so one daemon may serve them all. That daemon must have 8 MiB
of RAM and no other lower tier, and a writable tier must have 32 MiB.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, chain, content, get, put

RAM_SIZE = "8Mi"
KEYS = chain("a", 5)


class Rig:
    """A daemon that has the tier, and the ways to fill, damage and break that tier."""

    name = ""  # What the API calls the tier.
    is_durable = True  # Whether its blocks outlive the daemon.

    def __init__(self, daemon):
        self.daemon = daemon

    def store(self, blocks, keys):
        """Leaves the blocks on this tier, and on no faster one."""
        put(blocks, keys)
        assert blocks.demote(keys) == len(keys)

    def damage(self, blocks, key):
        """Changes a byte of a stored block behind the daemon's back."""
        raise NotImplementedError

    def broken(self):
        """A context manager in which the tier hangs or fails."""
        raise NotImplementedError


def flip_a_byte(file, block):
    with file.open("r+b") as opened:
        opened.seek(opened.read().index(block) + len(block) - 1)
        opened.write(bytes([block[-1] ^ 1]))


class Conformance:
    """For every tier, RAM too."""

    @pytest.fixture
    def client(self, rig):
        with rig.daemon.client() as client:
            yield client

    @pytest.fixture
    def blocks(self, client, request):
        return client.namespace(request.node.name, 256 * KI)

    @pytest.mark.parametrize("size", [100, 70_000, 256 * KI])
    def test_get_has_the_bytes_and_credits_the_tier(self, rig, client, size):
        rig.store(blocks := client.namespace("sizes", size), KEYS)
        before = rig.daemon.metric("served_blocks_total", tier=rig.name)
        assert blocks.lookup(KEYS).tiers == [rig.name] * 5
        assert get(blocks, KEYS) == 5
        assert rig.daemon.metric("served_blocks_total", tier=rig.name) == before + 5
        assert blocks.lookup(KEYS).tiers == ["ram"] * 5

    def test_missing_block_ends_the_prefix(self, rig, blocks):
        rig.store(blocks, KEYS[:2] + KEYS[3:])
        found = blocks.lookup(KEYS)
        assert (found.prefix, found.tiers) == (2, [rig.name, rig.name, None, rig.name, rig.name])
        assert get(blocks, KEYS) == 2

    def test_another_name_size_or_tenant_misses(self, rig, client, blocks):
        rig.store(blocks, KEYS)
        for other in (
            client.namespace("another", blocks.block_bytes),
            client.namespace(blocks.name, blocks.block_bytes - 1),
            rig.daemon.client(tenant="another").namespace(blocks.name, blocks.block_bytes),
        ):
            assert other.lookup(KEYS).prefix == get(other, KEYS) == 0

    def test_gets_at_once_with_repeated_keys(self, rig, blocks):
        rig.store(blocks, KEYS)
        with ThreadPoolExecutor(4) as pool:
            batches = [KEYS, KEYS[::-1], KEYS[:1] * 5, KEYS]
            assert list(pool.map(lambda keys: get(blocks, keys), batches)) == [5] * 4

    def test_purged_blocks_never_come_back(self, rig, blocks):
        rig.store(blocks, KEYS)
        blocks.purge()
        assert blocks.lookup(KEYS).tiers == [None] * 5 and get(blocks, KEYS) == 0
        rig.daemon.crash_and_restart()
        blocks = rig.daemon.client().namespace(blocks.name, blocks.block_bytes)
        assert blocks.lookup(KEYS).tiers == [None] * 5 and get(blocks, KEYS) == 0
        rig.store(blocks, KEYS[:2])
        assert get(blocks, KEYS) == 2

    def test_status_lists_the_tier(self, rig, client):
        number = ["gpu", "ram", "disk", "peer", "shared"].index(rig.name) + 1
        assert [tier.error for tier in client.status().tiers if tier.tier == number] == [""]


class LowerConformance(Conformance):
    """For every tier below RAM."""

    def test_chain_longer_than_ram(self, rig, blocks):
        rig.store(blocks, keys := chain("long", 48))
        assert get(blocks, keys) == 48

    def test_promote_brings_blocks_to_ram(self, rig, client, blocks):
        rig.store(blocks, KEYS)
        assert blocks.promote(KEYS) == 5 and blocks.lookup(KEYS).tiers == ["ram"] * 5
        assert get(blocks, KEYS) == 5 and client.status().held_bytes == 0

    def test_damaged_block_is_a_miss_and_ends_the_prefix(self, rig, blocks):
        rig.store(blocks, KEYS)
        rig.damage(blocks, KEYS[2])
        assert get(blocks, KEYS) == 2
        assert blocks.lookup(KEYS).prefix == 2

    def test_broken_tier_is_a_miss_spares_ram_and_comes_back(self, rig, blocks):
        rig.store(blocks, KEYS)
        with rig.broken():
            assert get(blocks, KEYS) == 0
            put(blocks, others := chain("b", 3))
            assert get(blocks, others) == 3
        eventually(lambda: get(blocks, KEYS) == 5, 30)
        eventually(lambda: not rig.daemon.metric("tier_failed"), 30)


class WritableConformance(LowerConformance):
    """For every tier that takes writes."""

    def test_blocks_that_ram_evicts_were_written_unasked(self, rig, blocks):
        put(blocks, KEYS)
        put(blocks, chain("flood", 48))
        rig.daemon.wait_until_written()
        tiers = blocks.lookup(KEYS + chain("flood", 48)).tiers
        assert set(tiers) == {"ram", rig.name}
        assert get(blocks, KEYS + chain("flood", 48)) == 53

    def test_full_tier_evicts_and_takes_new_blocks(self, rig, blocks):
        for number in range(10):
            rig.store(blocks, newest := chain(number, 16))
        assert get(blocks, newest) == 16 and get(blocks, chain(0, 16)) < 16
        tier = rig.daemon.client().status().tiers[-1]
        assert tier.used_bytes <= tier.capacity_bytes == 32 << 20

    def test_clean_stop_leaves_nothing_unwritten(self, rig, blocks):
        assert blocks.put(KEYS, content(blocks, KEYS)) == 5
        assert rig.daemon.stop() == 0 and "unwritten" not in rig.daemon.log
        blocks = rig.daemon.start().client().namespace(blocks.name, blocks.block_bytes)
        assert get(blocks, KEYS) == (5 if rig.is_durable else 0)
