"""An encrypted disk: what it hides, what it refuses, and changes of key.

`python -m tests.tiers.disk.test_disk_encryption FOLDER` writes a sample.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import pytest

from tests.support.daemon import Daemon, eventually, tierd
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.forked import ForkedDaemon, ForkedFaultyDaemon
from tests.support.keys import (
    files_in,
    findable,
    secrets_of,
    tier_status,
    wait_until_clean,
    with_keys,
)
from tests.support.tools import SAMPLES
from tests.tiers.conformance import flip_a_byte
from tests.tiers.disk import test_disk_format as clear

TENANT, MODEL, POD, KEYS = "tenant-acme", "model-llama", "pod-seven", chain("a", 12)
EVERYTHING = {"key", "start", "end", "weights-name", TENANT, MODEL, POD}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(False, ForkedFaultyDaemon, disk_size="16Mi", ram_refill="off")


def blocks_of(daemon, size=20_000, name="weights-name"):
    return daemon.client(tenant=TENANT, pod=POD).namespace(name, size, model=MODEL)


def store(blocks, keys=KEYS):
    put(blocks, keys)
    assert blocks.demote(keys) == len(keys)
    return blocks


def visible(daemon, blocks):
    return findable(daemon.disk_path, secrets_of(blocks, KEYS, TENANT, MODEL, POD))


def rows_of(daemon, change=lambda rows: None):
    """Kills the daemon, and returns a dict of its block rows, which `change` may first edit."""
    daemon.kill()
    path = str(daemon.disk_path / "catalog.mdb")
    with lmdb.open(path, subdir=False, lock=False, max_dbs=2, lib_version=0) as catalog:
        table = catalog.open_db(b"blocks")
        with catalog.begin(table, write=True) as transaction:
            change(rows := dict(transaction.cursor()))
            transaction.cursor().putmulti(rows.items())
    return rows


def test_nothing_can_be_found_on_the_drive_and_all_comes_back(daemon):
    daemon.start(disk_size="32Mi", **with_keys(daemon.folder, "a", strict=True))
    blocks, large = store(blocks_of(daemon)), store(blocks_of(daemon, 5 * MI + 1), KEYS[:2])
    assert blocks.pin(KEYS[:3]) == 3
    daemon.restart()
    assert (daemon.disk_path / "state").exists() and visible(daemon, blocks) == set()
    assert not findable(daemon.disk_path, secrets_of(large, KEYS[:2]))
    assert blocks.locate(KEYS)[-1].pod == POD and blocks.unpin(KEYS) == 3
    assert (get(blocks, KEYS), get(large, KEYS)) == (12, 2)
    text = tierd("status", "--address", daemon.address).stdout
    assert f"encrypted with key {tier_status(daemon, 'disk').key_id}" in text


def test_turning_it_on_rotating_and_turning_it_off_lose_nothing(daemon):
    blocks = store(blocks_of(daemon.start()))
    assert blocks.pin(KEYS[:3]) == 3
    daemon.restart()
    assert visible(daemon, blocks) == EVERYTHING
    for current, old in ("a", ()), ("b", "a"), (None, "b"):
        with daemon.fault("hung_wipe+write_error"):  # No block can be rewritten yet.
            daemon.crash_and_restart(**with_keys(daemon.folder, current, *old))
            assert tier_status(daemon, "disk").old_blocks == 12
            assert daemon.metric("old_key_blocks", tier="disk") == get(blocks, KEYS) == 12
            assert (
                "disk: 12 blocks left under" in tierd("status", "--address", daemon.address).stdout
            )
        wait_until_clean(daemon)
        assert visible(daemon, blocks) == (set() if current else EVERYTHING)
        daemon.crash_and_restart(**with_keys(daemon.folder, current, strict=bool(current)))
        assert get(blocks, KEYS) == 12 and daemon.metric("pinned_bytes") == 3 * 20 * KI
        assert not daemon.metric("corrupt_blocks_total")
    assert (daemon.disk_path / "FORMAT").read_text() == "tierd disk format 1\n"


def test_wrong_or_missing_key_is_refused_and_changes_nothing(daemon):
    blocks = store(blocks_of(daemon.start(**with_keys(daemon.folder, "a"))))
    wait_until_clean(daemon)
    key_id = tier_status(daemon, "disk").key_id
    wrong = with_keys(daemon.folder, "b", "c")
    flags = Daemon(daemon.folder, **daemon.settings | wrong).flags
    assert key_id in tierd("serve", "--check", *flags).stderr
    daemon.kill()
    before = files_in(daemon.disk_path)
    drives = f"[{daemon.folder / 'new'}, {daemon.disk_path}]"
    assert f"{key_id}, but the daemon has only" in daemon.refusal(disk_path=drives, **wrong)
    assert "but the daemon has no key" in daemon.refusal(**with_keys(daemon.folder, None))
    assert files_in(daemon.disk_path) == before
    (daemon.disk_path / "FORMAT").unlink()
    assert key_id in daemon.refusal(**wrong) and not (daemon.disk_path / "FORMAT").exists()
    daemon.start(disk_path=drives, disk_size="32Mi")
    assert get(blocks, KEYS) == 12


def test_count_of_old_blocks_is_not_zero_while_a_start_needs_the_old_key(daemon):
    wait_until_clean(daemon.start(**with_keys(daemon.folder, "a")))
    with daemon.fault("hung_format"):
        daemon.crash_and_restart(**with_keys(daemon.folder, "b", "a"))
        assert tier_status(daemon, "disk").old_blocks == 1
    wait_until_clean(daemon)
    daemon.crash_and_restart(**with_keys(daemon.folder, "b"))


def test_forged_swapped_or_damaged_block_is_a_miss(daemon):
    blocks = store(blocks_of(daemon.start(**with_keys(daemon.folder, "a", strict=True)), 4 * KI))
    daemon.kill()
    with (daemon.disk_path / "blocks-0000").open("r+b", buffering=0) as file:
        pages = [file.read(4 * KI) for _ in KEYS]
        for at, page in {0: pages[1], 1: pages[0], 2: pages[3], 3: pages[2]}.items():
            os.pwrite(file.fileno(), page, at * 4 * KI)
        os.pwrite(file.fileno(), bytes([pages[4][-1] ^ 1]), 5 * 4 * KI - 1)

    def change(rows):
        places = sorted(rows)
        rows[places[2]], rows[places[3]] = rows[places[3]], rows[places[2]]  # They move with them.
        rows[places[5]] = rows[places[5]][:-1] + bytes([rows[places[5]][-1] ^ 1])
        rows[places[6]] = rows[places[6]][:30]

    rows_of(daemon, change)
    daemon.start()
    assert [get(blocks, [key]) for key in KEYS] == [0] * 7 + [1] * 5
    assert store(blocks) and get(blocks, KEYS) == 12


@pytest.mark.parametrize("at_once", [True, False])
def test_clear_text_is_a_miss_once_refused_and_is_wiped(daemon, at_once):
    """To a daemon that refuses it, a sound drive in clear text is what a forger would make."""
    blocks = store(blocks_of(daemon.start()))
    assert blocks.pin(KEYS[:1]) == 1 and daemon.stop() == 0
    if not at_once:
        with daemon.fault(
            "hung_wipe+write_error"
        ):  # The namespace's row is encrypted, but no block.
            daemon.start(**with_keys(daemon.folder, "a")).kill()
    daemon.start(**with_keys(daemon.folder, "a", strict=True))
    assert blocks.lookup(KEYS).tiers == [None] * 12 and not daemon.metric("pinned_bytes")
    wait_until_clean(daemon)
    assert visible(daemon, blocks) == set()


def test_blocks_in_several_extents_survive_a_new_key_and_a_smaller_drive(daemon):
    daemon.start(ram_size="4Mi", **with_keys(daemon.folder, "a"))
    small = [blocks_of(daemon, 100 * KI, name) for name in "ab"]
    for at in range(64):
        put(small[at % 2], chain(at, 2))
    daemon.wait_until_written()
    small[0].purge()
    large = store(blocks_of(daemon, 700 * KI + 1), KEYS[:6])
    small[1].purge()
    assert any(len(row) > 200 for row in rows_of(daemon).values())  # Only extents make it so long.
    daemon.crash_and_restart(disk_size="8Mi", **with_keys(daemon.folder, "b", "a"))
    wait_until_clean(daemon)
    daemon.crash_and_restart(**with_keys(daemon.folder, "b"))
    assert get(large, KEYS) == 6 and not daemon.metric("corrupt_blocks_total")


@pytest.mark.abuse
def test_full_drive_of_small_blocks_stays_within_its_size(daemon):
    daemon.start(**with_keys(daemon.folder, "a"))
    blocks = daemon.client(pod="p" * 63).namespace("m", 4 * KI)
    for turn in range(40):
        store(blocks, chain(turn, 300))
        assert daemon.disk_bytes() <= 16 * MI
    count = tier_status(daemon, "disk").blocks
    daemon.crash_and_restart(**with_keys(daemon.folder, "b", "a"))
    wait_until_clean(daemon)
    assert tier_status(daemon, "disk").blocks >= count * 0.99 and daemon.disk_bytes() <= 16 * MI


@pytest.mark.abuse
def test_kills_and_reads_during_rotations_lose_no_block(start_daemon):
    daemon = start_daemon(False, ForkedDaemon, disk_size="512Mi", ram_size="16Mi")
    daemon.start(disk_path=f"[{daemon.folder / 'a'}, {daemon.folder / 'b'}]")
    chains, chance, names = [chain(at, 20) for at in range(30)], random.Random(0), []
    blocks = blocks_of(daemon, 256 * KI)
    for each in chains:
        store(blocks, each)

    def read_some(seed):
        for each in random.Random(seed).sample(chains, 3):
            assert get(blocks, each) == 20

    for name in "abcdef":
        daemon.crash_and_restart(**with_keys(daemon.folder, name, *names))
        names.append(name)
        assert tier_status(daemon, "disk").blocks == 600
        with ThreadPoolExecutor() as threads:
            list(threads.map(read_some, (name, name * 2)))
        time.sleep(chance.random() / 4)
        assert not daemon.metric("corrupt_blocks_total")
    wait_until_clean(daemon)
    daemon.crash_and_restart(**with_keys(daemon.folder, "f", strict=True))
    assert [get(blocks, each) for each in chains] == [20] * 30


def test_rewriting_waits_for_the_write_budget(daemon):
    blocks = store(blocks_of(daemon.start(disk_size="64Mi"), 2 * MI))
    (config := daemon.folder / "tierd.yaml").write_text("disk: {write_budget: 24Mi}")
    daemon.crash_and_restart(config=config, **with_keys(daemon.folder, "a"))
    eventually(lambda: tier_status(daemon, "disk").old_blocks == 11)  # The first step spends it.
    assert get(blocks, KEYS) == 12
    config.write_text("log_level: info")
    wait_until_clean(daemon)


def on_two_drives(daemon):
    return f"[{daemon.folder / 'a'}, {daemon.folder / 'b'}]"


def test_rotation_uses_another_drives_room_before_it_evicts(daemon):
    blocks = blocks_of(daemon.start(disk_path=daemon.folder / "a"), 256 * KI)
    for at in range(60):
        store(blocks, chain(at, 1))
    count = tier_status(daemon, "disk").blocks
    keyed = with_keys(daemon.folder, "a")
    daemon.crash_and_restart(disk_path=on_two_drives(daemon), disk_size="32Mi", **keyed)
    wait_until_clean(daemon)
    daemon.crash_and_restart(**with_keys(daemon.folder, "a", strict=True))
    assert sum(get(blocks, chain(at, 1)) for at in range(60)) == count < 60


def fill(daemon, drive, chains):
    """Stores chains of one block on this drive alone, and stops the daemon."""
    blocks = blocks_of(daemon.start(disk_path=daemon.folder / drive), 256 * KI, drive)
    for at in range(chains):
        store(blocks, chain(at, 1))
    assert daemon.stop() == 0
    return blocks


@pytest.mark.abuse
def test_rotation_evicts_nothing_while_a_drive_cannot_be_written(daemon):
    oldest = fill(daemon, "b", 20)
    time.sleep(1)  # Times of last use are in seconds.
    fill(daemon, "a", 60)
    with daemon.fault("write_error b+slow a"):
        keyed = with_keys(daemon.folder, "a")
        daemon.start(disk_path=on_two_drives(daemon), disk_size="32Mi", **keyed)
        eventually(lambda: "cannot write" in tier_status(daemon, "disk").error)
        time.sleep(1.5)
        assert sum(get(oldest, chain(at, 1)) for at in range(20)) == 20
    wait_until_clean(daemon)


@pytest.mark.abuse
def test_full_drives_rotation_goes_on_once_a_hung_drive_answers(daemon):
    blocks, keyed = fill(daemon, "a", 60), with_keys(daemon.folder, "a")
    with daemon.fault("slow a"):
        daemon.start(disk_path=on_two_drives(daemon), disk_size="32Mi", disk_timeout="1s", **keyed)
        count = tier_status(daemon, "disk").blocks
        daemon.set_fault("slow a+hung b")
        eventually(lambda: "has not answered" in tier_status(daemon, "disk").error)
        assert tier_status(daemon, "disk").old_blocks
    wait_until_clean(daemon)
    assert sum(get(blocks, chain(at, 1)) for at in range(60)) == count


@pytest.mark.abuse
def test_rotation_rests_while_its_drive_cannot_be_written(daemon):
    store(blocks_of(daemon.start()))
    with daemon.fault("write_error+log_scans"):
        daemon.crash_and_restart(**with_keys(daemon.folder, "a"))
        eventually(lambda: "cannot write" in tier_status(daemon, "disk").error)
        scans = daemon.log.count("scanning the index")
        time.sleep(2.5)
        assert daemon.log.count("scanning the index") == scans > 0
    wait_until_clean(daemon)


@pytest.mark.abuse
def test_hung_drive_delays_no_other_drives_rotation_or_wipe(daemon):
    daemon.start(disk_path=on_two_drives(daemon), disk_size="64Mi", disk_timeout="1s")
    blocks, other = store(blocks_of(daemon, MI)), daemon.folder / "b"
    secrets = secrets_of(blocks, KEYS)
    assert daemon.stop() == 0 and "start" in findable(other, secrets)
    daemon.set_fault("slow a")
    daemon.start(**with_keys(daemon.folder, "a"))
    with daemon.fault("hung a"):
        eventually(lambda: not findable(other, secrets), 30)
        assert tier_status(daemon, "disk").old_blocks
        blocks.purge()
        eventually(lambda: not (other / "blocks-0000").read_bytes().strip(b"\0"))
    wait_until_clean(daemon)
    assert not (daemon.folder / "a/blocks-0000").read_bytes().strip(b"\0")


@pytest.mark.abuse
def test_rotation_drops_a_damaged_block_but_none_for_a_drives_fault(daemon):
    blocks = store(blocks_of(daemon.start()))
    assert daemon.stop() == 0
    flip_a_byte(daemon.disk_path / "blocks-0000", content(blocks, KEYS[-1:]))
    (daemon.disk_path / "state").unlink()
    (daemon.disk_path / "state").symlink_to("state")  # It cannot be read, and is only a hint.
    with daemon.fault("read_error"):
        daemon.start(**with_keys(daemon.folder, "a"))
        eventually(lambda: "cannot read" in tier_status(daemon, "disk").error)
    wait_until_clean(daemon)
    assert daemon.metric("corrupt_blocks_total") == 1 and get(blocks, KEYS) == 11


@pytest.mark.abuse
def test_clear_text_is_wiped_even_if_the_keys_end_as_they_were(daemon):
    blocks = store(blocks_of(daemon.start(**with_keys(daemon.folder, "a"))))
    wait_until_clean(daemon)
    with daemon.fault("wipe_error"):
        for names in (None, "a"), ("a",):
            daemon.crash_and_restart(**with_keys(daemon.folder, *names))
            eventually(lambda: not tier_status(daemon, "disk").old_blocks)
        daemon.kill()
    assert "start" in visible(daemon, blocks)
    wait_until_clean(daemon.start())
    assert visible(daemon, blocks) == set()


@pytest.mark.abuse
def test_damaged_list_of_keys_costs_only_its_drive_until_it_is_removed(daemon):
    keyed = with_keys(daemon.folder, "a")
    blocks = store(blocks_of(daemon.start(disk_path=on_two_drives(daemon), **keyed), 256 * KI))
    wait_until_clean(daemon)
    key_id, marker = tier_status(daemon, "disk").key_id, daemon.folder / "a/FORMAT"
    whole = marker.read_text()
    for text in whole[:-20], whole.replace(key_id, key_id[::-1]):
        marker.write_text(text)
        daemon.crash_and_restart()
        assert f"{marker} is damaged" in tier_status(daemon, "disk").error
    marker.unlink()
    daemon.crash_and_restart()
    assert get(blocks, KEYS) == 12


def write_sample(target):
    """The sample of format 1, encrypted, with a pin in its state file."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        daemon = Daemon(Path(folder), disk_size="4Mi", **with_keys(Path(folder), "sample"))
        shutil.copytree(clear.SAMPLE, daemon.disk_path)
        tenant, name, size, own = clear.CHAINS[1]
        blocks = daemon.start().client(tenant=tenant).namespace(name, size)
        assert blocks.pin(own[:1]) == 1
        wait_until_clean(daemon)
        assert daemon.stop() == 0
        shutil.copytree(daemon.disk_path, target)


@pytest.mark.parametrize("sample", ["disk-1", "encrypted-disk-1"])
def test_samples_are_served_whole_by_a_daemon_with_a_key(daemon, sample):
    shutil.copytree(SAMPLES / sample, daemon.disk_path)
    daemon.start(disk_size="4Mi", **with_keys(daemon.folder, "sample", strict=sample != "disk-1"))
    for tenant, name, size, own in clear.CHAINS:
        client = daemon.client(tenant=tenant)
        assert [each.namespace.model for each in client.status().namespaces] == ["llama"]
        assert get(client.namespace(name, size), own) == len(own)
    assert daemon.metric("pinned_bytes") == (0 if sample == "disk-1" else 12 * KI)


if __name__ == "__main__":
    write_sample(sys.argv[1])
