"""After a purge, nothing of the purged blocks stays on a drive, and the other blocks are whole."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.data import KI, MI, chain, get, put
from tests.support.forked import ForkedFaultyDaemon
from tests.support.keys import findable, secrets_of, tier_status, wait_until_clean, with_keys
from tierd.store.restart.snapshot import Snapshot
from tierd_client import Refused

KEYS, OTHERS = chain("a", 12), chain("b", 12)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(False, ForkedFaultyDaemon, disk_size="16Mi", ram_refill="off")


def store_in_turns(daemon):
    """Returns a doomed tenant's blocks, and those of another that lie between them."""
    doomed = daemon.client(tenant="doomed-tenant").namespace("doomed-name", 100 * KI)
    kept = daemon.client().namespace("m", 100 * KI)
    for key, other in zip(KEYS, OTHERS):
        put(doomed, [key])
        put(kept, [other])
    assert doomed.demote(KEYS) == kept.demote(OTHERS) == 12
    return doomed, kept


def left_of(daemon, blocks):
    return findable(daemon.disk_path, secrets_of(blocks, KEYS, "doomed-tenant"))


@pytest.mark.parametrize("fault", ["", "plain_file_system"])
def test_purge_leaves_no_bytes_keys_or_names(daemon, fault):
    daemon.set_fault(fault)
    doomed, kept = store_in_turns(daemon.start())
    assert doomed.pin(KEYS[:2]) == 2
    daemon.restart()  # The state file now has keys too.
    assert left_of(daemon, doomed) == {"start", "end", "key", "doomed-name", "doomed-tenant"}
    assert not daemon.metric("unwiped_bytes")
    doomed.purge()
    wait_until_clean(daemon)
    assert left_of(daemon, doomed) == set() and get(kept, OTHERS) == 12
    daemon.crash_and_restart()
    assert get(kept, OTHERS) == 12 and not daemon.metric("unwiped_bytes")


def test_policys_hashes_of_evicted_keys_are_not_saved_after_a_purge(daemon):
    def saved_hashes():
        daemon.stop()
        groups = Snapshot.decode((daemon.disk_path / "state").read_bytes()).groups
        daemon.start()
        return sum(len(group.get("_ghosts", ())) for group in groups.values())

    doomed, _ = store_in_turns(daemon.start())
    assert saved_hashes() == 24
    doomed.purge()
    assert saved_hashes() == 0


def test_purge_gives_back_the_space_of_encrypted_blocks(daemon):
    doomed, kept = store_in_turns(daemon.start(**with_keys(daemon.folder, "a")))
    doomed.purge()
    wait_until_clean(daemon)
    data = (daemon.disk_path / "blocks-0000").read_bytes()
    blocks = [data[at : at + 100 * KI] for at in range(0, len(data), 100 * KI)]
    assert sorted(map(any, blocks)) == [False] * 12 + [True] * 12 and get(kept, OTHERS) == 12


def test_blocks_that_were_evicted_before_the_purge_are_wiped_too(daemon):
    token = daemon.folder / "token"
    token.write_text("secret")
    tenants = f"{{doomed-tenant: {{token_file: {token}, disk_quota: QUOTA}}}}"
    daemon.start(tenants=tenants.replace("QUOTA", "8Mi"))
    client = daemon.client(tenant="doomed-tenant", token="secret")
    put(doomed := client.namespace("doomed-name", 100 * KI), KEYS)
    assert doomed.demote(KEYS) == 12
    daemon.crash_and_restart(tenants=tenants.replace("QUOTA", "4Ki"))
    assert doomed.lookup(KEYS).tiers == [None] * 12 and "start" in left_of(daemon, doomed)
    client.purge_tenant()
    eventually(lambda: not daemon.metric("unwiped_bytes"))
    assert left_of(daemon, doomed) == {"doomed-tenant"}  # The state names every listed tenant.


def test_status_shows_what_is_left_and_a_crash_or_an_error_only_delays_it(daemon):
    doomed, kept = store_in_turns(daemon.start())
    with daemon.fault("wipe_error"):
        doomed.purge()
        assert tier_status(daemon, "disk").unwiped_bytes >= 1200 * KI
        eventually(lambda: "cannot wipe" in daemon.log)
        assert daemon.metric("unwiped_bytes") >= 1200 * KI and not daemon.metric("tier_failed")
        assert "left to wipe" in tierd("status", "--address", daemon.address).stdout
        daemon.kill()
    assert "start" in left_of(daemon, doomed)
    wait_until_clean(daemon.start())
    assert left_of(daemon, doomed) == set() and get(kept, OTHERS) == 12


@pytest.mark.abuse
def test_wipes_harm_no_block_that_is_written_meanwhile(daemon):
    daemon.start(disk_size="64Mi", ram_size="8Mi")

    def work(size):
        blocks, chance = daemon.client().namespace("m", size), random.Random(size)
        for turn in range(60):
            put(blocks, own := chain(turn, chance.randint(1, MI // size)))
            if chance.random() < 0.3:
                blocks.purge()
            else:
                assert blocks.demote(own) == get(blocks, own) == len(own)
        return blocks

    with ThreadPoolExecutor() as threads:
        spaces = list(threads.map(work, (12 * KI, 100 * KI, 500 * KI)))
    wait_until_clean(daemon)
    daemon.crash_and_restart()
    for blocks in spaces:
        for own in (chain(turn, MI // blocks.block_bytes) for turn in range(60)):
            assert blocks.lookup(own).prefix == get(blocks, own)
        blocks.purge()
    wait_until_clean(daemon)
    assert not daemon.metric("corrupt_blocks_total")
    assert not (daemon.disk_path / "blocks-0000").read_bytes().strip(b"\0")


def test_zeros_are_not_written_twice(daemon):
    daemon.set_fault("plain_file_system")
    doomed, _ = store_in_turns(daemon.start())
    doomed.purge()
    wait_until_clean(daemon)
    written = (daemon.disk_path / "blocks-0000").stat().st_mtime_ns
    doomed.purge()
    wait_until_clean(daemon)
    assert (daemon.disk_path / "blocks-0000").stat().st_mtime_ns == written


@pytest.mark.abuse
def test_hung_upload_of_purged_blocks_delays_no_wipe(volume):
    daemon = volume.node(ForkedFaultyDaemon, disk_size="16Mi")
    with daemon.fault("hung_mount_writes"):
        client = daemon.client(tenant="doomed-tenant", timeout=2)
        put(doomed := client.namespace("doomed-name", 100 * KI), KEYS)
        daemon.wait_until_hanging()
        eventually(lambda: "start" in left_of(daemon, doomed))
        with pytest.raises(Refused, match="purge again"):
            doomed.purge()
        wait_until_clean(daemon)
        assert left_of(daemon, doomed) == set()


@pytest.mark.fleet
def test_another_nodes_purge_wipes_what_this_one_had_evicted(fleet):
    daemon = fleet.node("a", disk_size="16Mi")
    doomed, kept = store_in_turns(daemon)
    for turn in range(140):
        put(kept, [*OTHERS, *(own := chain(turn, 1))])
        assert kept.demote(own) == 1
    assert doomed.lookup(KEYS).tiers == [None] * 12 and not (daemon.disk_path / "wiped").exists()
    fleet.node("b").client(tenant="doomed-tenant").purge_tenant()
    eventually((daemon.disk_path / "wiped").exists)
    assert not left_of(daemon, doomed) & {"start", "end", "key"}
