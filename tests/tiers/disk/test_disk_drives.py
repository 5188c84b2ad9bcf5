"""Several drives: each one's trouble costs only its own blocks."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.forked import ForkedFaultyDaemon
from tierd.core.blocks import NamespaceId
from tierd.tiers.disk.catalog import MAX_PURGES, PurgeTimes

SIZE = 256 * KI


class Drives:
    """A daemon whose drives are the folders NAME/NAME, and 36 blocks that are only on them."""

    def __init__(self, start_daemon, names="abc", **settings):
        self.daemon = start_daemon(False, ForkedFaultyDaemon, **{"disk_size": "96Mi", **settings})
        for name in "abcd":
            self.folder(name).parent.mkdir()
        self.daemon.start(disk_path=self.setting(names))
        self.client = self.daemon.client()
        self.blocks, self.keys = self.client.namespace("m", SIZE), chain("a", 36)
        self.store(self.keys)
        self.on = {name: self.find(name) for name in names}

    def folder(self, name):
        return self.daemon.folder / name / name

    def setting(self, names):
        return f"[{', '.join(str(self.folder(name)) for name in names)}]"

    def restart(self, names, **settings):
        self.daemon.crash_and_restart(disk_path=self.setting(names), **settings)

    def store(self, keys, blocks=None):
        put(blocks or self.blocks, keys)
        assert (blocks or self.blocks).demote(keys) == len(keys)

    def find(self, name):
        data = (self.folder(name) / "blocks-0000").read_bytes()
        starts = {data[at : at + 64] for at in range(0, len(data), SIZE)}
        return {key for key in self.keys if content(self.blocks, [key])[:64] in starts}

    def hits(self):
        found = self.blocks.lookup(self.keys).tiers
        keys = [key for key, tier in zip(self.keys, found) if tier]
        assert get(self.blocks, keys) == len(keys)
        return set(keys)

    @property
    def error(self):
        return self.client.status().tiers[2].error

    def wait_until_failed(self, name):
        eventually(lambda: self.error)
        assert [each for each in "abcd" if str(self.folder(each)) in self.error] == [name]
        assert self.daemon.metric("tier_failed", tier="disk") == 1


def test_blocks_spread_and_outlive_reordering_adding_and_removing_drives(start_daemon):
    drives = Drives(start_daemon, "ab", disk_size="12Mi")
    assert min(map(len, drives.on.values())) >= 16
    assert drives.daemon.metric("capacity_bytes", tier="disk") == 12 * MI
    drives.restart("cba")  # each drive's part shrinks, so blocks move to the new one
    assert drives.hits() == set(drives.keys)
    for name in "abc":
        assert sum(file.stat().st_size for file in drives.folder(name).iterdir()) <= 4 * MI
    on_c = drives.find("c")
    drives.restart("ab")
    assert on_c and drives.hits() == set(drives.keys) - on_c
    assert drives.daemon.metric("corrupt_blocks_total") == drives.daemon.metric("tier_failed") == 0


def test_full_drives_evict_as_one_tier_and_a_new_one_fills_first(start_daemon):
    drives = Drives(start_daemon, "ab", disk_size="12Mi")
    for name in range(10):
        drives.store(chain(name, 7))
    assert drives.daemon.metric("used_bytes", tier="disk") >= 0.75 * 12 * MI
    assert not drives.hits()
    drives.restart("abc", disk_size="18Mi")
    drives.store(chain("more", 18))
    assert drives.daemon.metric("evicted_blocks_total", tier="disk") == 0


@pytest.mark.parametrize("fault", ["full", "hung"])
def test_writes_go_to_the_other_drives_until_a_failed_one_works_again(start_daemon, fault):
    drives = Drives(start_daemon, ram_size="8Mi", disk_timeout="500ms")
    with drives.daemon.fault(f"{fault} b"):
        drives.store(more := chain("more", 48))
        drives.wait_until_failed("b")
        assert get(drives.blocks, more) == 48
        assert drives.hits() == set(drives.keys) - (drives.on["b"] if fault == "hung" else set())
    eventually(lambda: not drives.error)
    drives.restart("abc")
    assert get(drives.blocks, drives.keys + more) == 36 + 48


@pytest.mark.abuse
def test_hung_read_stalls_no_other_drive_and_never_lands_in_reused_ram(start_daemon):
    drives = Drives(start_daemon, ram_size="16Mi", disk_timeout="2s", disk_read_threads=1)
    blocks, stuck, fine = drives.blocks, list(drives.on["b"]), list(drives.on["a"])
    with drives.daemon.fault("hung b"), ThreadPoolExecutor() as threads:
        mixed = threads.submit(get, blocks, [fine[0], *stuck[:3]])
        drives.daemon.wait_until_hanging()
        assert get(blocks, fine[1:]) == len(fine) - 1 and not mixed.done()
        assert mixed.result() == 1
        drives.wait_until_failed("b")
        drives.store(stuck[3:5])  # a put heals a block that is out of reach
        assert get(blocks, stuck[3:5]) == 2
        put(blocks, more := chain("more", 100))
    eventually(lambda: not drives.error)
    in_ram = [key for key, tier in zip(more, blocks.lookup(more).tiers) if tier == "ram"]
    assert get(blocks, in_ram) == len(in_ram) > 40
    assert drives.hits() == set(drives.keys)


def test_drive_whose_reads_keep_failing_is_marked_failed(start_daemon):
    drives = Drives(start_daemon)
    with drives.daemon.fault("read_error c"):
        assert not any(get(drives.blocks, [key]) for key in list(drives.on["c"])[:8])
        drives.wait_until_failed("c")
        assert drives.hits() == drives.on["a"] | drives.on["b"]
    eventually(lambda: not drives.error)
    assert len(drives.hits()) == 36 - 8


def test_drive_that_is_removed_stays_missing_or_is_replaced_costs_its_own_blocks(start_daemon):
    drives = Drives(start_daemon)
    rest, more = drives.on["b"] | drives.on["c"], chain("more", 24)
    shutil.rmtree(drives.folder("a").parent)
    drives.store(more)
    drives.wait_until_failed("a")
    eventually(lambda: drives.client.status().tiers[2].blocks == len(rest) + 24)
    drives.restart("abc")
    drives.wait_until_failed("a")
    assert "is it mounted?" in drives.error and drives.hits() == rest
    drives.folder("a").parent.mkdir()
    drives.restart("abc")
    assert not drives.error and drives.hits() == rest and get(drives.blocks, more) == 24


@pytest.mark.abuse
def test_drive_that_hangs_at_start_is_left_behind(start_daemon):
    drives = Drives(start_daemon, "ab", disk_timeout="500ms")
    with drives.daemon.fault("hung a"):
        drives.restart("ab")
        drives.wait_until_failed("a")
        assert drives.hits() == drives.on["b"]
        drives.store(drives.keys)
    drives.restart("ab")  # now both have some of the blocks
    assert drives.client.status().tiers[2].blocks == len(drives.hits()) == 36


def test_purge_holds_when_a_drive_that_missed_it_returns(start_daemon):
    drives = Drives(start_daemon)
    drives.store(drives.keys, spared := drives.client.namespace("other", SIZE))
    drives.restart("ab")
    drives.blocks.purge()
    drives.restart("cb")
    assert not drives.hits()
    drives.store(drives.keys[:12])
    drives.restart("abc")
    assert drives.hits() == set(drives.keys[:12]) and get(spared, drives.keys) == 36


@pytest.mark.parametrize("whole_tenant", [False, True])
def test_purge_covers_a_namespace_that_is_only_on_a_missing_drive(start_daemon, whole_tenant):
    drives = Drives(start_daemon, "a")
    mount = drives.folder("a").parent
    away = mount.rename(mount.with_name("away"))
    drives.restart("ab")
    drives.wait_until_failed("a")
    drives.client.purge_tenant() if whole_tenant else drives.blocks.purge()
    away.rename(mount)
    drives.restart("ab")
    assert not drives.hits() and not drives.error


def test_purge_is_answered_while_a_drive_hangs_and_holds_after_a_crash(start_daemon):
    drives = Drives(start_daemon, disk_timeout="500ms")
    with drives.daemon.fault("hung b"):
        drives.store(chain("more", 12))
        drives.wait_until_failed("b")
        assert drives.blocks.purge() == 36 + 12
        drives.daemon.kill()
    drives.restart("abc")
    assert not drives.hits()


def test_drive_that_missed_more_purges_than_are_kept_loses_everything():
    id, away, purges = NamespaceId("tenant", "m", 1), PurgeTimes(), PurgeTimes()
    for number in range(MAX_PURGES):
        purges.add(str(number))
    behind = PurgeTimes.decode(purges.encode())
    assert not purges.missed(away, id)
    purges.add("one more")
    assert purges.missed(away, id) and not purges.missed(behind, id)
    purges.add("tenant")
    assert purges.missed(behind, id) and not purges.missed(PurgeTimes.decode(purges.encode()), id)


def test_one_folder_under_two_names_is_refused(start_daemon):
    folder = start_daemon(started=False).folder
    (folder / "a,b").mkdir()
    (folder / "link").symlink_to(folder / "a,b")
    flags = [f"--disk-path={folder / name}" for name in ("a,b", "link")]
    result = tierd("serve", f"--socket={folder}/s", "--http=off", "--disk-size=8Mi", *flags)
    assert result.returncode == 1 and "one folder twice" in result.stderr


def test_blocks_still_in_ram_are_written_again_when_their_drive_is_lost(start_daemon):
    drives = Drives(start_daemon, "ab")
    put(drives.blocks, chain("hot", 24))
    drives.daemon.wait_until_written()
    shutil.rmtree(drives.folder("a").parent)
    drives.wait_until_failed("a")
    eventually(lambda: drives.client.status().tiers[2].blocks == len(drives.on["b"]) + 24)
