"""A damaged block is a miss, never wrong bytes."""

import os

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, chain, content, get, put

SIZE = 64 * KI


def on_disk(daemon):
    blocks, keys = daemon.client().namespace("m", SIZE), chain("a", 5)
    put(blocks, keys)
    assert blocks.demote(keys) == 5
    file = daemon.disk_path / "blocks-0000"
    return blocks, keys, file, [file.read_bytes().index(content(blocks, [key])) for key in keys]


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)
        opened.flush()
        os.fsync(opened.fileno())


def flip(file, places):
    at = places[2] + SIZE - 1
    overwrite(file, at, bytes([file.read_bytes()[at] ^ 1]))


def truncate(file, places):
    os.truncate(file, places[2] + 4096)


def misplace(file, places):
    overwrite(file, places[2], file.read_bytes()[places[0] : places[0] + SIZE])


@pytest.mark.parametrize("damage", [flip, truncate, misplace])
def test_damaged_block_is_a_miss_ends_the_prefix_and_is_healed_by_a_put(start_daemon, damage):
    daemon = start_daemon(disk_size="16Mi")
    blocks, keys, file, places = on_disk(daemon)
    damage(file, places)
    assert get(blocks, keys) == 2
    assert blocks.lookup(keys).prefix == 2
    assert daemon.metric("corrupt_blocks_total", tier="disk") == (3 if damage is truncate else 1)
    put(blocks, keys)
    assert blocks.demote(keys) == get(blocks, keys) == 5


def test_read_error_is_a_miss_that_a_put_heals(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="16Mi")
    blocks, keys, _, _ = on_disk(daemon)
    with daemon.fault("read_error"):
        assert get(blocks, keys[2:3]) == 0
    assert blocks.lookup(keys).prefix == get(blocks, keys) == 2
    assert daemon.metric("corrupt_blocks_total", tier="disk") == 1
    put(blocks, keys)
    assert blocks.demote(keys) == get(blocks, keys) == 5


def test_short_write_is_finished_and_a_torn_one_is_a_miss(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="16Mi")
    blocks = daemon.client().namespace("m", SIZE)
    for fault, hits in (("short_write", 3), ("torn_write", 0)):
        with daemon.fault(fault):
            put(blocks, keys := chain(fault, 3))
            assert blocks.demote(keys) == 3
        assert get(blocks, keys) == hits


def test_recovery_drops_what_lies_past_the_end_of_a_file(start_daemon):
    daemon = start_daemon(disk_size="16Mi")
    blocks, keys, file, places = on_disk(daemon)
    daemon.kill()
    truncate(file, places)
    daemon.start()
    assert blocks.lookup(keys).tiers == ["disk", "disk", None, None, None]
    assert get(blocks, keys) == 2


def zero_a_page(catalog, key):
    for at in range(0, len(catalog), 4096):
        page = catalog[at : at + 4096]
        yield bytes(4096) if key in page else page


@pytest.mark.parametrize(
    "damage",
    [
        lambda catalog, _: b"\xab" * len(catalog),
        lambda catalog, _: catalog[:8192],
        lambda catalog, key: b"".join(zero_a_page(catalog, key)),
    ],
    ids=["overwritten", "truncated", "zeroed page"],
)
def test_damaged_catalog_costs_the_cache_and_not_the_daemon(start_daemon, damage):
    daemon = start_daemon(disk_size="16Mi")
    blocks, keys, _, _ = on_disk(daemon)
    put(blocks, more := chain("b", 100))
    assert blocks.demote(more) == 100
    daemon.kill()
    catalog = daemon.disk_path / "catalog.mdb"
    catalog.write_bytes(damage(catalog.read_bytes(), more[60]))
    daemon.start()
    assert get(blocks, keys) == 0
    put(blocks, keys)
    assert blocks.demote(keys) == get(blocks, keys) == 5
    assert (daemon.disk_path / "catalog.damaged").exists()


@pytest.mark.parametrize("damage", ["fails every commit", "cut short"])
@pytest.mark.abuse
def test_catalog_that_breaks_in_use_is_set_aside_without_a_restart(start_faulty_daemon, damage):
    daemon = start_faulty_daemon(disk_size="16Mi")
    blocks, old, _, _ = on_disk(daemon)
    catalog = daemon.disk_path / "catalog.mdb"
    inode = catalog.stat().st_ino
    if damage == "cut short":
        os.truncate(catalog, 8192)
    else:
        daemon.set_fault(f"bad_catalog:{inode}")
    put(blocks, keys := chain("b", 5))
    eventually(catalog.with_suffix(".damaged").exists)
    eventually(lambda: not daemon.metric("tier_failed"))
    assert catalog.with_suffix(".damaged").stat().st_ino == inode
    assert blocks.demote(keys) == 5 and blocks.lookup(old).prefix == 0
    daemon.crash_and_restart()
    assert get(blocks, keys) == 5
