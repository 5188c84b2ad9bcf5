"""With a disk, a restart keeps the pins, RAM's contents, the order of use and what is owed."""

import shutil
import time

import numpy as np
import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tests.support.tools import SAMPLES
from tests.support.traffic import both_policies
from tierd.policy.order import hottest_first
from tierd.store.restart.snapshot import SavedKeys, Snapshot

CHAINS = [chain(name, 4) for name in range(16)]  # Each takes 1Mi.
SIZE = 256 * KI


def in_ram(blocks):
    return [at for at, keys in enumerate(CHAINS) if blocks.lookup(keys).tiers == ["ram"] * 4]


def filled(daemon):
    blocks = daemon.client().namespace("m", SIZE)
    for keys in CHAINS:
        put(blocks, keys)
        daemon.wait_until_written()
    return blocks


def test_hottest_chains_come_first_whole_and_head_first():
    #                 0  1  2  3  4  5  6  7  8
    parent = np.array([0, 3, 1, 0, 0, 4, 3, 8, 0])
    ages = np.array([90, 5, 90, 20, 20, 50, 20], np.uint32)  # Block 8 is not on the tier.
    handles, ages = hottest_first(np.arange(1, 8), parent, ages)
    assert (handles.tolist(), ages.tolist()) == ([3, 1, 2, 4, 5, 7, 6], [5, 5, 5, 20, 20, 20, 50])


@both_policies
def test_ram_refills_with_what_it_had_and_a_smaller_one_with_the_hottest(start_daemon, policy):
    daemon = start_daemon(ram_size="8Mi", disk_size="64Mi", ram_policy=policy)
    blocks = filled(daemon)
    for at in (5, 2, 0):
        time.sleep(0.02)
        assert get(blocks, CHAINS[at]) == 4
    before = in_ram(blocks)
    daemon.restart()
    assert in_ram(blocks) == before and len(before) >= 6
    daemon.restart(ram_size="2Mi")
    assert in_ram(blocks) == [0, 2]
    assert get(blocks, CHAINS[0]) == 4 == daemon.metric("served_blocks_total", tier="ram")
    daemon.restart(ram_refill="off")
    assert in_ram(blocks) == []


def test_pins_hold_even_if_the_disk_had_evicted_their_blocks(start_daemon):
    daemon = start_daemon(ram_size="8Mi", disk_size="8Mi", ram_refill="off")
    put(blocks := daemon.client().namespace("m", SIZE), pinned := chain("pinned", 4))
    assert blocks.pin(pinned, label="x") == 4 and blocks.pin(pinned[:2], 1000, label="y") == 2
    daemon.restart()
    filled(daemon)
    daemon.restart()
    assert blocks.lookup(pinned).tiers == ["ram"] * 4 and daemon.metric("pinned_bytes") == MI
    filled(daemon)
    assert get(blocks, pinned) == blocks.unpin(pinned, label="x") == 4
    assert daemon.metric("pinned_bytes") == 2 * SIZE
    daemon.restart(ram_pin_percent=4)
    assert (
        blocks.lookup(pinned[:2]).tiers == ["ram", "disk"]
        and "pins of 1 blocks have ended" in daemon.log
    )
    assert daemon.metric("pinned_bytes") == SIZE


@pytest.mark.abuse
def test_state_fits_a_disk_that_is_small_beside_ram(start_daemon):
    daemon = start_daemon(ram_size="128Mi", disk_size="4Mi", disk_when_behind="skip")
    blocks = daemon.client().namespace("m", 1)
    for name in range(20):
        blocks.put(chain(name, 1000), bytes(1000))
    daemon.restart()
    assert (daemon.disk_path / "state").exists() and daemon.disk_bytes() <= 4 * MI
    assert "ignoring" not in daemon.log


def test_pins_outlast_a_kill_unless_their_blocks_are_damaged(start_daemon):
    daemon = start_daemon(disk_size="64Mi")
    blocks = filled(daemon)
    assert blocks.pin(CHAINS[3]) == 4
    eventually((daemon.disk_path / "state").exists, 5)
    daemon.crash_and_restart()
    eventually(lambda: blocks.lookup(CHAINS[3]).tiers == ["ram"] * 4)
    assert daemon.metric("pinned_bytes") == MI
    daemon.kill()
    (file := daemon.disk_path / "blocks-0000").write_bytes(bytes(file.stat().st_size))
    daemon.start()
    eventually(lambda: daemon.metric("pinned_bytes") == daemon.metric("refill_bytes") == 0)
    assert get(blocks, CHAINS[3]) == 0


@pytest.mark.abuse
def test_old_or_damaged_state_costs_only_warmth(start_daemon):
    daemon = start_daemon(disk_size="64Mi")
    blocks = filled(daemon)
    assert blocks.pin(CHAINS[0]) == 4
    daemon.restart()
    old = (state := daemon.disk_path / "state").read_bytes()
    blocks.purge()
    put(blocks, CHAINS[0])
    for content in (old, old[:-100], b""):
        daemon.stop()
        state.write_bytes(content)
        daemon.start()
        assert daemon.metric("pinned_bytes") == daemon.metric("used_bytes", tier="ram") == 0
        assert (get(blocks, CHAINS[0]), get(blocks, CHAINS[1])) == (4, 0)
    assert daemon.log.count("ignoring a state file: wrong checksum") == 2


def test_stop_during_a_refill_keeps_the_rest_of_it(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="64Mi")
    blocks = filled(daemon)
    daemon.stop()
    with daemon.fault("slow"):
        daemon.start()
        assert daemon.metric("refill_bytes") > 0
        daemon.stop()
    daemon.start()
    eventually(lambda: in_ram(blocks) == list(range(16)))


@pytest.mark.parametrize("killed", [True, False])
def test_disk_evicts_cold_before_hot_after_a_restart(start_daemon, killed):
    daemon = start_daemon(ram_size="4Mi", disk_size="20Mi")
    blocks, catalog = filled(daemon), daemon.disk_path / "catalog.mdb"
    written = catalog.stat().st_mtime_ns
    assert get(blocks, CHAINS[0] + CHAINS[1]) == 8
    if killed:
        eventually(lambda: catalog.stat().st_mtime_ns > written)
        time.sleep(0.3)
        daemon.crash_and_restart()
    else:
        daemon.restart(ram_refill="off")
    for name in range(8):
        put(blocks, keys := chain(f"new {name}", 4))
        assert blocks.demote(keys) == 4
    kept = [blocks.lookup(keys).prefix for keys in CHAINS]
    assert kept[:2] == [4, 4] and kept.count(0) >= 4


@pytest.mark.parametrize("ending", ["kill", "kill after a save", "stop"])
def test_blocks_owed_to_the_shared_tier_get_there(volume, ending):
    daemon = volume.node(FaultyDaemon, disk_size="64Mi", flush_timeout="200ms")
    put(blocks := daemon.client().namespace("m", SIZE), CHAINS[0])
    daemon.wait_until_written()
    if ending != "kill":
        daemon.restart()
    daemon.set_fault("hung_mount_writes")
    put(blocks, CHAINS[1])
    eventually(lambda: daemon.metric("unwritten_bytes", tier="disk") == 0)
    daemon.stop() if ending == "stop" else daemon.kill()
    assert len(volume.files()) == 4
    daemon.set_fault("")
    daemon.start()
    eventually(lambda: len(volume.files()) == 8)
    assert get(volume.node().client().namespace("m", SIZE), CHAINS[1]) == 4


def test_state_of_version_1_is_read(start_daemon):
    """The sample is a drive whose daemon had pinned the first of these blocks."""
    daemon = start_daemon(started=False, disk_size="16Mi")
    shutil.copytree(SAMPLES / "state-1", daemon.disk_path)
    snapshot = Snapshot.decode((daemon.disk_path / "state").read_bytes())
    keys = SavedKeys(snapshot.groups["blocks"], "keys")[:]
    assert keys == chain("a", 3)
    blocks = daemon.start().client().namespace("m", 100)
    eventually(lambda: blocks.lookup(keys).tiers == ["ram"] * 3)
    assert get(blocks, keys) == 3 and blocks.unpin(keys, label="x") == 1
