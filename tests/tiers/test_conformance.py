"""The conformance suite, on each of tierd's tiers."""

import pytest

from tests.support.daemon import eventually
from tests.support.data import content, put
from tests.support.faulty import FaultyDaemon
from tests.support.volume import Volume
from tests.tiers.conformance import (
    RAM_SIZE,
    Conformance,
    LowerConformance,
    Rig,
    WritableConformance,
    flip_a_byte,
)


class RamRig(Rig):
    name = "ram"

    def store(self, blocks, keys):
        put(blocks, keys)


class DiskRig(Rig):
    name = "disk"

    def damage(self, blocks, key):
        flip_a_byte(self.daemon.disk_path / "blocks-0000", content(blocks, [key]))

    def broken(self):
        return self.daemon.fault("hung")


class SharedRig(Rig):
    name = "shared"

    def __init__(self, volume):
        self.volume = volume
        settings = {"ram_size": RAM_SIZE, "shared_size": "32Mi", "shared_timeout": "1s"}
        super().__init__(volume.node(FaultyDaemon, **settings))

    def damage(self, blocks, key):
        block = content(blocks, [key])
        (file,) = [each for each in self.volume.files() if each.read_bytes().startswith(block)]
        flip_a_byte(file, block)

    def broken(self):
        return self.daemon.fault("odd_mount")


class PeerRig(Rig):
    """The tier is another node, which has the blocks on its disk."""

    name = "peer"

    def __init__(self, fleet):
        self.holder = DiskRig(fleet.node("holder", disk_size="128Mi"))
        super().__init__(fleet.node("reader", ram_size=RAM_SIZE, cluster_lookup_timeout="2s"))

    def store(self, blocks, keys):
        theirs = self.holder.daemon.client().namespace(blocks.name, blocks.block_bytes)
        self.holder.store(theirs, keys)
        eventually(lambda: all(blocks.lookup([key]).prefix for key in keys))

    def damage(self, blocks, key):
        self.holder.damage(blocks, key)

    def broken(self):
        return self.holder.daemon.frozen()


class TestRam(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start_class_daemon):
        return RamRig(start_class_daemon(ram_size=RAM_SIZE))


class TestDisk(WritableConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start_class_daemon):
        settings = {"ram_size": RAM_SIZE, "disk_size": "32Mi", "disk_timeout": "1s"}
        return DiskRig(start_class_daemon(kind=FaultyDaemon, **settings))


class TestShared(WritableConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start_class_daemon):
        return SharedRig(Volume(start_class_daemon))


@pytest.mark.fleet
class TestPeer(LowerConformance):
    @pytest.fixture
    def rig(self, fleet):
        return PeerRig(fleet)
