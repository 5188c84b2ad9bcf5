"""A drain makes every block safe elsewhere, or says exactly how many are not."""

import json
import time
from contextlib import closing

import pytest

from tests.cli.commands import report, tenants_config
from tests.support.daemon import eventually, tierd
from tests.support.data import KI, MI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tests.support.fleet import blocks_of, wait_for_peer
from tests.support.traffic import both_policies
from tierd_client import Refused

in_fleet = pytest.mark.fleet
CHAINS = [chain(name, 16) for name in range(8)]  # Each takes 1Mi.


def fill(blocks, chains=CHAINS):
    """The last chain is the hottest."""
    for keys in chains:
        put(blocks, keys)
        time.sleep(0.03)
    return blocks


def drain(client):
    *_, end = client.drain()
    assert end.finished
    return end


def test_blocks_that_the_shared_tier_never_got_or_has_lost_reach_it(volume, start_daemon):
    lone = start_daemon(ram_size="2Mi", disk_size="64Mi")
    fill(blocks_of(lone))
    with pytest.raises(Refused, match="nowhere to drain to"):
        drain(lone.client())
    put(blocks_of(lone, 100, tenant="other"), CHAINS[0][4:], CHAINS[0][3])
    lone.restart(shared_url=volume.path.as_uri(), shared_size="64Mi", shared_lookup_timeout="10s")
    for _ in range(2):
        result = tierd("drain", "--address", lone.address)
        assert result.returncode == 0 and result.stdout.startswith("140 blocks (8")
        assert len(volume.files()) == 140
        volume.file_of(CHAINS[3][5]).unlink()
    assert report(lone, "drain")["left_blocks"] == 0
    lone.kill()
    new = volume.node()
    assert [get(blocks_of(new), keys) for keys in CHAINS] == [16] * 8
    assert get(blocks_of(new, 100, tenant="other"), CHAINS[0][4:]) == 12


def test_small_shared_tier_keeps_the_hottest_and_the_rest_is_reported(volume, start_daemon):
    """The restart leaves every block owed, and writing those must not undo what the drain says."""
    lone = start_daemon(kind=FaultyDaemon, fault="slow_mount_writes", disk_size="64Mi")
    blocks = fill(blocks_of(lone), CHAINS[:-1])
    time.sleep(0.3)
    fill(blocks, CHAINS[-1:])
    lone.restart(shared_url=volume.path.as_uri(), shared_size="4Mi", shared_lookup_timeout="10s")
    result = tierd("drain", "--address", lone.address, "--json")
    end = json.loads(result.stdout)
    assert result.returncode == 1 and "no more room" in end["problems"][0]
    kept = set(volume.files())
    assert end["blocks"] == len(kept) == 128 - end["left_blocks"] < 64
    assert kept > set(map(volume.file_of, CHAINS[-1]))
    lone.stop()  # It first writes all that it owes.
    assert set(volume.files()) == kept


def test_interrupted_drain_stops_and_can_run_again_and_a_failed_tier_is_named(volume):
    daemon = volume.node(FaultyDaemon, fault="full_mount", disk_size="64Mi", shared_timeout="1s")
    for number, keys in enumerate(CHAINS):  # Each namespace is a step of its own.
        put(blocks_of(daemon, name=f"m{number}"), keys)
    end = drain(client := daemon.client())
    assert (end.blocks, end.left_blocks) == (0, 128) and "No space left" in end.problems[0]
    daemon.set_fault("")
    eventually(lambda: len(volume.files()) == 128)
    for file in volume.files():
        file.unlink()
    with daemon.fault("hung_mount_writes"), closing(client.drain()) as reports:
        first = next(each for each in reports if each.step == "copying to the shared tier")
        assert first.total_bytes == 8 * MI
        reports.close()
        time.sleep(0.3)  # The daemon hears of it before the writes go on.
    eventually(lambda: not daemon.metric("tier_failed"))
    daemon.wait_until_written()
    assert len(volume.files()) < 128
    assert drain(client).blocks == len(volume.files()) == 128


@pytest.mark.abuse
def test_puts_that_outpace_the_shared_tier_do_not_stall_a_drain(volume, start_daemon):
    lone = start_daemon(kind=FaultyDaemon, fault="slow_mount_writes", disk_size="256Mi")
    fill(blocks_of(lone))
    lone.restart(shared_url=volume.path.as_uri(), shared_size="4Mi", shared_lookup_timeout="10s")
    live, rounds = blocks_of(lone, 4 * KI, name="live"), set()
    for number, each in enumerate(lone.client().drain()):
        if each.step == "copying to the shared tier":
            rounds.add(each.total_bytes)
        if len(rounds) == 2 or number == 200:
            break
        put(live, chain(f"new {number}", 64))
    assert len(rounds) == 2
    lone.kill()


def test_block_that_cannot_pass_through_ram_is_reported(volume, start_daemon):
    lone = start_daemon(ram_size="16Mi", disk_size="64Mi")
    put(blocks_of(lone, 4 * MI, name="big"), chain("big", 2))
    put(blocks_of(lone), CHAINS[0])
    lone.restart(ram_size="2Mi", shared_url=volume.path.as_uri(), shared_size="64Mi")
    end = drain(lone.client())
    assert (end.blocks, end.left_blocks) == (16, 2) and "RAM had no room" in end.problems[0]
    lone.kill()


def test_failed_shared_tier_is_not_safe_while_the_node_owes_it_blocks(volume):
    """Once it works again, those would evict the blocks that it has."""
    daemon = volume.node(FaultyDaemon, disk_size="64Mi", shared_size="4Mi")
    blocks = fill(blocks_of(daemon), CHAINS[:2])
    daemon.wait_until_written()
    with daemon.fault("full_mount"):
        fill(blocks, CHAINS[2:])
        end = drain(daemon.client())
    assert (end.blocks, end.left_blocks) == (0, 128) and "No space left" in end.problems[0]


@in_fleet
def test_peers_take_the_blocks_to_disk_and_a_node_that_has_drained_takes_none(fleet):
    a, b = (fleet.node(name, ram_size="4Mi", disk_size="64Mi") for name in "ab")
    fill(a.client().namespace("m", 64 * KI, model="llama"))
    assert (drain(a.client()).blocks, drain(a.client()).blocks) == (128, 128)
    assert a.metric("peer_sent_bytes_total") == 8 * MI

    end = drain(b.client())
    assert (end.blocks, end.left_blocks) == (0, 128) and "leaving too" in end.problems[0]
    c = fleet.node("c")
    eventually(lambda: len(b.client().status(fleet=True).nodes) == 3)
    assert drain(b.client()).blocks == 128
    assert c.client().status().namespaces[0].namespace.model == "llama"
    a.kill()
    c.kill()
    b.crash_and_restart()
    assert [get(blocks_of(b), keys) for keys in CHAINS] == [16] * 8


@in_fleet
def test_drain_keeps_to_quotas_and_displaces_only_colder_blocks(fleet, tmp_path):
    config = tenants_config(tmp_path)
    tight = tmp_path / "tight.yaml"
    tight.write_text(config.read_text().replace("blue: {", "blue: {disk_quota: 4Mi, "))
    a = fleet.node("a", config=config)
    b = fleet.node("b", config=tight, ram_size="8Mi", disk_size="64Mi")
    blue, acme = ({"tenant": name, "token": name} for name in ("blue", "acme"))
    own = fill(blocks_of(b, name="own", **blue), CHAINS[:2])
    time.sleep(1)  # A block gives way only if it is clearly older.
    fill(blocks_of(a, **acme), CHAINS[:2])
    fill(blocks_of(a, **blue))
    assert get(own, CHAINS[1]) == 16

    end = drain(a.client(**blue))
    assert (end.blocks, end.left_blocks) == (48, 80)
    assert "quota" in end.problems[0]
    assert b.metric("tenant_used_bytes", tenant="blue", tier="disk") <= 4 * MI
    assert b.metric("tenant_used_bytes", tenant="acme") == 0
    a.kill()
    b.crash_and_restart()
    assert [get(own, keys) for keys in CHAINS[:2]] == [0, 16]
    assert [get(blocks_of(b, **blue), keys) for keys in CHAINS[-3:]] == [16] * 3


@in_fleet
def test_blocks_that_a_get_reads_from_a_peer_reach_the_disk(fleet):
    a, b = fleet.node("a"), fleet.node("b", ram_size="8Mi", disk_size="64Mi")
    put(blocks_of(a), keys := chain("long", 100))
    wait_for_peer(blocks := blocks_of(b), keys)
    assert get(blocks, keys) == 100
    eventually(lambda: b.metric("used_bytes", tier="disk") == 100 * 64 * KI)
    a.kill()
    b.crash_and_restart()
    assert get(blocks, keys) == 100


@in_fleet
def test_drained_blocks_keep_their_age(fleet):
    """So the peer evicts them before its own hotter ones, and gives their room to a hotter node."""
    cold, hot = fleet.node("cold"), fleet.node("hot")
    fill(blocks_of(cold, name="cold"), CHAINS[:4])
    assert drain(hot.client()).blocks == 0  # It takes no blocks from now on.
    peer = fleet.node("peer", ram_size="4Mi", disk_size="10Mi")
    own = fill(blocks_of(peer, name="own"), CHAINS[:2])
    eventually(lambda: len(cold.client().status(fleet=True).nodes) == 3)
    assert drain(cold.client()).blocks == 64
    time.sleep(0.5)
    fill(blocks_of(hot, name="hot"), CHAINS[:4])
    assert drain(hot.client()).blocks == 64
    cold.kill()
    hot.kill()
    assert [get(own, keys) for keys in CHAINS[:2]] == [16, 16]


@in_fleet
@both_policies
def test_new_puts_evict_cold_drained_blocks_before_the_peers_own(fleet, policy):
    fill(blocks_of(cold := fleet.node("cold"), name="cold"), CHAINS[:4])
    peer = fleet.node("peer", ram_size="2Mi", disk_size="10Mi", disk_policy=policy)
    own = fill(blocks_of(peer, name="own"), CHAINS[:3])
    eventually(lambda: len(cold.client().status(fleet=True).nodes) == 2)
    assert drain(cold.client()).blocks == 64
    cold.kill()
    fill(blocks_of(peer, name="new"), CHAINS[:5])
    peer.wait_until_written()
    assert [get(own, keys) for keys in CHAINS[:3]] == [16] * 3
    assert not get(blocks_of(peer, name="cold"), CHAINS[0])


@in_fleet
def test_slow_peer_and_evictions_during_the_drain_do_not_end_it(fleet):
    a, b = fleet.node("a", ram_size="8Mi", cluster_lookup_timeout="250ms"), fleet.node("b")
    blocks = fill(blocks_of(a))
    for keys in CHAINS:
        put(blocks_of(b), keys[:1])
    eventually(lambda: len(a.client().status(fleet=True).nodes) == 2)
    eventually(lambda: len(blocks.locate(CHAINS[-1])) == 2)
    reports = a.client().drain()
    with b.frozen():
        next(reports)
        time.sleep(0.3)
        put(blocks, chain("new", 64))
    *_, end = reports
    assert end.left_blocks == 0 and end.blocks == a.client().status().tiers[1].blocks
    assert b.metric("peer_errors_total") == 0


def test_blocks_that_a_later_round_evicts_are_not_counted_as_safe(volume):
    daemon = volume.node(FaultyDaemon, disk_size="64Mi", shared_size="6Mi")
    blocks = fill(blocks_of(daemon), CHAINS[:4])
    daemon.wait_until_written()
    volume.file_of(CHAINS[0][0]).unlink()
    reports = daemon.client().drain()
    with daemon.fault("hung_mount_writes"):
        next(reports)
        fill(blocks, CHAINS[4:])
    *_, end = reports
    assert end.blocks == len(volume.files()) == 128 - end.left_blocks < 96


def test_slow_answers_of_the_shared_tier_are_not_misses(volume):
    daemon = volume.node(FaultyDaemon, shared_lookup_timeout="1ms")
    fill(blocks_of(daemon))
    assert drain(daemon.client()).blocks == 128
