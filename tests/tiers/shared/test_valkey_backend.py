"""valkey://, before real servers."""

import asyncio
import json
from urllib.parse import quote

import pytest
import valkey

from tests.support.daemon import eventually, free_port
from tests.support.data import MI, chain, get, put
from tests.support.tools import SAMPLES
from tests.support.valkey import Valkey, join_cluster
from tests.tiers.shared.backend_cases import (
    KEYS,
    Cases,
    all_that_it_shows,
    blocks_of,
    error_of,
    fill,
    objects,
    share,
    start_node,
    with_backend,
)
from tierd.core.errors import StartError
from tierd.tiers.shared.base import load_backend
from tierd.tiers.shared.conformance import Conformance

pytestmark = pytest.mark.fleet

PASSWORD = "p@ss/w:rd?#"
ROOM = "tierd:shared:1:{room}:"


def stored(server):
    keys = server.client.scan_iter("tierd:shared:1:block:*", 1000)
    return {key.decode(): server.client.strlen(key) for key in keys}


@pytest.fixture
def server(start_valkey):
    return start_valkey(password=PASSWORD)


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    servers = []

    def start(**settings):
        servers.append(Valkey(tmp_path_factory.mktemp("valkey"), **settings))
        return servers[-1]

    try:
        yield join_cluster(start, password=PASSWORD)
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def cluster(running_cluster):
    for server in running_cluster:
        server.client.flushall()
    return running_cluster


class TestConformance(Conformance):
    pass


class TestConformanceOnACluster(Conformance):
    @pytest.fixture
    def url(self, cluster):
        return cluster[0].url


class TestDaemons(Cases):
    def stored(self, server, url):
        return stored(server)

    def load_sample(self, server, url):
        for line in (SAMPLES / "valkey-1.jsonl").read_text().splitlines():
            server.client.execute_command(*(part.encode("latin-1") for part in json.loads(line)))

    def damage(self, server, name, change):
        server.client.set(name, change(server.client.get(name)))


def test_cluster_holds_blocks_on_every_server_and_a_purge_clears_them(start_daemon, cluster):
    a, b = (start_node(start_daemon, server.url) for server in cluster[:2])
    share(blocks_of(a), keys := chain("a", 40))
    share(blocks_of(a, size=5 * MI), KEYS[:2])
    assert all(map(stored, cluster))
    assert (get(blocks_of(b), keys), get(blocks_of(b, size=5 * MI), KEYS)) == (40, 2)
    b.wait_until_written()
    a.client().purge_tenant()
    assert not any(map(stored, cluster))
    eventually(lambda: get(blocks_of(b), keys) == 0, 5)


def test_shard_that_dies_costs_misses_until_it_is_back(start_daemon, cluster):
    daemon = start_node(start_daemon, cluster[0].url)
    share(blocks := blocks_of(daemon), keys := chain("a", 40))
    cluster[1].kill()
    try:
        assert get(blocks, keys) < 40
        put(blocks, keys)
        eventually(lambda: error_of(daemon), 30)
    finally:
        cluster[1].start()
    other = blocks_of(start_node(start_daemon, cluster[2].url))
    eventually(lambda: other.lookup(keys).prefix == 40, 30)
    assert get(other, keys) == 40


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [("valkeys", {"tls": True}), ("rediss", {"tls": True}), ("redis", {"host": "::1"})],
)
def test_every_scheme_tls_and_ipv6_work(start_valkey, scheme, settings):
    server = start_valkey(password=PASSWORD, **settings)
    url = f"{scheme}:{server.url.partition(':')[2]}"
    with_backend(url, lambda backend: fill(backend, "a", 1))
    assert list(stored(server).values()) == [MI]
    if "tls" in settings:
        with pytest.raises(OSError, match="certificate"):
            with_backend(url.partition("?")[0], None)


def test_wrong_password_fails_the_tier_until_it_is_right_and_never_shows(start_daemon, server):
    server.client.config_set("requirepass", "another")
    daemon = start_node(start_daemon, server.url)
    eventually(lambda: "invalid username-password" in error_of(daemon))
    put(blocks := blocks_of(daemon), KEYS)
    assert get(blocks, KEYS) == 5
    shown = all_that_it_shows(daemon)
    server.client.config_set("requirepass", PASSWORD)
    eventually(lambda: len(stored(server)) == 5)
    shown += all_that_it_shows(daemon)
    assert PASSWORD not in shown and quote(PASSWORD, safe="") not in shown


def test_full_or_read_only_server_still_serves_and_recovers(start_daemon, server):
    daemon = start_node(start_daemon, server.url)
    blocks, command = blocks_of(daemon), server.client.execute_command
    for fault, cause, cure in (
        ("CONFIG SET maxmemory 1", "maxmemory", "CONFIG SET maxmemory 0"),
        (f"REPLICAOF 127.0.0.1 {free_port()}", "read only replica", "REPLICAOF NO ONE"),
    ):
        share(blocks, old := chain(fault, 5))
        command(*fault.split())
        put(blocks, new := chain(cure, 5))
        eventually(lambda cause=cause: cause in error_of(daemon))
        assert get(blocks, old) == 5
        command(*cure.split())
        eventually(lambda: not error_of(daemon))
        eventually(lambda new=new: any(new[-1].hex() in key for key in stored(server)))


def test_address_that_moves_to_a_new_primary_is_followed(start_daemon, start_valkey, start_relay):
    old, new = start_valkey(), start_valkey()
    relay = start_relay(old.port)
    blocks = blocks_of(start_node(start_daemon, f"valkey://{relay.address}"))
    share(blocks)
    relay.target = ("127.0.0.1", new.port)
    old.client.execute_command("REPLICAOF", "127.0.0.1", free_port())  # and keeps its connections
    put(blocks, chain("b", 5))
    eventually(lambda: len(stored(new)) == 5)


def test_full_server_can_be_purged_and_counts_no_refused_write(server):
    async def work(backend):
        await fill(backend, "a", 3)
        server.client.config_set("maxmemory", 1)
        with pytest.raises(OSError, match="maxmemory"):
            await fill(backend, "b", 1)
        await backend.raise_generation("a", 7)
        await backend.delete_prefix("a-")
        return await backend.generations(["a"]), await backend.used_bytes()

    assert with_backend(server.url, work) == ([7], 0)
    assert not stored(server)


def test_server_that_is_loading_is_an_error_and_never_an_absent_purge(start_valkey):
    slow = ["--key-load-delay", 20_000, "--loading-process-events-interval-bytes", 1024]
    server = start_valkey(
        options=[*slow, "--enable-debug-command", "local", "--rdbcompression", "no"]
    )

    def loading():
        return valkey.Valkey.from_url(server.url).info("persistence")["loading"]

    async def work(backend):
        await backend.raise_generation("a", 7)
        await fill(backend, "a", 100, 2000, batch=50)
        reload = asyncio.to_thread(server.client.execute_command, "DEBUG", "RELOAD")
        reload = asyncio.ensure_future(reload)
        await asyncio.to_thread(eventually, loading)
        with pytest.raises(OSError, match="loading the dataset"):
            await backend.generations(["a"])
        await reload
        return await backend.generations(["a"]), await backend.sizes(["a-0099"])

    assert with_backend(server.url, work) == ([7], [2000])


def test_servers_own_eviction_takes_only_blocks(start_valkey):
    server = start_valkey(options=["--maxmemory", "12mb", "--maxmemory-policy", "volatile-lru"])

    async def work(backend):
        await backend.raise_generation("a", 7)
        await fill(backend, "a", 160, MI // 4)
        return await backend.generations(["a"]), await backend.sizes(["a-0159"])

    assert with_backend(server.url, work, 32 * MI) == ([7], [MI // 4])
    assert server.client.info("stats")["evicted_keys"] > 0
    assert server.client.zcard(ROOM + "order") == 32 * MI // (MI // 4 + 1024)


@pytest.mark.parametrize("lost", ["order", "sizes"])
def test_policy_that_may_evict_the_count_is_warned_of_and_survived(server, caplog, lost):
    server.client.config_set("maxmemory-policy", "allkeys-lru")

    async def work(backend):
        await fill(backend, "a", 7)
        assert server.client.delete(ROOM + lost)
        await fill(backend, "b", 20)

    with_backend(server.url, work)
    assert sum("{b-" in key for key in stored(server)) == 7
    assert "choose volatile-lru" in caplog.text


def test_dead_writers_room_comes_back(server):
    async def work(backend):
        await backend._limit.reserve([("dead", 7 * MI)])  # a writer's first step, and its last
        writing = asyncio.ensure_future(backend.write(objects("a", [1], 2 * MI)))
        assert not (await asyncio.wait([writing], timeout=0.3))[0]
        server.client.zincrby(ROOM + "busy", -60, "dead")
        await writing
        return await backend.used_bytes()

    assert 2 * MI < with_backend(server.url, work) < 3 * MI


@pytest.mark.parametrize(
    "url", ["valkey://", "valkey://:p%40ss@127.0.0.1:x", "redis://:p%40ss@127.0.0.1:1/?a=b"]
)
def test_unusable_url_is_refused_and_not_repeated(url):
    with pytest.raises(StartError, match=r"shared\.url") as refusal:
        load_backend(url, 8 * MI)
    assert "p%40ss" not in str(refusal.value)
