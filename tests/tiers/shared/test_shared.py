import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.data import KI, MI, chain, get, put
from tests.support.faulty import FaultyDaemon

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
