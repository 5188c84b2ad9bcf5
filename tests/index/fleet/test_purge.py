"""A purge reaches every node."""

import json
import shutil
import time

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.data import chain, get, put
from tests.support.faulty import FaultyDaemon
from tests.support.fleet import blocks_of, holders, listed_blocks, wait_for_peer
from tests.support.raw import Raw
from tests.support.tools import SAMPLES
from tierd.core.blocks import NamespaceId, scopes
from tierd.index.fleet.layout import name
from tierd_client import Refused
from tierd_client.router import StoredModel

pytestmark = pytest.mark.fleet

KEYS = chain("a", 12)


@pytest.mark.parametrize("whole_tenant", [False, True])
def test_purge_is_done_on_every_live_node_when_it_returns(fleet, whole_tenant):
    a, b = fleet.node("a"), fleet.node("b", disk_size="64Mi")
    on_a, on_b, spared = blocks_of(a), blocks_of(b), blocks_of(b, tenant="other")
    for blocks in on_b, spared, blocks_of(b, name="n"):
        put(blocks, KEYS)
    on_b.report("holds", KEYS)
    assert on_b.pin(KEYS[:2]) == 2 and on_b.demote(KEYS[6:]) == 6
    wait_for_peer(on_a, KEYS)
    a.client().purge_tenant() if whole_tenant else on_a.purge()
    assert holders(on_a, KEYS) == holders(on_b, KEYS) == []
    assert get(on_a, KEYS) == get(on_b, KEYS) == 0
    assert get(spared, KEYS) == 12 and get(blocks_of(b, name="n"), KEYS) == 12 * (not whole_tenant)
    put(on_b, KEYS[:3])
    wait_for_peer(on_a, KEYS[:3])
    b.wait_until_written()
    b.crash_and_restart()
    assert eventually(lambda: get(on_a, KEYS)) == get(blocks_of(b), KEYS) == 3


@pytest.mark.parametrize("also_lost", ["nothing", "the index", "the index and the purger"])
def test_purge_reaches_a_node_that_was_down(fleet, also_lost):
    a, b = (fleet.node(name, disk_size="64Mi", cluster_lease="1s") for name in "ab")
    put(blocks_of(b), KEYS)
    put(blocks_of(b, name="spared"), KEYS)
    b.wait_until_written()
    b.kill()
    blocks_of(a).purge()
    if also_lost != "nothing":
        if "purger" in also_lost:
            a.kill()
        fleet.index.client.flushall()
        if "purger" in also_lost:
            a.start()
        eventually(lambda: fleet.index.client.exists(name("generations")))
    b.start()
    assert get(blocks_of(b), KEYS) == get(blocks_of(a), KEYS) == 0
    assert get(blocks_of(b, name="spared"), KEYS) == 12


def test_node_cut_off_from_the_index_learns_from_the_peer_that_asks(fleet, start_relay):
    relay = start_relay(fleet.index.port)
    b = fleet.node("b", cluster_index=f"valkey://{relay.address}", cluster_lease="1h")
    on_a, on_b = blocks_of(fleet.node("a", cluster_timeout="1s")), blocks_of(b)
    put(on_b, KEYS)
    wait_for_peer(on_a, KEYS)
    relay.close()
    on_a.purge()
    assert get(on_b, KEYS) == 12 and holders(on_a, KEYS)  # neither b nor the index knows yet
    assert get(on_a, KEYS) == get(on_b, KEYS) == 0


def test_purge_that_the_index_missed_says_so_and_follows_later(fleet):
    a, on_b = fleet.node("a"), blocks_of(fleet.node("b"))
    put(on_a := blocks_of(a), KEYS)
    put(on_b, KEYS)
    fleet.index.kill()
    with pytest.raises(Refused, match="the fleet index has not recorded that"):
        on_a.purge()
    assert get(on_a, KEYS) == 0
    fleet.index.start()
    eventually(lambda: get(on_b, KEYS) == 0)


def test_index_that_is_full_still_tells_of_purges(fleet):
    a, b = fleet.node("a"), fleet.node("b", disk_size="64Mi")
    put(blocks_of(b), KEYS)
    assert b.stop() == 0
    blocks_of(a).purge()
    fleet.index.client.config_set("maxmemory", 1)
    assert get(blocks_of(b.start()), KEYS) == 0
    assert "maxmemory" in b.client().status().tiers[3].error


def test_purge_says_how_many_nodes_have_not_confirmed_it(fleet):
    a, b = fleet.node("a", cluster_timeout="2s"), fleet.node("b", cluster_lease="1h")
    put(on_b := blocks_of(b), KEYS)
    wait_for_peer(blocks_of(a), KEYS)
    with Raw(a) as raw:
        with b.frozen():
            assert raw.call("Purge", whole_tenant=True).nodes_behind == 1
        eventually(lambda: get(on_b, KEYS) == 0)
        assert raw.call("Purge", whole_tenant=True).nodes_behind == 0


def test_client_and_command_pass_on_the_nodes_that_are_behind(fleet, caplog):
    a, b = fleet.node("a", cluster_timeout="500ms"), fleet.node("b", cluster_lease="1h")
    put(blocks := blocks_of(a), KEYS)
    command = "purge", "--address", a.address, "--whole-tenant"
    with b.frozen():
        purged = blocks.purge()
        assert (purged, purged.nodes_behind) == (12, 1) and "1 other node" in caplog.text
        assert a.client().purge_tenant().nodes_behind == 1
        assert StoredModel("m", namespaces=[blocks]).purge().nodes_behind == 1
        assert json.loads(tierd(*command, "--json").stdout) == {"count": 0, "nodes_behind": 1}
        assert "not confirmed it yet: 1" in tierd(*command).stdout
    eventually(lambda: tierd(*command).stdout == "purged 0 blocks\n")


def test_purge_of_very_many_blocks_unlists_them_and_spares_the_rest(fleet):
    a, b = fleet.node("a", ram_size="320Mi"), fleet.node("b")
    many, keys = blocks_of(a, 1), [at.to_bytes(16) for at in range(70_000)]
    many.put(keys, bytes(len(keys)))
    put(blocks_of(a), KEYS)
    eventually(lambda: listed_blocks(fleet.index) == 70_012, 30)
    blocks_of(b, 1).purge()
    assert holders(blocks_of(b, 1), keys) == []
    wait_for_peer(blocks_of(b), KEYS)
    eventually(lambda: listed_blocks(fleet.index) == 12, 30)


def test_purge_holds_after_one_from_a_node_whose_clock_is_ahead(fleet):
    on_a, on_b = blocks_of(fleet.node("a")), blocks_of(b := fleet.node("b"))
    scope = scopes(NamespaceId("default", "m", on_a.block_bytes))[1]
    tomorrow = time.time_ns() // 1000 + 86_400_000_000
    fleet.index.client.hset(name("generations"), scope, tomorrow)
    for _ in range(2):
        put(on_b, KEYS)
        on_a.purge()
        assert b.metric("used_bytes", tier="ram") == 0
    assert int(fleet.index.client.hget(name("generations"), scope)) == tomorrow + 2
    put(on_b, KEYS)
    eventually(lambda: get(on_a, KEYS) == 12)


def test_purge_crosses_between_the_fleet_and_the_shared_tier(fleet, volume):
    shared = {"shared_url": volume.path.as_uri(), "shared_size": "256Mi"}
    both = blocks_of(fleet.node("both", **shared, shared_lookup_timeout="5s"))
    in_fleet, on_volume = blocks_of(fleet.node("fleet")), blocks_of(volume.node())
    for purger in both, in_fleet, on_volume:
        for blocks in both, in_fleet, on_volume:
            put(blocks, KEYS)
        assert both.demote(KEYS) == 12
        purger.purge()
        eventually(lambda: not any(get(each, KEYS) for each in (both, in_fleet, on_volume)))


def test_sample_file_of_generations_is_given_to_the_index(fleet):
    a = fleet.node("a", started=False, disk_size="64Mi")
    a.disk_path.mkdir()
    shutil.copy(SAMPLES / "generations-1.json", a.disk_path / "generations")
    a.start()
    scope = scopes(NamespaceId("default", "purged", 100))[1]
    assert int(fleet.index.client.hget(name("generations"), scope)) > 1_700_000_000_000_000


def test_damaged_file_of_generations_is_ignored(fleet):
    a = fleet.node("a", disk_size="64Mi")
    blocks_of(a).purge()
    put(blocks_of(a), KEYS)
    for junk in b"\xff\0", b"[1]", b'{"a": "b", "c": 1e400}':
        assert a.stop() == 0
        (a.disk_path / "generations").write_bytes(junk)
        assert get(blocks_of(a.start()), KEYS) == 12


def test_purge_whose_generations_cannot_be_saved_says_so_until_they_are(fleet):
    a = fleet.node("a", disk_size="64Mi")
    (obstacle := a.disk_path / "generations.new").mkdir()
    with pytest.raises(Refused, match=r"cannot write .*generations.* purge again"):
        blocks_of(a).purge()
    assert "generations" in a.client().status().tiers[2].error
    obstacle.rmdir()
    eventually(lambda: not a.client().status().tiers[2].error)
    assert scopes(NamespaceId("default", "m", 65_536))[1] in obstacle.with_suffix("").read_text()
    blocks_of(a).purge()


def test_generations_are_not_written_to_the_folder_that_an_unmounted_drive_leaves(fleet):
    a, b = fleet.node("a", disk_size="64Mi"), fleet.node("b")
    a.disk_path.rename(a.folder / "away")  # a stand-in for umount
    a.disk_path.mkdir()
    blocks_of(b).purge()
    eventually(lambda: "cannot write" in a.log)
    assert not list(a.disk_path.iterdir())


def test_purge_of_many_namespaces_unlists_them_before_it_returns(fleet):
    a, b = fleet.node("a"), fleet.node("b")
    client = b.client()
    for number in range(300):
        put(client.namespace(f"m{number}", 1), KEYS)
    eventually(lambda: listed_blocks(fleet.index) == 3600)
    a.client().purge_tenant()
    assert listed_blocks(fleet.index) == 0


def test_blocks_stored_after_a_purge_and_a_step_back_of_the_clock_outlive_a_restart(fleet):
    a = fleet.node("a", FaultyDaemon, clock=0, disk_size="64Mi")
    blocks_of(a).purge()
    a.set_clock(-3600)
    a.crash_and_restart()
    put(blocks := blocks_of(a), KEYS)
    assert blocks.demote(KEYS) == 12
    a.crash_and_restart()
    assert get(blocks_of(a), KEYS) == 12
