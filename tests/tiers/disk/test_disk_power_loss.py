"""Power is lost at any moment, and with it writes that were not synced. It uses a stand-in.

POWER_LOSSES=500 tries more moments.
"""

import os
import random
import sys
from typing import NamedTuple

import pytest

from tests.support import power_loss
from tests.support.data import KI, chain, get, put
from tests.support.forked import ForkedDaemon
from tests.support.keys import wait_until_clean, with_keys

pytestmark = pytest.mark.abuse

SIZES = {"small": 20 * KI, "large": 300 * KI}


class Step(NamedTuple):
    """What the daemon had said by the time its journal had this length."""

    journal: int
    on_disk: set
    purged: set


def on_disk(client, blocks):
    found = set()
    for name, size in SIZES.items():
        keys = [key for own, key in blocks if own == name]
        tiers = client.namespace(name, size).lookup(keys).tiers
        found |= {(name, key) for key, tier in zip(keys, tiers) if tier == "disk"}
    return found


def work(daemon):
    """Fills the drives twice over, so that space is used again, and purges now and then."""
    client, stored, steps = daemon.client(), set(), [Step(0, set(), set())]
    for turn, name in enumerate(["small", "large", "large"] * 4):
        blocks, purged = client.namespace(name, SIZES[name]), steps[-1].purged
        if turn in (3, 10):
            blocks.purge()
            purged = purged | {block for block in stored if block[0] == name}
        else:
            put(blocks, keys := chain(turn, 7))
            assert blocks.demote(keys) == 7
            stored |= {(name, key) for key in keys}
        length = (daemon.folder / "journal").stat().st_size
        steps.append(Step(length, on_disk(client, stored), purged))
    assert daemon.metric("evicted_blocks_total", tier="disk", reason="full")
    return stored, steps


@pytest.mark.parametrize("key", [None, "a"])
def test_power_loss_keeps_what_was_durable_and_what_was_purged_stays_gone(
    start_daemon, tmp_path, key
):
    def drives(tree):
        return f"[{tree}/a, {tree}/b]"

    command, keyed = (sys.executable, power_loss.__file__), with_keys(tmp_path, key)
    live = start_daemon(False, ForkedDaemon, command=command, disk_size="8Mi", **keyed)
    (live.folder / "live").mkdir()
    live.env["STAND_IN_FOLDER"] = str(live.folder)
    stored, steps = work(live.start(disk_path=drives(live.folder / "live")))
    live.kill()
    events = power_loss.read_journal(live.folder / "journal")
    syncs = [at for at, event in enumerate(events) if event[1] == "sync"]
    answers = [sum(event[0] <= step.journal for event in events) for step in steps[1:]]

    daemon = start_daemon(False, ForkedDaemon, disk_size="8Mi", ram_size="8Mi", **keyed)
    daemon.settings["ram_refill"] = "off"  # A lookup must say which blocks are on disk.
    for seed in range(int(os.environ.get("POWER_LOSSES", 12))):
        chance = random.Random(seed)
        count = chance.choice(syncs if seed % 3 else answers)  # just before one, or just after
        power_loss.build_image(events[:count], chance, daemon.folder / "image")
        done = sum(step.journal <= events[count - 1][0] for step in steps) if count else 1
        before = steps[done - 1]
        after = before if count in answers else steps[min(done, len(steps) - 1)]
        with daemon.start(disk_path=drives(daemon.folder / "image")).client() as client:
            found = on_disk(client, stored)
            assert before.on_disk & after.on_disk <= found, seed
            assert not found & before.purged, seed
            for name, size in SIZES.items():
                keys = [key for own, key in found if own == name]
                blocks = client.namespace(name, size)
                assert get(blocks, keys) == len(keys), seed
            put(blocks, keys := chain("after", 7))
            assert blocks.demote(keys) == 7 and not daemon.metric("tier_failed"), seed
        daemon.kill()


def test_power_loss_while_the_key_changes_loses_no_block(start_daemon, tmp_path):
    command, keys = (sys.executable, power_loss.__file__), chain("a", 15)
    live = start_daemon(False, ForkedDaemon, disk_size="8Mi", **with_keys(tmp_path, "a"))
    (tree := live.folder / "live").mkdir()
    put(blocks := live.start(disk_path=tree / "a").client().namespace("m", 300 * KI), keys)
    assert blocks.demote(keys) == 15 and live.stop() == 0
    recorder = power_loss.Recorder(live.folder)  # The journal starts with that drive, synced.
    for event in (found := list(recorder.changes())):
        recorder.note(*event)
    for inode in {event[1] for event in found}:
        recorder.note("sync", inode)
    start = len(power_loss.read_journal(live.folder / "journal"))
    live.command, live.env["STAND_IN_FOLDER"] = command, str(live.folder)
    wait_until_clean(live.start(**with_keys(tmp_path, "b", "a")))
    live.kill()
    events = power_loss.read_journal(live.folder / "journal")
    syncs = [at for at, event in enumerate(events) if event[1] == "sync" and at >= start]

    daemon = start_daemon(False, ForkedDaemon, disk_size="8Mi", **with_keys(tmp_path, "b", "a"))
    for seed in range(int(os.environ.get("POWER_LOSSES", 12))):
        chance = random.Random(seed)
        power_loss.build_image(events[: chance.choice(syncs)], chance, daemon.folder / "image")
        with daemon.start(disk_path=daemon.folder / "image/a").client() as client:
            assert get(client.namespace("m", 300 * KI), keys) == 15, seed
        daemon.kill()
