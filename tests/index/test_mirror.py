"""A router's copy of the index, kept from Watch."""

import random
import threading
from contextlib import closing, suppress

from tests.support.daemon import eventually
from tests.support.data import KI, chain, put
from tierd.v1 import block_store_pb2 as pb
from tierd_client import TierdError


class Mirror:
    """Loses some events on purpose, and starts again when the numbers show it."""

    def __init__(self, client, loss):
        self.client, self.loss = client, loss
        self.blocks, self.boots = set(), set()
        self.lost = self.gaps = 0
        self.stopping = False
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        chance = random.Random(0)
        while not self.stopping:
            with suppress(TierdError), closing(self.client.watch()) as events:
                self._follow(events, chance)

    def _follow(self, events, chance):
        blocks, expected, has_lost = set(), 1, False
        for event in events:
            if not has_lost and chance.random() < self.loss:
                has_lost = True
                continue
            self.lost += has_lost
            if event.sequence != expected:
                self.gaps += 1
                return
            expected += 1
            self.boots.add(event.boot_id)
            apply(blocks, event)
            self.blocks = frozenset(blocks)


def apply(blocks, event):
    named = {(event.namespace.name, event.tier, key) for key in event.keys}
    if event.kind == event.KIND_STORED:
        blocks |= named
    elif event.kind == event.KIND_REMOVED:
        blocks -= named
    elif event.kind == event.KIND_PURGED:
        blocks -= {each for each in blocks if each[0] == event.namespace.name}


def test_mirror_sees_every_gap_and_ends_equal_to_the_index(start_daemon):
    daemon = start_daemon(ram_size="1Mi", disk_size="4Mi")
    client, chance, used = daemon.client(), random.Random(1), set()
    mirror = Mirror(daemon.client(), loss=0.05)
    for step in range(120):
        if step == 50:
            daemon.crash_and_restart()
            eventually(lambda: client.connected)
        if step == 100:
            mirror.loss = 0
        blocks, keys = client.namespace(chance.choice("mn"), 32 * KI), chain(step % 40, 6)
        used.update(keys)
        put(blocks, keys)
        if step % 30 == 10:
            blocks.purge()
    daemon.wait_until_written()

    def best_tiers():
        """From lookups, which do not pass through the events."""
        tiers = {name: client.namespace(name, 32 * KI).lookup(used).tiers for name in "mn"}
        return {(n, key): tier for n in "mn" for key, tier in zip(used, tiers[n]) if tier}

    def mirrored(blocks):
        names = {pb.TIER_RAM: "ram", pb.TIER_DISK: "disk"}
        return {(n, key): names[tier] for n, tier, key in sorted(blocks, reverse=True)}

    late = Mirror(daemon.client(), loss=0)  # a router that has restarted
    eventually(lambda: mirrored(mirror.blocks) == mirrored(late.blocks) == best_tiers())
    assert set(best_tiers().values()) == {"ram", "disk"}
    assert mirror.gaps == mirror.lost > 3 and len(mirror.boots) == 2
    mirror.stopping = late.stopping = True


def test_mirror_lists_a_drives_blocks_only_while_they_can_be_read(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="16Mi", disk_timeout="300ms")
    put(blocks := daemon.client().namespace("m", 32 * KI), keys := chain("a", 6))
    assert blocks.demote(keys) == 6
    early = Mirror(daemon.client(), loss=0)
    eventually(lambda: len(early.blocks) == 6)
    with daemon.fault("hung"):
        put(blocks, new := chain("b", 1))
        in_ram = {("m", pb.TIER_RAM, new[0])}
        eventually(lambda: early.blocks == in_ram)
        late = Mirror(daemon.client(), loss=0)
        eventually(lambda: late.blocks == in_ram)
    on_disk = {("m", pb.TIER_DISK, key) for key in keys + new}
    eventually(lambda: early.blocks == late.blocks == in_ram | on_disk)
    early.stopping = late.stopping = True
