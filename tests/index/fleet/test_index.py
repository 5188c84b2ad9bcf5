"""The fleet index and Locate."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.support.daemon import eventually, free_port
from tests.support.data import KI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tests.support.fleet import Fleet, blocks_of, hold, holders, listed_blocks, wait_for_peer
from tests.support.valkey import join_cluster
from tierd.index.fleet.server import IndexServer, Written

pytestmark = pytest.mark.fleet

KEYS = chain("a", 12)


def test_locate_names_every_holder_best_first(fleet):
    port = free_port()
    a = fleet.node("a", disk_size="64Mi", grpc=f"0.0.0.0:{port}")
    b, asker = fleet.node("b"), blocks_of(fleet.node("c"))
    on_a, on_b = blocks_of(a, pod="pod-a"), blocks_of(b, pod="pod-b")
    put(on_a, KEYS[:10])
    put(on_b, KEYS[:10])
    assert on_a.demote(KEYS[8:10]) == 2
    on_a.report("holds", KEYS[:4])
    on_b.report("holds", KEYS)
    put(asker, KEYS[:2])
    expected = [
        ("b", "pod-b", "gpu", 12),
        ("b", "pod-b", "ram", 10),
        ("a", "pod-a", "disk", 10),
        ("a", "pod-a", "gpu", 4),
        ("c", asker.connection.options.pod, "ram", 2),
    ]
    eventually(lambda: holders(asker, KEYS) == expected)
    ram, disk = asker.locate(KEYS)[1:3]
    assert (disk.address, disk.attached_pods) == (f"127.0.0.1:{port}", ["pod-a"])
    assert 0 < ram.load_seconds < 1 and 0 < disk.load_seconds < 1
    assert holders(blocks_of(b, tenant="other"), KEYS) == holders(blocks_of(b, 4 * KI), KEYS) == []

    assert get(blocks_of(a, pod="pod-z"), KEYS[:10]) == 10
    on_b.report("dropped", KEYS[6:])
    on_a.connection.close()
    after = {("a", "pod-z", "ram", 10), ("b", "pod-b", "ram", 10), ("b", "pod-b", "gpu", 6)}
    eventually(lambda: set(holders(asker, KEYS)[:-1]) == after)


def test_chain_counts_only_as_far_as_one_node_has_every_shard(fleet):
    a, b = fleet.node("a"), fleet.node("b")
    put(blocks_of(a, name="rank-0", pod="p"), KEYS)
    put(blocks_of(a, name="rank-1", pod="p"), KEYS[:5] + KEYS[6:])
    first, second = blocks_of(b, name="rank-0"), blocks_of(b, name="rank-1")
    eventually(lambda: holders(first, KEYS, also=[second]) == [("a", "p", "ram", 5)])


def test_index_lists_no_more_than_the_nodeshold(fleet):
    a = fleet.node("a", ram_size="4Mi")
    blocks = blocks_of(a, 4 * KI)
    for number in range(20):
        put(blocks, chain(number, 500))
    held = a.client().status().tiers[1].blocks
    assert 900 < held <= 1024
    eventually(lambda: listed_blocks(fleet.index) == held)
    blocks.purge()
    assert listed_blocks(fleet.index) == 0


def test_dead_nodes_entries_go_with_its_lease(fleet):
    a, b = (fleet.node(name, cluster_lease="1s") for name in "ab")
    keys, on_b = chain("many", 3000), blocks_of(b, 4 * KI, pod="p")
    put(blocks_of(a, 4 * KI), keys)
    put(on_b, keys[:10])
    eventually(lambda: listed_blocks(fleet.index) == 3000)
    a.kill()
    eventually(lambda: holders(on_b, keys) == [("b", "p", "ram", 10)])
    eventually(lambda: listed_blocks(fleet.index) == 10)
    b.kill()
    eventually(lambda: all(b":name:" in key for key in fleet.index.client.scan_iter()))


def test_node_that_stops_or_restarts_is_not_listed_twice(fleet):
    a, asker = fleet.node("a", disk_size="64Mi", cluster_lease="1h"), blocks_of(fleet.node("b"))
    put(blocks_of(a, pod="p"), KEYS)
    a.wait_until_written()
    eventually(lambda: holders(asker, KEYS) == [("a", "p", "ram", 12)])
    a.crash_and_restart()
    eventually(lambda: holders(asker, KEYS) == [("a", "p", "disk", 12)])
    assert a.stop() == 0
    assert holders(asker, KEYS) == []


@pytest.mark.parametrize("loss", ["flush", "restart", "older copy", "outage"])
def test_index_is_rebuilt_after_a_loss(fleet, loss):
    a = fleet.node("a", cluster_lease="1s" if loss == "outage" else "10s")
    on_a, on_b = blocks_of(a, pod="p"), blocks_of(fleet.node("b"))
    put(on_a, KEYS[:3])
    wait_for_peer(on_b, KEYS[:3])
    if loss == "older copy":
        fleet.index.client.save()
    put(on_a, KEYS)
    on_a.report("holds", KEYS[:2])
    eventually(lambda: len(holders(on_b, KEYS)) == 2)
    if loss == "flush":
        fleet.index.client.flushall()
    elif loss == "outage":
        with a.frozen():
            eventually(lambda: listed_blocks(fleet.index) == 0)
    else:
        fleet.index.kill()
        fleet.index.start()
    eventually(lambda: a.metric("fleet_rebuilds_total"))
    eventually(lambda: holders(on_b, KEYS) == [("a", "p", "ram", 12), ("a", "p", "gpu", 2)])
    assert get(on_b, KEYS) == 12


def test_node_serves_alone_while_the_index_is_frozen_or_absent(fleet):
    fleet.index.kill()
    a = fleet.node("a", cluster_lookup_timeout="500ms", cluster_timeout="3s")
    on_a = blocks_of(a, pod="p")
    put(on_a, KEYS[:4])
    assert get(on_a, KEYS) == 4 and holders(on_a, KEYS) == [("a", "p", "ram", 4)]
    assert "cannot use the fleet index valkey://127.0.0.1" in a.client().status().tiers[2].error
    fleet.index.start()
    on_b = blocks_of(fleet.node("b"))
    wait_for_peer(on_b, KEYS[:4])
    with fleet.index.frozen():
        put(on_a, KEYS[:8])
        started = time.monotonic()
        for _ in range(40):  # at most the first one waits
            assert on_a.lookup(KEYS).prefix == get(on_a, KEYS) == on_a.locate(KEYS)[0].prefix == 8
        assert time.monotonic() - started < 10
        eventually(lambda: a.metric("tier_failed", tier="peer"))
    wait_for_peer(on_b, KEYS[:8])
    assert a.metric("fleet_rebuilds_total") == 0


def test_backlog_is_bounded_and_made_up_for(fleet):
    a = fleet.node("a", cluster_timeout="1s", cluster_lease="1h")
    on_a, on_b = blocks_of(a, pod="p"), blocks_of(fleet.node("b"))
    with fleet.index.frozen():
        for number in range(18):
            keys = [number.to_bytes(8) + at.to_bytes(8) for at in range(16_000)]
            on_a.report("holds", keys)
            on_a.report("dropped", keys)
            assert a.metric("fleet_backlog_blocks") <= 262_144
        put(on_a, KEYS)
    eventually(lambda: holders(on_b, KEYS) == [("a", "p", "ram", 12)])
    assert a.metric("fleet_rebuilds_total") == 1


def test_cluster_of_three_with_a_password(start_valkey, start_daemon, tmp_path):
    servers = join_cluster(start_valkey, password="p@ss/word")
    fleet, keys = Fleet(start_daemon, servers[1], tmp_path), chain("a", 512)
    a, b = fleet.node("a"), fleet.node("b")
    on_a, on_b = blocks_of(a, 4 * KI, pod="p"), blocks_of(b, 4 * KI)
    put(on_a, keys)
    eventually(lambda: holders(on_b, keys) == [("a", "p", "ram", 512)])
    assert all(128 < listed_blocks(server) < 220 for server in servers)
    servers[2].kill()
    eventually(lambda: a.metric("tier_failed", tier="peer"))
    servers[2].start()
    eventually(lambda: holders(on_b, keys) == [("a", "p", "ram", 512)], 30)
    assert get(on_b, keys) == 512
    on_a.purge()
    assert on_b.lookup(keys).prefix == 0
    assert "p@ss" not in (said := a.log + str(a.client().status())) and "p%40" not in said


def test_tls_and_ipv6(start_valkey, start_daemon, tmp_path):
    for index in start_valkey(tls=True, password="a@b"), start_valkey(host="::1"):
        fleet = Fleet(start_daemon, index, tmp_path)
        put(blocks_of(fleet.node("a", cluster_listen="[::1]:0")), KEYS)
        wait_for_peer(on_b := blocks_of(fleet.node("b")), KEYS)
        assert get(on_b, KEYS) == 12


def test_wrong_password_or_certificate_is_named_and_costs_only_the_fleet(
    start_valkey, start_daemon, tmp_path
):
    url = start_valkey(tls=True, password="right").url
    for wrong, cause in (
        (url.replace("right", "wr%40ng"), "password"),
        (url.split("?")[0], "verify"),
    ):
        daemon = Fleet(start_daemon, SimpleNamespace(url=wrong), tmp_path).node("a")
        put(blocks := blocks_of(daemon), KEYS)
        assert get(blocks, KEYS) == 12
        said = daemon.log + (error := daemon.client().status().tiers[2].error)
        assert cause in error and not any(each in said for each in ("wr%40", "wr@", "right"))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"cluster_index": "http://index"}, "such as valkey://index:6379"),
        ({"cluster_index": "valkey://:secret@index:x"}, "must look like"),
        ({"cluster_index": "valkey://:secret@index?db=x"}, "options only with valkeys://"),
        ({"cluster_index": "valkey://:x[:secret]@index"}, "must look like"),
        ({"cluster_listen": "127.0.0.1:0"}, "cluster.secret_file is not"),
        ({"cluster_advertise": "node:1"}, "cluster.listen is not"),
        ({"cluster_listen": "127.0.0.1:0", "cluster_secret_file": "/no"}, "cannot read cluster"),
    ],
)
def test_settings_that_cannot_work_are_refused(start_daemon, settings, message):
    refusal = start_daemon(started=False).refusal(**settings)
    assert message in refusal and ":secret" not in refusal


def test_many_holders_of_one_prompt_take_bounded_room_and_commands(fleet):
    """The other nodes are this test, writing as daemons do."""
    shared, own = chain("system prompt", 500), chain("conversation", 12)

    async def publish():
        await (server := IndexServer(fleet.index.url, lease=600, timeout=10)).open()
        await hold(server, 1, 1, shared + own)
        for incarnation in range(2, 60):
            assert await hold(server, incarnation, 1, shared) == {Written.DONE}
        assert await hold(server, 59, 1, own) == {Written.DONE}  # a repeat, which does nothing
        assert await hold(server, 59, 3, own) == {Written.LOST}

    asyncio.run(publish())
    client, asker = fleet.index.client, blocks_of(fleet.node("asker"))
    values = [value for name in client.keys("*:blocks") for value in client.hvals(name)]
    assert max(map(len, values)) == 1 + 16 * 9
    client.config_resetstat()
    found = holders(asker, shared + own)
    assert found[0] == ("node-1", "", "ram", 512)  # though the prompt no longer lists it
    assert [each[3] for each in found[1:]] == [500] * 16
    calls = client.info("commandstats")
    assert calls["cmdstat_mget"]["calls"] == 1
    assert calls["cmdstat_hmget"]["calls"] < 32 + 40  # the daemon's own heartbeat makes some


def test_holder_that_was_crowded_out_is_listed_again_when_it_uses_the_chain(fleet):
    on_a, on_b = blocks_of(fleet.node("a", cluster_lease="1s"), pod="p"), blocks_of(fleet.node("b"))
    put(on_a, KEYS)
    eventually(lambda: holders(on_b, KEYS))

    async def come_and_go():
        await (server := IndexServer(fleet.index.url, lease=600, timeout=10)).open()
        for incarnation in range(1, 17):
            await hold(server, incarnation, 1, KEYS[:4])
        for incarnation in range(1, 17):
            await server.retire(incarnation)

    asyncio.run(come_and_go())
    eventually(lambda: listed_blocks(fleet.index) == 8)
    assert holders(on_b, KEYS) == []
    eventually(lambda: get(on_a, KEYS) and holders(on_b, KEYS) == [("a", "p", "ram", 12)], 20)


def test_slow_index_is_not_waited_for_again_and_again(fleet, start_relay):
    relay = start_relay(fleet.index.port)
    a = fleet.node("a", cluster_index=f"valkey://{relay.address}", cluster_lookup_timeout="300ms")
    put(on_a := blocks_of(a), KEYS[:8])
    relay.downstream = lambda data, _: time.sleep(0.4) or data
    fleet.index.client.config_resetstat()
    for _ in range(20):
        assert get(on_a, KEYS[:9]) == 8
        time.sleep(0.15)
    # Each question is one HMGET. So is each run of the script, which reads its own state.
    calls = fleet.index.client.info("commandstats")
    assert calls["cmdstat_hmget"]["calls"] - calls["cmdstat_zadd"]["calls"] <= 6


def test_many_calls_at_once_do_not_fail_the_index(fleet):
    a = fleet.node("a")
    client = a.client()
    first, *others = (client.namespace(str(number), 4 * KI) for number in range(256))
    for _ in range(5):
        assert first.lookup(KEYS, also=others).prefix == 0
    assert fleet.index.client.info("clients")["connected_clients"] <= 12
    assert "marked failed" not in a.log


def test_user_without_dangerous_commands_will_do(fleet):
    fleet.index.client.execute_command("ACL SETUSER tierd on >word ~tierd:* +@all -@dangerous")
    url = fleet.index.url.replace("//", "//tierd:word@")
    put(on_a := blocks_of(fleet.node("a", cluster_index=url)), KEYS)
    wait_for_peer(on_b := blocks_of(fleet.node("b", cluster_index=url)), KEYS)
    on_a.purge()
    assert holders(on_b, KEYS) == []


def test_damaged_entries_are_misses(fleet):
    a, on_b = fleet.node("a", cluster_lease="1h"), blocks_of(fleet.node("b"))
    put(blocks_of(a), KEYS)
    wait_for_peer(on_b, KEYS)
    client = fleet.index.client
    (record,) = [key for key in client.keys("*:node:*") if b'"a"' in client.get(key)]
    good = client.get(record)
    for bad in (
        b"\xff",
        b"[]",
        good.replace(b'"a"', b"7"),
        good.replace(b'"owners": [', b'"owners": [1,'),
    ):
        client.set(record, bad)
        assert holders(on_b, KEYS) == []
    client.set(record, good)
    assert holders(on_b, KEYS)
    for junk in b"", b"abc", b"\xff" * 19:
        for name in client.keys("*:blocks"):
            for field in client.hkeys(name):
                if len(field) == 16:
                    client.hset(name, field, junk)
        assert holders(on_b, KEYS) == [] and get(on_b, KEYS) == 0


def test_blocks_of_a_failed_drive_are_unlisted_until_it_works_again(fleet):
    a = fleet.node("a", FaultyDaemon, disk_size="64Mi", disk_timeout="300ms")
    on_a, on_b = blocks_of(a), blocks_of(fleet.node("b"))
    put(on_a, KEYS)
    assert on_a.demote(KEYS[4:]) == 8
    eventually(lambda: [each[2:] for each in holders(on_b, KEYS)] == [("disk", 12)])
    with a.fault("hung"):
        assert get(on_a, KEYS) == 4
        eventually(lambda: [each[2:] for each in holders(on_b, KEYS)] == [("ram", 4)])
        assert listed_blocks(fleet.index) == 4
    eventually(lambda: [each[3] for each in holders(on_b, KEYS)] == [12])
