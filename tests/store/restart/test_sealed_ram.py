"""With ram.path, RAM outlives a clean stop, and is empty whenever that cannot be shown safe."""

import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, free_port
from tests.support.data import KI, MI, chain, get, put
from tests.support.traffic import chat, play

KEYS = chain("a", 8)


@pytest.fixture
def sealed(start_daemon, ram_path):
    """A stopped daemon whose RAM has KEYS, and their namespace."""
    daemon = start_daemon(ram_path=ram_path)
    put(blocks := daemon.client().namespace("m", 5000), KEYS)
    assert daemon.stop() == 0
    return daemon, blocks


@pytest.mark.abuse
def test_every_block_pin_and_owner_is_back_in_a_full_and_shredded_arena(start_daemon, ram_path):
    daemon = start_daemon(ram_path=ram_path, ram_size="4Mi")
    client = daemon.client(pod="old")
    spaces = [client.namespace("m", size, model="llama") for size in (100, 9000, 300_001)]
    chains = [(spaces[name % 3], chain(name, 2 if name % 3 == 2 else 9)) for name in range(90)]
    for blocks, keys in chains:
        put(blocks, keys)
    assert spaces[0].pin(forever := chains[-3][1], label="x") == 9
    assert spaces[1].pin(chains[-2][1], ttl=3) == 9

    def state():
        status = client.status()
        holders = [blocks.locate(keys) for blocks, keys in chains]
        holders = [[(each.pod, each.tier, each.prefix) for each in some] for some in holders]
        return holders, status.tiers[1], {each.namespace.model for each in status.namespaces}

    before = state()
    daemon.restart()
    assert state() == before and before[1].used_bytes > 3 * MI
    counts = [get(blocks, keys) for blocks, keys in chains]
    assert sum(counts) == before[1].blocks
    eventually(lambda: client.status().pinned_bytes == 9 * 4 * KI)
    for name in range(30):  # New blocks take no space that a kept one still has.
        put(spaces[2], chain(f"new {name}", 2))
        assert all(get(blocks, keys) <= count for (blocks, keys), count in zip(chains, counts))
    assert get(spaces[0], forever) == spaces[0].unpin(forever, label="x") == 9


def test_lru_goes_on_in_its_order_across_namespaces(start_daemon, ram_path):
    daemon = start_daemon(ram_path=ram_path, ram_size="1Mi", ram_policy="lru")
    spaces = [daemon.client().namespace(name, 64 * KI) for name in "mn"]
    chains = [(spaces[at % 2], chain(at, 2)) for at in range(7)]
    for blocks, keys in chains + chains[:2]:
        put(blocks, keys)
        time.sleep(0.02)  # Times of last use are in ticks of 10 ms.
    daemon.restart()
    put(spaces[0], chain("new", 6))
    kept = [blocks.lookup(keys).prefix for blocks, keys in chains]
    assert kept[:4] == [2, 2, 0, 0] and kept[5:] == [2, 2]


def test_what_the_policy_has_learned_is_kept(start_daemon, ram_path):
    chains, hits = chat(400), []
    for restarts in (False, True):
        path = ram_path.with_name(f"ram-{restarts}")
        daemon = start_daemon(ram_path=path, ram_size="1Mi")
        play(blocks := daemon.client().namespace("chat", 8 * KI), chains[:300], 20, with_ids=True)
        if restarts:
            daemon.restart()
        hits.append(play(blocks, chains[300:], 20))
    assert hits[1] >= 0.97 * hits[0] > 100


def test_seal_serves_once_so_a_kill_starts_empty(sealed, ram_path):
    daemon, blocks = sealed
    assert [each.stat().st_mode & 0o777 for each in ram_path.iterdir()] == [0o600] * 2
    assert get(daemon.start() and blocks, KEYS) == 8
    with (ram_path / "arena").open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert "locked by another tierd" in daemon.refusal(socket=daemon.folder / "other")
    daemon.crash_and_restart()
    assert get(blocks, KEYS) == 0


def overwrite(path, old, new):
    path.write_bytes((data := path.read_bytes()).replace(old, new))
    assert old in data


def scribble(daemon, path):
    time.sleep(0.02)  # A file's times move in ticks.
    with (path / "arena").open("r+b") as file:
        file.write(b"x")


def run_another(daemon, path):
    daemon.start(ram_path="off").client().purge_tenant()
    daemon.stop()
    daemon.settings["ram_path"] = path


def boot_id():
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().strip()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda daemon, _: daemon.settings.update(ram_size="16Mi"), "ram.size has changed"),
        (lambda _, path: overwrite(path / "seal", b"format 1", b"format 2"), "another format"),
        (lambda _, path: overwrite(path / "seal", boot_id(), b"0"), "machine has restarted"),
        (lambda _, path: overwrite(path / "seal", KEYS[3], KEYS[4]), "wrong checksum"),
        (lambda _, path: os.truncate(path / "seal", 10), "its seal is of no use"),
        (lambda _, path: (path / "arena").chmod(0o666), "open to another user"),
        (scribble, "file has changed"),
        (run_another, "another daemon may have run"),
    ],
)
def test_any_doubt_starts_empty_and_says_why(sealed, ram_path, change, cause):
    daemon, blocks = sealed
    change(daemon, ram_path)
    daemon.start()
    assert get(blocks, KEYS) == 0 and cause in daemon.log
    put(blocks, KEYS)
    assert get(blocks, KEYS) == 8


def test_start_that_fails_loses_nothing(sealed):
    daemon, blocks = sealed
    assert "is it mounted" in daemon.refusal(disk_path="/nowhere/disk", disk_size="8Mi")
    taken = f"127.0.0.1:{free_port()}"
    assert "is it in use" in daemon.refusal(http=taken, grpc=taken)
    assert get(daemon.start() and blocks, KEYS) == 8


def test_folder_on_a_disk_or_beside_the_socket_is_refused(start_daemon, ram_path, tmp_path):
    daemon = start_daemon(started=False, ram_path=ram_path)
    assert "which engines mount" in daemon.refusal(socket=ram_path.parent / "tierd.sock")
    assert "not on tmpfs" in daemon.refusal(ram_path=f"{daemon.folder}-ram")
    assert "is it mounted" in daemon.refusal(ram_path=ram_path / "a" / "b")


def test_purges_during_the_stop_apply(volume, ram_path):
    daemon, other = volume.node(ram_path=ram_path), volume.node()
    put(kept := daemon.client().namespace("kept", 100), KEYS)
    put(purged := daemon.client().namespace("purged", 100), KEYS)
    daemon.stop()
    other.client().namespace("purged", 100).purge()
    daemon.start()
    assert (get(purged, KEYS), kept.lookup(KEYS).tiers) == (0, ["ram"] * 8)


def test_purge_that_another_daemon_left_on_the_disk_applies(start_daemon, ram_path):
    daemon = start_daemon(ram_path=ram_path, disk_size="64Mi")
    put(blocks := daemon.client().namespace("m", 100), KEYS)
    daemon.restart()
    assert blocks.lookup(KEYS).tiers == ["ram"] * 8 and "read " not in daemon.log
    daemon.stop()
    other = start_daemon(disk_path=daemon.disk_path, disk_size="64Mi")
    other.client().purge_tenant()
    other.stop()
    assert get(daemon.start() and blocks, KEYS) == 0


def test_blocks_that_only_ram_has_reach_a_new_disk_and_a_smaller_index_keeps_the_hottest(sealed):
    daemon, blocks = sealed
    daemon.start()
    for name in range(20):
        put(blocks, chain(name, 8))
    assert get(blocks, KEYS) == 8
    daemon.restart(disk_path=daemon.disk_path, disk_size="64Mi", index_max_blocks=64)
    assert 40 <= daemon.client().status().index_blocks <= 64
    eventually(lambda: daemon.metric("used_bytes", tier="disk") >= 40 * 8 * KI)
    daemon.crash_and_restart()
    assert get(blocks, KEYS) == 8


@pytest.mark.abuse
def test_arena_is_not_sealed_while_a_copy_into_it_hangs(start_faulty_daemon, ram_path):
    daemon = start_faulty_daemon(ram_path=ram_path, disk_size="64Mi", flush_timeout="100ms")
    put(blocks := daemon.client().namespace("m", MI), KEYS)
    assert blocks.demote(KEYS) == 8
    with daemon.fault("hung"), ThreadPoolExecutor() as threads:
        threads.submit(get, blocks, KEYS)
        daemon.wait_until_hanging()
        assert daemon.stop() == 0
    assert "RAM is not sealed" in daemon.log and not (ram_path / "seal").exists()
    shutil.rmtree(ram_path)
    assert get(daemon.start() and blocks, KEYS) == 8
