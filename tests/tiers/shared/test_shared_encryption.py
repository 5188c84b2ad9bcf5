"""An encrypted shared tier: what it hides, and nodes whose keys differ.

`python -m tests.tiers.shared.test_shared_encryption FOLDER` writes a sample.
"""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.data import KI, chain, get, put
from tests.support.forked import ForkedDaemon, ForkedFaultyDaemon
from tests.support.keys import files_in, findable, secrets_of, tier_status, with_keys
from tests.support.tools import SAMPLES
from tierd.core.blocks import NamespaceId, scopes

TENANT, NAME, MODEL, SIZE, KEYS = "tenant-acme", "weights-name", "model-llama", 5000, chain("a", 5)


@pytest.fixture
def node(volume):
    def start(*names, strict=False):
        return volume.node(ForkedDaemon, **with_keys(volume.path.parent, *names, strict=strict))

    return start


def blocks_of(daemon, name=NAME, **labels):
    return daemon.client(tenant=TENANT).namespace(name, SIZE, **labels)


def share(blocks, keys=KEYS):
    put(blocks, keys)
    assert blocks.demote(keys) == len(keys)
    return blocks


def share_with_labels(daemon, volume):
    put(blocks := blocks_of(daemon, model=MODEL, traits={"dtype": "bfloat16"}), KEYS)
    eventually(lambda: any(volume.glob("blocks/*/*-0")))
    return share(blocks)


def listed(daemon, **which):
    found = daemon.client(tenant=TENANT).list_namespaces(**which)
    return [(each.namespace.name, each.namespace.block_bytes) for each in found.namespaces]


def test_nothing_can_be_found_and_another_node_reads_and_purges_by_name(volume, node):
    blocks, reader = share_with_labels(node("a"), volume.path), node("a", strict=True)
    secrets = secrets_of(
        blocks, KEYS, TENANT, MODEL, "bfloat16", *scopes(NamespaceId(TENANT, NAME, SIZE))
    )
    assert findable(volume.path, secrets) == set()
    assert get(blocks_of(reader), KEYS) == 5
    share(blocks_of(reader, "no-labels"))
    operator = node("b", "a")
    assert listed(operator, model=MODEL) == [(NAME, SIZE)]
    assert listed(operator, name="no-labels") == [("no-labels", SIZE)]
    for name in (NAME, "no-labels"):
        operator.client(tenant=TENANT).purge_name(name)
    assert volume.files() == []


def test_turning_it_on_and_rotating_lose_nothing(volume, node):
    blocks = share(blocks_of(node(None)))
    assert {"start", "hex key", NAME} <= findable(volume.path, secrets_of(blocks, KEYS))
    share(blocks_of(first := node("a")), later := chain("b", 3))
    eventually(lambda: tier_status(first, "shared").old_blocks == 5)
    second = node("b", "a")
    eventually(lambda: second.metric("old_key_blocks", tier="shared") == 8)
    assert get(blocks_of(second), KEYS + later) == 8
    second.wait_until_written()  # What it has read, it stores under its own key.
    last = node("b", strict=True)
    assert get(blocks_of(last), KEYS + later) == 8
    eventually(lambda: tier_status(last, "shared").unreadable_blocks == 8)
    assert not tier_status(last, "shared").old_blocks
    blocks_of(second).purge()
    assert volume.files() == []


def test_nodes_with_different_keys_leave_each_others_blocks_alone(volume, node):
    nodes = [node("a", strict=True), node("b", strict=True), node(None)]
    for at, daemon in enumerate(nodes):
        share(blocks_of(daemon), chain(at, 3))
    before = files_in(volume.path / "blocks")
    for at, daemon in enumerate(nodes):
        hits = [get(blocks_of(daemon), chain(other, 3)) for other in range(3)]
        assert hits == [3 * (other == at) for other in range(3)]
        assert not daemon.metric("corrupt_blocks_total")
    listener = node(None, "a")  # It can read a key, but must never write its blocks in clear text.
    assert get(blocks_of(listener), chain(0, 3)) == 3
    listener.wait_until_written()
    assert files_in(volume.path / "blocks") == before
    eventually(lambda: "keys that this node lacks" in listener.log)
    blocks_of(nodes[2]).purge()  # A purge reaches every key.
    assert get(blocks_of(node("b")), chain(1, 3)) == 0


def test_forged_swapped_or_replayed_object_is_a_miss(volume, node):
    blocks = blocks_of(writer := node("a", strict=True))

    def file_of(blocks, key):
        known = set(volume.files())
        share(blocks, [key])
        (path,) = set(volume.files()) - known
        return path

    purged = file_of(blocks, KEYS[0]).read_bytes()
    blocks.purge()
    files = [file_of(blocks, key) for key in chain("a", 8)]
    stored = [each.read_bytes() for each in files]
    forgeries = [
        purged,
        stored[2],
        stored[1],
        file_of(blocks_of(writer, "other"), KEYS[3]).read_bytes(),
        file_of(blocks_of(node(None)), KEYS[4]).read_bytes(),
        bytes([stored[5][0] ^ 1]) + stored[5][1:],
        stored[6][:SIZE]
        + bytes([stored[6][SIZE] ^ 1])
        + stored[6][SIZE + 1 :],  # It is the parent.
    ]
    for path, data in zip(files, forgeries):
        path.write_bytes(data)
    assert [get(blocks, [key]) for key in chain("a", 8)] == [0] * 7 + [1]
    assert get(share(blocks), KEYS) == 5


def test_purge_by_name_reaches_sizes_that_only_another_key_has(volume, node):
    share(blocks_of(node("a")))
    share(node(None).client(tenant=TENANT).namespace(NAME, 100))
    assert not node("b", strict=True).client(tenant=TENANT).purge_name(NAME).gaps
    assert get(blocks_of(node("a")), KEYS) == 0
    assert get(node(None).client(tenant=TENANT).namespace(NAME, 100), KEYS) == 0
    share(blocks_of(node("a")))
    assert get(blocks_of(node("a")), KEYS) == 5


@pytest.mark.abuse
@pytest.mark.parametrize("disk", [{}, {"disk_size": "16Mi"}])
def test_new_copies_neither_delay_gets_nor_cut_them_short(volume, node, disk):
    keys, keyed = chain("long", 200), with_keys(volume.path.parent, "a")
    share(node(None).client().namespace("m", 128 * KI), keys)
    daemon = volume.node(ForkedFaultyDaemon, ram_size="8Mi", shared_timeout="60s", **disk, **keyed)
    readers = [daemon.client().namespace("m", 128 * KI) for _ in range(4)]
    with daemon.fault("hung_mount_writes"), ThreadPoolExecutor() as threads:
        assert list(threads.map(get, readers, [keys] * 4)) == [200] * 4


def write_sample(target):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        settings = {"shared_url": Path(target).absolute().as_uri(), "shared_size": "256Mi"}
        daemon = Daemon(Path(name), **settings, **with_keys(Path(name), "sample")).start()
        share_with_labels(daemon, Path(target))
        daemon.close()


def test_sample_is_served_whole(volume, node):
    shutil.copytree(SAMPLES / "encrypted-shared-1", volume.path)
    daemon = node("sample", strict=True)
    assert listed(daemon, model=MODEL) == [(NAME, SIZE)] and get(blocks_of(daemon), KEYS) == 5


if __name__ == "__main__":
    write_sample(sys.argv[1])
