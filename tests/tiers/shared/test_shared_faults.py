"""A shared volume that hangs, fills or is unmounted, and nodes whose clocks jump."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tests.tiers.shared.test_shared import KEYS, blocks_of, tier
from tierd.tiers.shared.file.layout import Layout
from tierd_client import Refused

pytestmark = pytest.mark.abuse


def test_hung_mount_costs_only_misses_and_is_made_up_from_disk(volume):
    settings = {"shared_timeout": "2s", "shared_lookup_timeout": "200ms", "ram_size": "8Mi"}
    daemon = volume.node(FaultyDaemon, disk_size="128Mi", **settings)
    blocks, keys = blocks_of(daemon, timeout=10), chain("flood", 300)
    with daemon.fault("hung_mount"):
        put(blocks, keys)
        assert blocks.lookup([*keys, *KEYS]).prefix == get(blocks, [*keys, *KEYS]) == 300
        eventually(lambda: "has not answered for 2s" in tier(daemon).error)
        assert blocks.demote(keys) == 300
        with pytest.raises(Refused, match=r"shared tier has not recorded .* purge again"):
            blocks_of(daemon, "other").purge()
        assert daemon.metric("shared_deferred_blocks_total") > 0
    eventually(lambda: len(volume.files()) == 300, 30)
    assert tier(daemon, 1).blocks == 0, "making up promotes nothing"
    assert get(blocks_of(volume.node()), keys) == 300
    with daemon.fault("hung_mount"):
        put(blocks, KEYS)
        assert daemon.stop() == 0


def test_daemon_starts_on_a_hung_mount_and_uses_it_once_it_answers(volume):
    daemon = volume.node(FaultyDaemon, fault="hung_mount")
    put(blocks := blocks_of(daemon), KEYS)
    assert get(blocks, KEYS) == 5
    daemon.set_fault("")
    eventually(lambda: len(volume.files()) == 5)


def test_full_volume_still_serves_and_ram_takes_puts(volume):
    daemon = volume.node(FaultyDaemon, ram_size="4Mi")
    put(blocks := blocks_of(daemon), KEYS)
    assert blocks.demote(KEYS) == 5
    with daemon.fault("full_mount"):
        put(blocks, chain("flood", 100))
        eventually(lambda: "No space left" in tier(daemon).error)
        assert get(blocks, KEYS) == 5
        with pytest.raises(Refused, match="marked failed"):
            blocks.demote(KEYS)
    eventually(lambda: not tier(daemon).error)
    assert len(daemon.log.splitlines()) < 6


def test_unexpected_error_from_the_backend_fails_the_tier_only_while_it_lasts(volume):
    daemon = volume.node(FaultyDaemon)
    put(blocks := blocks_of(daemon), KEYS)
    assert blocks.demote(KEYS) == 5
    with daemon.fault("odd_mount"):
        assert get(blocks, KEYS) == 0
        put(blocks, later := chain("later", 3))
        assert "ValueError('nobody expected this')" in tier(daemon).error
        with pytest.raises(Refused, match="purge again"):
            blocks_of(daemon, "other").purge()
    eventually(lambda: len(volume.files()) == 8)
    assert get(blocks, KEYS) == 5 and blocks.demote(later) == 3
    assert blocks.purge() == 5 and not volume.files()


@pytest.mark.parametrize("was_used", [False, True])
def test_nothing_is_written_to_the_folder_that_an_unmounted_volume_leaves(volume, was_used):
    under, away = volume.path.with_name("under"), volume.path.with_name("away")
    Layout(under).create() if was_used else under.mkdir()
    daemon, before = volume.node(), sorted(under.rglob("*"))
    put(blocks := blocks_of(daemon), KEYS)
    put(doomed := blocks_of(daemon, "doomed"), KEYS)
    assert blocks.demote(KEYS) == doomed.demote(KEYS) == 5
    with daemon.frozen():  # a stand-in for umount
        volume.path.rename(away)
        under.rename(volume.path)
    put(blocks, later := chain("later", 3))
    with pytest.raises(Refused, match="purge again"):
        doomed.purge()
    eventually(lambda: "no longer on the volume" in tier(daemon).error)
    assert daemon.metric("tier_failed", tier="shared") == 1
    with daemon.frozen():
        assert sorted(volume.path.rename(under).rglob("*")) == before
        away.rename(volume.path)
    eventually(lambda: not tier(daemon).error and len(volume.files()) == 8)
    other = volume.node()
    assert get(blocks_of(other), KEYS + later) == 8 and get(blocks_of(other, "doomed"), KEYS) == 0


@pytest.mark.parametrize("what", ["its files", "its folder"])
def test_volume_that_is_cleared_by_hand_is_set_up_again(volume, what):
    put(blocks := blocks_of(daemon := volume.node()), KEYS)
    assert blocks.demote(KEYS) == 5
    with daemon.frozen():
        for path in list(volume.path.iterdir()) if what == "its files" else [volume.path]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    put(blocks, KEYS)
    eventually(lambda: len(volume.files()) == 5)


@pytest.mark.parametrize("restart", [True, False])
def test_new_blocks_are_kept_after_a_purge_and_a_step_back_of_the_clock(volume, restart):
    daemon = volume.node(FaultyDaemon, clock=0, shared_size="8Mi")
    blocks_of(daemon).purge()
    for number in range(16):  # fills the volume
        put(old := blocks_of(daemon, "old"), keys := chain(number, 5))
        assert old.demote(keys) == 5
    daemon.set_clock(-3600)
    if restart:
        daemon.crash_and_restart()
    blocks, chains = blocks_of(daemon), [chain(f"new{number}", 5) for number in range(6)]
    for keys in chains:
        put(blocks, keys)
        assert blocks.demote(keys) == 5
    assert [get(blocks, keys) for keys in chains] == [5] * 6


def test_purge_holds_for_a_node_whose_clock_went_back_while_it_could_not_ask(volume):
    purger = blocks_of(volume.node())
    deaf = volume.node(FaultyDaemon, fault="odd_mount", clock=1)
    put(blocks := blocks_of(deaf), KEYS)
    deaf.set_clock(0)
    purger.purge()
    time.sleep(1)  # Its clock passes the time at which it stored the blocks.
    deaf.set_fault("")
    eventually(lambda: get(blocks, KEYS) == 0)


def test_purge_takes_a_first_put_that_is_waiting_for_its_generation(volume):
    daemon = volume.node(FaultyDaemon)
    blocks, purger = blocks_of(daemon), blocks_of(daemon)
    with ThreadPoolExecutor(2) as threads:
        with daemon.fault("hung_mount"):
            putting = threads.submit(put, blocks, KEYS)
            eventually(lambda: daemon.metric("queue_depth", queue="calls") or putting.done())
            purging = threads.submit(purger.purge)
            error = putting.exception()
        purging.result()
        assert error is None or error.reason == "purged"
    assert get(blocks, KEYS) == 0


def test_node_keeps_up_with_the_stamps_of_one_whose_clock_ran_ahead(volume):
    healthy = blocks_of(volume.node(shared_size="8Mi"))
    ahead = blocks_of(volume.node(FaultyDaemon, clock=3600, shared_size="8Mi"), "ahead")
    names = iter(range(10_000))

    def keeps_six_chains(blocks):
        chains = [chain(next(names), 5) for _ in range(6)]
        for keys in chains:
            put(blocks, keys)
            blocks.demote(keys)
        return all(blocks.lookup(keys).prefix == 5 for keys in chains)

    assert all(keeps_six_chains(ahead) for _ in range(3))
    eventually(lambda: keeps_six_chains(healthy), 30)


def test_blocks_on_a_full_volume_still_count_as_demoted(volume):
    daemon = volume.node(FaultyDaemon, ram_size="1Mi")
    blocks = daemon.client().namespace("m", 64 * KI)
    put(blocks, chain("a", 4))
    daemon.wait_until_written()
    with daemon.fault("full_mount"):
        put(blocks, chain("b", 1))
        eventually(lambda: daemon.metric("tier_failed", tier="shared"))
        for name in "cdef":
            put(blocks, chain(name, 8))
        assert blocks.lookup(chain("a", 4)).tiers == ["shared"] * 4
        assert daemon.metric("demoted_blocks_total") == 4


def test_recovered_disk_that_skips_does_not_wait_for_a_backlog_of_uploads(volume):
    settings = {"disk_size": "64Mi", "disk_when_behind": "skip", "shared_timeout": "60s"}
    daemon = volume.node(FaultyDaemon, ram_size="4Mi", **settings)
    blocks = daemon.client(timeout=2).namespace("m", 64 * KI)
    daemon.set_fault(failing_disk := f"write_error {daemon.disk_path.name}")
    put(blocks, KEYS)
    eventually(lambda: daemon.metric("tier_failed", tier="disk") and len(volume.files()) == 5)
    daemon.set_fault(f"{failing_disk}+hung_mount_writes")
    with pytest.raises(Refused, match="shared tier is behind"):
        put(blocks, chain("backlog", 40))
    daemon.set_fault("hung_mount_writes")
    eventually(lambda: not daemon.metric("tier_failed", tier="disk"), 30)
    put(blocks, keys := chain("after", 8))
    assert get(blocks, keys) == 8
    daemon.set_fault("")
