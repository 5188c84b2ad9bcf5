import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.data import KI, MI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tierd.tiers.shared.file.layout import Layout
from tierd_client import Refused

KEYS = chain("a", 5)


def blocks_of(daemon, name="m", size=100_000, **options):
    return daemon.client(**options).namespace(name, size)


def tier(daemon, number=-1):
    return daemon.client().status().tiers[number]


@pytest.mark.parametrize("disk", [{}, {"disk_size": "64Mi"}], ids=["alone", "beside a disk"])
def test_block_that_one_node_demoted_is_a_hit_on_another(volume, disk):
    a, b = volume.node(**disk), volume.node(**disk)
    here, there = blocks_of(a), blocks_of(b)
    put(here, KEYS)
    assert here.demote(KEYS) == here.demote(KEYS) == 5
    assert here.lookup(KEYS).tiers == ["disk" if disk else "shared"] * 5
    a.kill()
    assert there.lookup([*KEYS, b"x" * 16]).tiers == ["shared"] * 5 + [None]
    assert [(each.tier, each.prefix) for each in there.locate(KEYS)] == [("shared", 5)]
    assert there.promote(KEYS[:2]) == 2
    assert get(there, [*KEYS, KEYS[4], b"x" * 16]) == 6
    assert b.metric("served_blocks_total", tier="shared") == 6
    assert b.metric("lookup_blocks_total", tier="shared") == 5
    assert there.lookup(KEYS).tiers == ["ram"] * 5
    assert get(blocks_of(b, tenant="other"), KEYS) == 0
    eventually(lambda: b.metric("used_bytes", tier="shared") >= 500_000)


def test_chain_longer_than_ram_and_the_index_loses_nothing(volume):
    daemon, keys = volume.node(ram_size="4Mi", index_max_blocks=600), chain("a", 300)
    blocks = blocks_of(daemon)
    put(blocks, keys)
    put(blocks, more := chain("b", 300))
    assert get(blocks, keys) == get(blocks, more) == 300
    assert daemon.stop() == 0
    assert len(volume.files()) == 600


def test_one_get_draws_on_every_tier(volume):
    put(elsewhere := blocks_of(volume.node()), KEYS[1::2])
    assert elsewhere.demote(KEYS) == 2
    put(blocks := blocks_of(volume.node(disk_size="64Mi")), KEYS[::2])
    assert blocks.demote(KEYS[2:3]) == 1
    assert blocks.lookup(KEYS).tiers == ["ram", "shared", "disk", "shared", "ram"]
    assert get(blocks, KEYS) == 5


def test_names_stay_apart_and_inside_the_folder(volume):
    names = ["n" * 400, "org/m", "org_m", "../x", 'say "a"\nb', "/", "é\\"]
    a, b = volume.node(), volume.node()
    for name in names:
        put(blocks := a.client(tenant="../t").namespace(name, 64, model=name[:99]), KEYS[:1])
        assert blocks.demote(KEYS[:1]) == 1
    for name in names:
        blocks = b.client(tenant="../t").namespace(name, 64, model=name[:99])
        assert blocks.lookup(KEYS).prefix == get(blocks, KEYS) == 1
    assert len(volume.files()) == len(names)
    assert os.listdir(volume.path.parent) == ["volume"]
    assert b.metric("lookup_misses_total", model='say "a"\nb') == 4


def test_two_nodes_put_the_same_keys_at_once(volume):
    nodes, keys = [volume.node() for _ in range(3)], chain("a", 200)

    def put_and_demote(daemon):
        put(blocks := blocks_of(daemon), keys)
        return blocks.demote(keys)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(put_and_demote, nodes[:2])) == [200, 200]
    assert get(blocks_of(nodes[2]), keys) == len(volume.files()) == 200
    assert not list(volume.path.glob("incoming/*"))
    assert not any(tier(node).error for node in nodes)


def test_size_holds_with_several_writers(volume):
    nodes = [volume.node(shared_size="16Mi", ram_size="8Mi") for _ in range(2)]

    def flood(number):
        blocks = blocks_of(nodes[number], size=256 * KI)
        for turn in range(20):
            put(blocks, chain((number, turn), 8))
            try:
                assert volume.allocated_bytes() <= 16 * MI + 2 * MI  # a file may be seen twice
            except FileNotFoundError:
                continue
        nodes[number].wait_until_written()

    with ThreadPoolExecutor() as threads:
        list(threads.map(flood, range(2)))
    assert 12 * MI < volume.allocated_bytes() <= 16 * MI


def test_eviction_keeps_the_head_of_a_chain_that_came_in_several_puts(volume):
    blocks, keys = blocks_of(volume.node(shared_size="16Mi"), size=256 * KI), chain("a", 40)
    for start in range(0, 40, 8):
        put(blocks, keys[start : start + 8], keys[start - 1] if start else None)
    assert blocks.demote(keys) == 40
    put(blocks, other := chain("b", 30))
    assert blocks.demote(other) == 30
    found = blocks.lookup(keys)
    assert 20 < found.prefix < 40 and not any(found.tiers[found.prefix :])


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 50_000),
        lambda path: path.write_bytes(b"\xff" + path.read_bytes()[1:][::-1]),
        lambda path: path.write_bytes(
            next(path.parent.parent.glob(f"*/*{KEYS[0].hex()}")).read_bytes()
        ),
        replace_with_pipe,
    ],
    ids=["torn", "scrambled", "another block", "a pipe"],
)
def test_damaged_or_foreign_file_is_a_miss_and_a_put_heals_it(volume, damage):
    daemon = volume.node()
    put(blocks := blocks_of(daemon), KEYS)
    assert blocks.demote(KEYS) == 5
    damage(volume.file_of(KEYS[2]))
    assert get(blocks, KEYS) == blocks.lookup(KEYS).prefix == 2
    put(blocks, KEYS)
    assert blocks.demote(KEYS) == get(blocks, KEYS) == 5
    assert not tier(daemon).error


@pytest.mark.parametrize("whole_tenant", [False, True])
def test_purge_reaches_the_volume_and_nodes_that_were_up_or_down(volume, whole_tenant):
    a, up, down = volume.node(), volume.node(), volume.node(disk_size="64Mi")
    for daemon in (a, up, down):
        put(blocks_of(daemon), KEYS)
    put(
        spared := blocks_of(a, "m" if whole_tenant else "n", tenant="b" if whole_tenant else None),
        KEYS,
    )
    assert spared.demote(KEYS) == blocks_of(down).demote(KEYS) == 5
    up.wait_until_written()
    down.kill()
    a.client().purge_tenant() if whole_tenant else blocks_of(a).purge()
    assert len(volume.files()) == 5
    a.crash_and_restart()
    assert blocks_of(down.start()).lookup(KEYS).tiers == [None] * 5
    eventually(lambda: tier(up, 1).blocks == 0, 5)
    assert [get(blocks_of(daemon), KEYS) for daemon in (a, up, down)] == [0, 0, 0]
    assert get(spared, KEYS) == 5
    put(blocks := blocks_of(down), KEYS)
    assert blocks.demote(KEYS) == get(blocks_of(up), KEYS) == 5
    down.crash_and_restart()
    assert blocks.lookup(KEYS).tiers == ["disk"] * 5


def test_purge_from_a_fast_clock_costs_a_node_its_blocks_only_once(volume):
    put(blocks := blocks_of(volume.node()), KEYS)
    blocks.purge()
    (marker,) = (path for path in volume.path.glob("purges/*") if path.name != "lock")
    marker.write_text(str(int(marker.read_text()) + 3600 * 10**6))
    assert blocks.lookup(KEYS).prefix == 0
    put(blocks, KEYS)
    assert blocks.demote(KEYS) == get(blocks, KEYS) == 5


def test_generation_that_the_volume_loses_is_put_back(volume):
    (blocks := blocks_of(volume.node())).purge()
    put(blocks, KEYS)
    (marker,) = (path for path in volume.path.glob("purges/*") if path.name != "lock")
    generation = marker.read_text()
    marker.unlink()
    assert blocks.demote(KEYS) == 5
    eventually(lambda: blocks.lookup(KEYS) and marker.exists())
    assert marker.read_text() == generation
    assert get(blocks_of(volume.node()), KEYS) == 5


def test_purge_takes_a_write_in_flight(volume):
    daemon = volume.node(FaultyDaemon)
    with daemon.fault("hung_mount_writes"):
        put(blocks_of(daemon), KEYS)
        daemon.wait_until_hanging()
        blocks_of(other := volume.node()).purge()
    daemon.wait_until_written()
    assert get(blocks_of(other), KEYS) == get(blocks_of(volume.node()), KEYS) == 0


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


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/mnt/kv", "must be a URL"),
        ("file://mnt/kv", "absolute path"),
        ("ftp://me:p%40ss@[::1]:21/kv", "scheme 'ftp', but the backends here are file://"),
        ("file://{folder}/absent/volume", "is it mounted"),
        ("file://{folder}", "'tierd shared format 2', but this version reads"),
    ],
)
def test_unusable_url_stops_the_start_and_shows_no_password(start_daemon, url, cause):
    daemon = start_daemon(started=False)
    (daemon.folder / "FORMAT").write_text("tierd shared format 2\n")
    url = url.format(folder=daemon.folder)
    result = tierd("serve", *daemon.flags, "--shared-url", url, "--shared-size", "1Gi")
    assert result.returncode == 1 and cause in result.stderr
    assert "p%40ss" not in result.stderr and "Traceback" not in result.stderr
    assert not (daemon.folder / "blocks").exists()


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
