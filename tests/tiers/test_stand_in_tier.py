"""Two stand-in tiers, which a real daemon serves gets from with no change to tierd's source.

Run as a script, this file is the `tierd` command with more tiers in `Node.lower_tiers`. They also
show the least that a local and a remote tier must do. Their hardware fails only when a test unplugs
it, so unlike real tiers they neither catch errors nor watch for hangs.
"""

import asyncio
import mmap
import os
import runpy
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, chain, content, get, put
from tests.tiers.conformance import (
    KEYS,
    RAM_SIZE,
    LowerConformance,
    Rig,
    WritableConformance,
    flip_a_byte,
)
from tierd.cli.main import main
from tierd.core.blocks import (
    NamespaceId,
    Tier,
    checksum,
    namespace_seed,
    pair,
    scopes,
    without_repeats,
)
from tierd.core.columns import column
from tierd.index.purges import PurgeRecorder
from tierd.policy.lru import Lru
from tierd.runtime.health import Health
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, answer_by, spawn_vital
from tierd.runtime.workers import Workers
from tierd.server.build import Node
from tierd.tiers.base import LocalTier, RemoteTier, TierStatus, WritableTier
from tierd.tiers.residency import Residency, Space
from tierd.v1 import block_store_pb2 as pb

FAR_BYTES = 32 << 20
STORED, REMOVED = pb.WatchResponse.KIND_STORED, pb.WatchResponse.KIND_REMOVED


async def follow_the_plug(health, folder):
    """The stand-in hardware fails while the file `unplugged` exists."""
    while True:
        unplugged = (folder / "unplugged").exists()
        if unplugged and not health.error:
            health.fail("it is unplugged", readable=False)
        elif health.error and not unplugged:
            health.recover()
        await asyncio.sleep(0.01)


class NothingToRecord(PurgeRecorder):
    """The store frees a local tier's purged blocks, and this one's do not outlive the daemon."""

    def record(self, purges):
        pass


class FarMemory(LocalTier, WritableTier):
    """A stand-in for slow memory, such as CXL's: a mapped file. Clients see it as `disk`."""

    name, title = Tier.DISK, "far memory"

    def __init__(self, node, folder):
        self.health = Health(self.name, on_change=self._announce)
        self.meter = Meter("read", self.name, guess=4e9)
        self.purges = NothingToRecord(self.title, self.health)
        space = Space(FAR_BYTES, [(0, FAR_BYTES)])
        quotas = [each.disk_quota for each in node.settings.tenants]
        self.residency = Residency(self.name, space, Lru, quotas, node.index, node.events)
        self.ram_held, self.wrote = Counter(), Signal()
        self._index, self._ram, self._arena = node.index, node.tiers.ram, node.tiers.ram.arena.view
        self._folder, self._threads = folder, Workers("far", 2)
        self._queued = column(bool, node.index.length)
        self._checksums = column(np.uint64, node.index.length)

    async def start(self):
        with (self._folder / "far").open("w+b") as file:
            file.truncate(FAR_BYTES)
            self._memory = memoryview(mmap.mmap(file.fileno(), FAR_BYTES))
        self.health.recover()
        spawn_vital(follow_the_plug(self.health, self._folder))

    def has(self, handles):
        return self.residency.here[handles] & self.health.readable

    def read(self, namespace, handles, target):
        self.residency.hold(handles)
        return self._read(namespace, handles, target)

    def save(self, namespace, chain, demanded=False):
        new = chain[self._ram.here[chain] & ~self.residency.here[chain] & ~self._queued[chain]]
        fits = namespace.stride <= self.residency.limit(namespace.id.tenant)
        if self.health.writable and fits and len(new := without_repeats(new)):
            self._ram.hold(new)
            self._queued[new] = True
            self.ram_held[namespace.tenant] += len(new) * namespace.stride
            spawn_vital(self._write(namespace, new))

    def owes(self, handles):
        return self._queued[handles]

    def is_safe(self, handles):
        return self.residency.here[handles]

    @property
    def is_settled(self):
        return not self.ram_held.total()

    def status(self):
        used, blocks = self.residency.used_bytes, self.residency.blocks
        unwritten = sum(list(self.ram_held.values()))
        return TierStatus(FAR_BYTES, used, blocks, unwritten, self.health.error, self.title)

    def _announce(self):
        for namespace, handles in self._index.scan(self._index.namespaces.values()):
            mine = handles[self.residency.here[handles]]
            self.residency.announce(namespace, mine, self.health.readable)

    async def _read(self, namespace, handles, target):
        source = self.residency.places(namespace, handles)
        with self.meter.moving(target.size):
            sums = await self._copy(namespace, handles, self._memory, source, self._arena, target)
        intact = sums == self._checksums[handles]
        self.residency.release(handles)
        self.residency.drop(handles[~intact], "damaged")
        return intact

    async def _write(self, namespace, handles):
        for block in np.split(handles, len(handles)):  # One at a time always fits.
            while (target := self.residency.reserve(namespace, 1)) is None:
                await self.residency.freed.wait()
            source = self._ram.places(namespace, block)
            sums = await self._copy(namespace, block, self._arena, source, self._memory, target)
            self._checksums[block] = sums
            self.residency.admit(namespace, block, target)  # It ignores a purged namespace.
            self._queued[block] = False
            self.ram_held[namespace.tenant] -= target.size
            self._ram.release(block)
            self.wrote.fire()

    def _copy(self, namespace, handles, old, source, new, target):
        """Returns a future of the blocks' checksums as they arrived."""
        size, keys = namespace.block_bytes, self._index.keys(handles)

        def copy():
            for start, to, length in pair(source.payload(size), target.payload(size)):
                np.copyto(np.asarray(new[to : to + length]), old[start : start + length])
            seed = namespace_seed(namespace.id, namespace.salt)
            blocks = zip(keys, target.each_payload(size))
            return np.array([checksum(seed, key, new, at) for key, at in blocks], np.uint64)

        return self._threads.run(copy)


def archived(folder, id, key):
    return folder.joinpath("archive", *scopes(id), key.hex())


def archive_sum(id, key, block):
    return checksum(namespace_seed(id, 0), key, memoryview(block), [(0, len(block))]).to_bytes(8)


class ArchivePurges(PurgeRecorder):
    """Records a purge by deleting its folder. That is enough only because one node reads it."""

    async def run(self, folder, thread):
        while True:
            while not self.pending:
                await self.work.wait()
            purge = next(iter(self.pending.values()))
            names = scopes(purge.id) if purge.id else [purge.scope]
            await thread.run(shutil.rmtree, folder.joinpath("archive", *names), True)
            self.recorded(purge)


class Archive(RemoteTier):
    """A stand-in for a read-only store that another program fills. Clients see it as `shared`."""

    name = Tier.SHARED

    def __init__(self, node, folder):
        super().__init__(node.index)
        self.health, self.meter = Health(self.name), Meter("read", self.name, guess=1e9)
        self.purges = ArchivePurges("archive", self.health)
        self._index, self._log, self._arena = node.index, node.purges, node.tiers.ram.arena.view
        self._folder, self._thread = folder, Workers("archive", 1)

    async def start(self):
        self.health.recover()
        spawn_vital(follow_the_plug(self.health, self._folder))
        spawn_vital(self.purges.run(self._folder, self._thread))

    async def find(self, id, keys, deadline, to_first_miss=False):
        files = [archived(self._folder, id, key) for key in keys]
        with suppress(OSError):
            found = await answer_by(self._thread.run(list, map(Path.exists, files)), deadline)
            self._log.confirm(id)
            if self.can_answer and not self.purges.is_behind(id.tenant):
                return np.array(found, np.uint32)
        return np.zeros(len(keys), np.uint32)

    async def read(self, namespace, handles, target):
        blocks = zip(self._index.keys(handles), target.each_payload(namespace.block_bytes))
        with self.meter.moving(target.size):
            return np.array([await self._thread.run(self._read, namespace.id, *b) for b in blocks])

    def status(self):
        return TierStatus(error=self.health.error, detail="archive")

    def _read(self, id, key, extents):
        file = archived(self._folder, id, key)
        data = file.read_bytes() if file.exists() else b""
        if data[id.block_bytes :] != archive_sum(id, key, data[: id.block_bytes]):
            file.unlink(missing_ok=True)
            return False
        for start, to, length in pair([(0, id.block_bytes)], extents):
            self._arena[to : to + length] = data[start : start + length]
        return True


def launch(*tiers):
    env = {"STAND_IN_TIERS": " ".join(tiers), "PYTHONPATH": os.pathsep.join(sys.path)}
    return {"command": (sys.executable, "-m", __name__), "env": env}


class StandInRig(Rig):
    def __init__(self, start_daemon, *tiers, **settings):
        super().__init__(start_daemon(ram_size=RAM_SIZE, **launch(*tiers), **settings))

    @contextmanager
    def broken(self):
        (plug := self.daemon.folder / "unplugged").touch()
        eventually(lambda: self.daemon.metric("tier_failed", tier=self.name))
        yield
        plug.unlink()


class FarMemoryRig(StandInRig):
    name, is_durable = "disk", False

    def damage(self, blocks, key):
        flip_a_byte(self.daemon.folder / "far", content(blocks, [key]))


class ArchiveRig(StandInRig):
    name = "shared"

    def store(self, blocks, keys):
        for key in keys:
            (file := self.file(blocks, key)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(
                (block := content(blocks, [key])) + archive_sum(id_of(blocks), key, block)
            )

    def damage(self, blocks, key):
        flip_a_byte(self.file(blocks, key), content(blocks, [key]))

    def file(self, blocks, key):
        return archived(self.daemon.folder, id_of(blocks), key)


def id_of(blocks):
    return NamespaceId("default", blocks.name, blocks.block_bytes)


class TestFarMemory(WritableConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start_class_daemon):
        return FarMemoryRig(start_class_daemon, "FarMemory")


class TestArchive(LowerConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start_class_daemon):
        return ArchiveRig(start_class_daemon, "Archive")


def test_get_that_waits_for_a_hung_read_is_served_by_a_put(start_daemon):
    rig = ArchiveRig(start_daemon, "Archive")
    blocks = rig.daemon.client().namespace("m", 64 * KI)
    (pipe := rig.file(blocks, KEYS[0])).parent.mkdir(parents=True)
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        getting = pool.submit(get, blocks, KEYS[:1])
        with pipe.open("wb"):  # This returns once the tier is reading, and then sends nothing.
            put(blocks, KEYS[:1])
            assert getting.result(10) == 1


def test_new_tiers_work_beside_the_real_disk_in_their_order(start_daemon):
    rig = ArchiveRig(start_daemon, "FarMemory", "Archive", disk_size="16Mi")
    blocks = (client := rig.daemon.client()).namespace("m", 64 * KI)
    put(blocks, KEYS[:3])
    assert blocks.demote(KEYS[:3]) == 3
    rig.store(blocks, KEYS[3:])
    assert [tier.blocks for tier in client.status().tiers] == [0, 0, 3, 0, 3]
    flip_a_byte(rig.daemon.disk_path / "blocks-0000", content(blocks, KEYS[:1]))
    assert blocks.lookup(KEYS).tiers == ["disk"] * 3 + ["shared"] * 2
    assert get(blocks, KEYS + chain("absent", 1)) == 5  # The damaged copy on disk is not read.
    assert rig.daemon.metric("corrupt_blocks_total") == 0
    assert blocks.purge() == 5
    assert [tier.blocks for tier in client.status().tiers] == [0] * 5


@pytest.fixture
def watched_block(start_daemon):
    """One block in far memory and on disk, stored after a watch began."""
    rig = FarMemoryRig(start_daemon, "FarMemory", disk_size="16Mi")
    blocks = (client := rig.daemon.client()).namespace("m", 64 * KI)
    events = client.watch()
    assert next(events).kind == pb.WatchResponse.KIND_SYNCED
    rig.store(blocks, KEYS[:1])
    return rig, blocks, events


def disk_events_until_purge(blocks, events):
    blocks.purge()
    before_purge = takewhile(lambda event: event.kind != event.KIND_PURGED, events)
    return [event.kind for event in before_purge if event.tier == pb.TIER_DISK]


def test_watchers_see_tiers_of_one_name_as_one(watched_block):
    rig, blocks, events = watched_block
    rig.damage(blocks, KEYS[0])
    assert [get(blocks, KEYS[:1]) for _ in range(2)] == [0, 1]  # The disk still has it.
    assert disk_events_until_purge(blocks, events) == [STORED]


def test_watchers_hear_of_a_loss_until_the_namesake_can_load_its_copy(watched_block):
    rig, blocks, events = watched_block
    flip_a_byte(rig.daemon.disk_path / "blocks-0000", content(blocks, KEYS[:1]))
    with rig.broken():
        assert get(blocks, KEYS[:1]) == 0
    eventually(lambda: blocks.lookup(KEYS[:1]).tiers == ["disk"])
    assert disk_events_until_purge(blocks, events) == [STORED, REMOVED, STORED]


def test_recovery_is_announced_although_the_namesake_has_the_block(watched_block):
    """If each left it to the other, two tiers that recover together would both stay silent."""
    rig, blocks, events = watched_block
    with rig.broken():
        pass
    eventually(lambda: not rig.daemon.metric("tier_failed", tier="disk"))
    assert disk_events_until_purge(blocks, events) == [STORED, STORED]


def test_hung_disk_that_skips_holds_up_no_put_beside_a_tier_that_waits(start_faulty_daemon):
    settings = {"disk_size": "64Mi", "disk_when_behind": "skip", "disk_timeout": "60s"}
    daemon = start_faulty_daemon(ram_size="8Mi", **launch("FarMemory"), **settings)
    blocks = daemon.client(timeout=2).namespace("m", 64 * KI)
    with daemon.fault("hung"):
        for name in "abcdefghij":
            put(blocks, keys := chain(name, 16))
            assert get(blocks, keys) == 16
        daemon.wait_until_hanging()


def test_recovery_of_one_tier_does_not_hide_the_failure_of_its_namesake(start_daemon):
    rig = FarMemoryRig(start_daemon, "FarMemory", disk_size="16Mi")

    def failed():
        return [bool(tier.error) for tier in rig.daemon.client().status().tiers[2:]]

    shutil.rmtree(rig.daemon.disk_path)
    with rig.broken():
        eventually(lambda: failed() == [True, True])
    eventually(lambda: failed() == [False, True])
    assert rig.daemon.metric("tier_failed", tier="disk") == 1


if __name__ == "__main__":
    real_tiers = Node.lower_tiers

    def lower_tiers(node):
        names, folder = os.environ["STAND_IN_TIERS"].split(), Path(node.settings.socket).parent
        return [globals()[name](node, folder) for name in names] + real_tiers(node)

    Node.lower_tiers = lower_tiers
    if "STAND_IN_FOLDER" in os.environ:  # This is a FaultyDaemon.
        runpy.run_module("tests.support.stand_in", run_name="__main__")
    sys.exit(main())
