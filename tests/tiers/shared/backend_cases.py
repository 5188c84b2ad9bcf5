"""What every backend with a server must do between real daemons.

A subclass has the fixtures `url`, a new store, and `server`, which holds it, and the methods
`stored`, `damage` and `load_sample`.
"""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.data import KI, MI, chain, get, put
from tests.support.keys import with_keys
from tests.support.s3 import ENVIRONMENT
from tierd.core.blocks import NamespaceId, scopes
from tierd.tiers.shared.base import Object, load_backend

KEYS = chain("a", 5)


def start_node(start_daemon, url, env=None, **settings):
    # A loaded test machine can miss the default deadline for lookups.
    defaults = {"shared_url": url, "shared_size": "256Mi", "shared_lookup_timeout": "10s"}
    return start_daemon(env=ENVIRONMENT | (env or {}), **defaults | settings)


def blocks_of(daemon, name="m", size=100_000, **options):
    return daemon.client(**options).namespace(name, size)


def share(blocks, keys=KEYS):
    put(blocks, keys)
    assert blocks.demote(keys) == len(keys)


def error_of(daemon):
    return daemon.client().status().tiers[-1].error


def all_that_it_shows(daemon):
    status = tierd("status", "--address", daemon.address)
    assert status.returncode == 0, status.stderr
    return daemon.log + status.stdout + str(daemon.client().status()) + daemon.http("/metrics")[1]


def with_backend(url, work, size=8 * MI):
    async def run():
        backend = load_backend(url, size)
        try:
            await backend.open()
            return await work(backend)
        finally:
            await backend.close()

    return asyncio.run(run())


def objects(prefix, numbers, size):
    """The higher the number, the newer."""
    data = [memoryview(bytes(size))]
    return [Object(f"{prefix}-{number:04}", data, 1000 + number) for number in numbers]


async def fill(backend, prefix, count, size=MI, batch=1):
    for start in range(0, count, batch):
        await backend.write(objects(prefix, range(start, min(count, start + batch)), size))


class Cases:
    @pytest.fixture
    def node(self, start_daemon, url):
        return lambda **settings: start_node(start_daemon, url, **settings)

    def test_sample_of_format_1_serves_its_blocks_and_keeps_its_count_and_purge(
        self, node, server, url
    ):
        self.load_sample(server, url)

        async def read(backend):
            scope = scopes(NamespaceId("default", "purged", 100))[1]
            return await backend.used_bytes(), *await backend.generations([scope])

        used, generation = with_backend(url, read, 256 * MI)
        assert used > 300 and generation > 1_700_000_000_000_000
        assert get(blocks_of(node(), "m", 100), KEYS) == 3

    def test_blocks_cross_nodes_under_any_name_and_damage_is_a_miss(self, node, server, url):
        a, b = node(), node()
        names = ["n" * 400, "org/m", "org_m", "../x", 'say "a"\nb', "{*}", "é\\"]
        for name in names:
            share(blocks_of(a, name, 64, tenant="../t"), KEYS[:1])
        for name in names:
            assert get(blocks_of(b, name, 64, tenant="../t"), KEYS) == 1
        assert len(self.stored(server, url)) == len(names)

        share(here := blocks_of(a), keys := chain("b", 5))
        there = blocks_of(b)
        assert there.lookup([*keys, KEYS[0]]).tiers == ["shared"] * 5 + [None]
        assert get(blocks_of(b, tenant="other"), keys) == 0
        for at, change in ((3, lambda data: data[:50_000]), (2, lambda data: data[::-1])):
            (name,) = (name for name in self.stored(server, url) if keys[at].hex() in name)
            self.damage(server, name, change)
            assert get(here, keys) == there.lookup(keys).prefix == here.demote(keys[:at]) == at
        assert a.metric("corrupt_blocks_total", tier="shared") == 1
        share(here, keys)
        assert get(there, keys) == b.metric("served_blocks_total", tier="shared") - len(names) == 5
        eventually(lambda: b.metric("used_bytes", tier="shared") >= 500_000)
        assert not error_of(a) and not error_of(b)

    def test_encrypted_blocks_cross_nodes_and_old_ones_are_counted(
        self, node, server, url, tmp_path
    ):
        share(blocks_of(node()), clear := chain("clear", 2))
        a, b = (node(**with_keys(tmp_path, "a")) for _ in range(2))
        share(blocks_of(a))
        assert not any(key.hex() in name for key in KEYS for name in self.stored(server, url))
        eventually(lambda: b.metric("old_key_blocks", tier="shared") == 2)
        assert get(blocks_of(b), KEYS + clear) == 7
        b.wait_until_written()
        blocks_of(a).purge()
        assert not self.stored(server, url)

    def test_purge_reaches_the_server_and_another_node(self, node, server, url):
        a, b = node(), node()
        share(blocks_of(a))
        share(spared := blocks_of(a, "n"))
        there = blocks_of(b)
        assert get(there, KEYS) == 5
        b.wait_until_written()
        blocks_of(a).purge()
        assert len(self.stored(server, url)) == 5
        eventually(lambda: there.lookup(KEYS).prefix == 0, 5)
        assert (get(there, KEYS), get(spared, KEYS)) == (0, 5)
        share(there)
        assert get(blocks_of(a), KEYS) == 5

    def test_two_nodes_put_the_same_keys_at_once_then_flood_it(self, node, server, url):
        nodes, keys = [node(shared_size="16Mi") for _ in range(3)], chain("a", 200)

        def flood(daemon):
            put(blocks_of(daemon, size=256 * KI), chain(daemon.address, 40))
            daemon.wait_until_written()

        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda n: share(blocks_of(n, size=20_000), keys), nodes[:2]))
            assert get(blocks_of(nodes[2], size=20_000), keys) == 200
            assert len(self.stored(server, url)) == 200
            list(threads.map(flood, nodes))
        assert 12 * MI < sum(self.stored(server, url).values()) <= 16 * MI
        assert not any(map(error_of, nodes))

    def test_frozen_or_killed_server_costs_only_misses_and_is_made_up(self, node, server):
        daemon = node(disk_size="64Mi", shared_timeout="1s", shared_lookup_timeout="200ms")
        blocks, absent = blocks_of(daemon, timeout=5), chain("absent", 3)
        with server.frozen():
            put(blocks, KEYS)
            assert get(blocks, KEYS + absent) == 5
            eventually(lambda: "has not answered for 1s" in error_of(daemon))
        eventually(lambda: not error_of(daemon), 30)
        server.kill()
        try:
            put(blocks, later := chain("later", 5))
            eventually(lambda: error_of(daemon))
            assert get(blocks, later + absent) == 5
        finally:
            server.start()
        other = blocks_of(node())
        eventually(lambda: other.lookup(later).prefix == 5, 60)
        assert get(other, later) == 5
        with server.frozen():
            put(blocks, absent)
            assert daemon.stop() == 0

    def test_large_object_goes_in_pieces_and_arrives_whole(self, url):
        data = memoryview(random.Random(0).randbytes(35 * MI + 17))
        into = memoryview(bytearray(len(data) + 5))

        async def work(backend):
            await backend.write([Object("a", [data[: 3 * MI], data[3 * MI :]], 1)])
            return await backend.read("a", [into[:5], into[5:]])

        assert with_backend(url, work, 256 * MI) == len(data)
        right_bytes = into[: len(data)].tobytes() == data.tobytes()
        assert right_bytes

    def test_more_objects_than_one_page_are_evicted_or_deleted(self, server, url):
        async def work(backend):
            await fill(backend, "a", 1100, 10, batch=64)
            await fill(backend, "b", 1, 10)
            await backend.delete_prefix("a-")
            assert len(self.stored(server, url)) == 1 and await backend.used_bytes() < 2000
            await fill(backend, "c", 1100, 10, batch=64)
            await backend.write(objects("d", [5000], 4 * MI - 2000))
            return await backend.write(objects("e", [5000], 4 * MI - 2000))

        assert with_backend(url, work) > 1000
        assert len(self.stored(server, url)) <= 4
