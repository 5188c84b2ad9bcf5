"""Reading blocks from other nodes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, free_port
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.faulty import FaultyDaemon
from tests.support.fleet import blocks_of, holders, listed_blocks, wait_for_peer
from tests.support.valkey import make_certificate
from tierd.index.fleet.layout import name
from tierd_client import InvalidArgument

pytestmark = pytest.mark.fleet

KEYS = chain("a", 12)


@pytest.fixture
def behind_relay(fleet, start_relay):
    def start(**settings):
        relay = start_relay(port := free_port())
        addresses = {"cluster_listen": f"127.0.0.1:{port}", "cluster_advertise": relay.address}
        return fleet.node("a", **addresses, **settings), relay

    return start


def test_lookup_that_names_a_node_needs_no_entry_in_the_index(fleet):
    a, b = fleet.node("a", FaultyDaemon, fault="unlisted"), fleet.node("b")
    on_a, on_b, nodes = blocks_of(a), blocks_of(b), [a.client().status().fleet_id]
    for stored in 5, 12:
        put(on_a, KEYS[:stored])
        eventually(lambda n=stored: on_b.lookup(KEYS, request_id="r", nodes=nodes).prefix == n)
    assert [b.metric("lookup_blocks_total", tier=tier) for tier in ("peer", "none")] == [12, 0]
    out = bytearray(12 * on_b.block_bytes)
    assert on_b.lookup(KEYS).prefix == on_b.get(KEYS, out, request_id="another") == 0
    assert on_b.get(KEYS, out, request_id="r") == 12
    assert get(on_b, KEYS) == 12


def test_lookup_asks_only_named_nodes_that_the_index_lists(fleet):
    a, b = fleet.node("a", FaultyDaemon), fleet.node("b")
    put(blocks_of(a), KEYS[:5])
    wait_for_peer(on_b := blocks_of(b), KEYS[:5])
    a.set_fault("unlisted")
    put(blocks_of(a), unlisted := chain("b", 2))
    strangers = ["", "a", "*", a.settings["cluster_listen"], b.client().status().fleet_id]
    assert on_b.lookup(KEYS, nodes=strangers).prefix == 5  # The index still knows.
    assert on_b.lookup(unlisted, nodes=strangers).prefix == 0
    assert on_b.lookup(unlisted, nodes=[*strangers, a.client().status().fleet_id]).prefix == 2
    with pytest.raises(InvalidArgument, match="at most 64 nodes"):
        on_b.lookup(KEYS, nodes=["a"] * 65)


def test_fleet_id_outlasts_a_restart_and_its_entry_is_kept_alive(fleet):
    a = fleet.node("a", cluster_lease="1s")
    key = name(f"name:{a.client().status().fleet_id}")
    a.crash_and_restart()
    assert key == name(f"name:{a.client().status().fleet_id}")
    eventually(lambda: fleet.index.client.expire(key, 100))
    eventually(lambda: fleet.index.client.ttl(key) > 100)


def test_miss_reads_from_a_peers_ram_and_disk(fleet):
    a, b = fleet.node("a", disk_size="256Mi", ram_size="128Mi"), fleet.node("b", ram_size="128Mi")
    for size in 1, 5000, 64 * KI, 3 * MI + 1:
        on_a, on_b = blocks_of(a, size), blocks_of(b, size)
        put(on_a, KEYS[:10])
        assert on_a.demote(KEYS[3:7]) == 4
        wait_for_peer(on_b, KEYS[:10])
        assert on_b.lookup(KEYS).load_seconds > 0
        assert get(on_b, [KEYS[4], KEYS[0], KEYS[4]]) == 3
        assert get(on_b, KEYS) == 10
        assert on_b.lookup(KEYS).tiers == ["ram"] * 10 + [None] * 2
        assert on_a.lookup(KEYS[3:7]).tiers == ["disk"] * 4  # lending promotes nothing
    assert b.metric("promoted_blocks_total", tier="peer") == 40
    assert b.metric("served_blocks_total", tier="peer") >= 40
    assert a.metric("peer_sent_bytes_total") == 10 * (1 + 5000 + 64 * KI + 3 * MI + 1)
    assert get(blocks_of(b, tenant="other"), KEYS) == get(blocks_of(b, name="n"), KEYS) == 0
    assert a.metric("peer_errors_total") == b.metric("peer_errors_total") == 0


def test_chain_is_pieced_together_from_here_two_peers_and_the_shared_tier(fleet, volume):
    shared = {"shared_url": volume.path.as_uri(), "shared_size": "64Mi"}
    put(outside := blocks_of(volume.node(shared_size="64Mi")), KEYS[6:8])
    assert outside.demote(KEYS[6:8]) == 2
    put(blocks_of(fleet.node("a")), KEYS[2:6])
    put(blocks_of(fleet.node("b")), KEYS[8:])
    put(here := blocks_of(fleet.node("c", **shared, shared_lookup_timeout="5s")), KEYS[:2])
    tiers = ["ram"] * 2 + ["peer"] * 4 + ["shared"] * 2 + ["peer"] * 4
    eventually(lambda: here.lookup(KEYS).tiers == tiers)
    assert here.promote(KEYS) == get(here, KEYS) == 12


def test_chains_longer_than_ram_cross_in_both_directions_at_once(fleet):
    nodes = [fleet.node(name, ram_size="8Mi", disk_size="128Mi") for name in "ab"]
    blocks, chains = [blocks_of(node, 256 * KI) for node in nodes], [chain(n, 128) for n in "ab"]
    for own, keys in zip(blocks, chains):
        put(own, keys)
    for other, keys in zip(blocks[::-1], chains):
        wait_for_peer(other, keys)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(get, blocks[::-1] * 2, chains * 2)) == [128] * 4
    for own, node in zip(blocks, nodes):
        own.purge()
        eventually(lambda: node.metric("index_blocks") == 0)  # noqa: B023


def test_damage_on_the_wire_is_a_miss_and_ends_the_prefix(fleet, behind_relay):
    (a, relay), b = behind_relay(), fleet.node("b")
    on_a, on_b = blocks_of(a, MI), blocks_of(b, MI)
    put(on_a, KEYS[:5])
    wait_for_peer(on_b, KEYS[:5])
    mark = content(on_a, KEYS[2:3])[70_000:70_004]
    relay.downstream = lambda data, _: data.replace(mark, bytes(4))
    assert get(on_b, KEYS[:5]) == 2 and b.metric("corrupt_blocks_total", tier="peer") == 1
    relay.downstream = lambda data, _: data
    assert get(on_b, KEYS[:5]) == 5


def test_damage_on_the_peers_disk_is_a_miss(fleet):
    a, on_b = fleet.node("a", disk_size="64Mi"), blocks_of(fleet.node("b"))
    put(on_a := blocks_of(a), KEYS)
    assert on_a.demote(KEYS) == 12
    wait_for_peer(on_b, KEYS)
    with (a.disk_path / "blocks-0000").open("r+b") as file:
        file.seek(file.read().index(content(on_a, KEYS[2:3])))
        file.write(b"damage")
    assert get(on_b, KEYS) == on_b.lookup(KEYS).prefix == 2


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_dead_or_frozen_peer_is_a_miss_and_another_takes_over(fleet, fault):
    a, c = fleet.node("a", cluster_lease="1h"), fleet.node("c")
    b = fleet.node("b", cluster_lookup_timeout="1s", cluster_timeout="2s")
    put(blocks_of(a), KEYS)
    wait_for_peer(on_b := blocks_of(b), KEYS)
    with a.frozen():
        if fault == "killed":
            a.kill()
        started = time.monotonic()
        for _ in range(20):  # at most the first one waits
            assert get(on_b, KEYS) == on_b.lookup(KEYS).prefix == 0
        assert time.monotonic() - started < 10
        put(blocks_of(c), KEYS[:8])
        eventually(lambda: get(on_b, KEYS) == 8)
        eventually(lambda: b.metric("peer_errors_total"))
    if fault == "frozen":
        eventually(lambda: get(on_b, KEYS) == 12)


def test_peer_that_stalls_in_the_middle_of_a_block_leaves_nothing_behind(fleet, behind_relay):
    (a, relay), b = behind_relay(cluster_timeout="1s"), fleet.node("b", cluster_timeout="1s")
    on_a, on_b = blocks_of(a, 2 * MI), blocks_of(b, 2 * MI)
    put(on_a, KEYS)
    wait_for_peer(on_b, KEYS)
    relay.downstream = lambda data, offset: time.sleep(60 * (offset > MI)) or data
    assert get(on_b, KEYS) == 0
    eventually(lambda: b.metric("peer_errors_total", reason="timeout"))
    eventually(lambda: b.metric("index_blocks") == b.metric("used_bytes", tier="ram") == 0)
    relay.downstream = lambda data, _: data
    eventually(lambda: get(on_b, KEYS) == 12)
    on_a.purge()
    eventually(lambda: a.metric("index_blocks") == 0)


def test_peer_with_a_hung_disk_still_lends_its_ram(fleet):
    a = fleet.node("a", FaultyDaemon, disk_size="64Mi")
    on_a, on_b = blocks_of(a), blocks_of(fleet.node("b", cluster_timeout="1s"))
    put(on_a, KEYS)
    assert on_a.demote(KEYS[6:]) == 6
    wait_for_peer(on_b, KEYS)
    with a.fault("hung"):
        assert get(on_b, KEYS[6:]) == 0
        eventually(lambda: get(on_b, KEYS[:6]) == 6)


def test_node_with_another_secret_gets_and_gives_nothing(fleet, tmp_path):
    (secret := tmp_path / "other").write_text("another secret")
    a, b = fleet.node("a"), fleet.node("b", cluster_secret_file=secret)
    on_a, on_b = blocks_of(a), blocks_of(b)
    put(on_a, KEYS[:6])
    put(on_b, KEYS[6:])
    eventually(lambda: on_b.locate(KEYS) and on_a.locate(KEYS[6:]))
    assert get(on_b, KEYS) == get(on_a, KEYS[6:]) == a.metric("peer_sent_bytes_total") == 0
    assert "its cluster secret is not this node's" in b.log
    assert a.metric("peer_errors_total", reason="secret") == 2
    secret.write_bytes(b"\xef\xbb\xbf" + fleet.secret.read_bytes().strip() + b"\r\n")
    eventually(lambda: get(on_b, KEYS) == 12)


def test_tls_hides_the_bytes_and_admits_only_its_own(fleet, behind_relay, tmp_path):
    def tls(name):
        cert, key = make_certificate(tmp_path, name)
        return {"cluster_tls_cert_file": cert, "cluster_tls_key_file": key}

    a, relay = behind_relay(**(ours := tls("ours")))
    put(on_a := blocks_of(a, MI), KEYS)
    wait_for_peer(on_b := blocks_of(b := fleet.node("b", **ours), MI), KEYS)
    assert get(on_b, KEYS) == 12
    assert len(relay.seen) > 12 * MI and content(on_a, KEYS[:1])[:32] not in relay.seen
    b.stop()
    for settings in tls("theirs"), {}:
        c = fleet.node("c", cluster_timeout="1s", **settings)
        assert get(blocks_of(c, MI), KEYS) == 0
        eventually(lambda: "cannot use the peer" in c.log)  # noqa: B023
    assert "key that matches" in a.refusal(
        socket=a.folder / "other.sock", cluster_tls_key_file=tmp_path / "theirs.key"
    )


def test_node_without_a_listener_reads_but_is_not_read(fleet):
    a, b = fleet.node("a"), fleet.node("b", cluster_listen="off")
    on_a, on_b = blocks_of(a), blocks_of(b)
    put(on_a, KEYS[:6])
    put(on_b, KEYS[6:])
    eventually(lambda: on_a.locate(KEYS[6:]) and get(on_b, KEYS) == 12)
    assert get(on_a, KEYS) == 6


@pytest.mark.parametrize("holder", ["peer", "shared"])
def test_long_call_finds_all_that_short_ones_would(fleet, volume, holder):
    """The whole call takes longer than the timeout, which bounds only each answer."""
    if holder == "peer":
        a, b = fleet.node("a", ram_size="320Mi"), fleet.node("b", cluster_lookup_timeout="250ms")
    else:
        a, b = volume.node(ram_size="320Mi"), volume.node(shared_lookup_timeout="250ms")
    keys = chain("a", 8192)
    stored = keys if holder == "peer" else keys[-64:]  # Files are slow to write.
    for number in range(8):
        blocks_of(a, 1, f"m{number}").put(stored, bytes(len(stored)))
    if holder == "peer":
        eventually(lambda: listed_blocks(fleet.index) == 8 * 8192, 60)
    else:
        a.wait_until_written()
    first, *also = (blocks_of(b, 1, f"m{number}") for number in range(8))
    # A loaded test machine can make even one answer late.
    eventually(lambda: first.lookup(keys, also=also).tiers.count(holder) == len(stored))
    if holder == "peer":
        eventually(lambda: [each[3] for each in holders(first, keys, also=also)] == [2048])
        eventually(lambda: first.get(keys, bytearray(8192)) == 8192)


def test_peer_with_a_name_that_cannot_be_resolved_is_a_miss(fleet):
    put(blocks_of(fleet.node("a", cluster_advertise="a..localhost:1")), KEYS)
    blocks = blocks_of(b := fleet.node("b"))
    eventually(lambda: blocks.locate(KEYS))
    assert blocks.lookup(KEYS).prefix == get(blocks, KEYS) == 0
    assert "cannot use the peer at a..localhost:1" in b.log
