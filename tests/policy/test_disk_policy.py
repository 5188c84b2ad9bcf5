"""The disk's policy in a real daemon: it learns, lasts, and does what a replay says."""

import time

import numpy as np
import pytest

from tests.support.data import KI, MI, chain, put
from tests.support.traffic import both_policies, chat, keys_of, play
from tests.support.workloads import trace_of
from tierd.replay.simulate import simulate_tiers
from tierd.tiers.disk.drive import data_bytes

SIZE, RAM_BLOCKS, DISK_SIZE = 32 * KI, 48, 8 * MI
DISK_BLOCKS = data_bytes(DISK_SIZE, 1 << 20) // SIZE
CHAINS = chat(500)
SETTINGS = {"ram_size": f"{RAM_BLOCKS * SIZE}B", "disk_size": f"{DISK_SIZE}B", "ram_policy": "lru"}


def play_slowly(daemon, chains):
    """Lets the disk write each request before the next comes, as a replay does."""
    blocks, hits = (client := daemon.client()).namespace("chat", SIZE), 0
    for each in chains:
        hits += play(blocks, [each], piece=32)
        while any(tier.unwritten_bytes for tier in client.status().tiers):
            time.sleep(0.001)
    return hits


def replayed(policy, chains=CHAINS):
    trace = trace_of([np.array(each) + 1 for each in chains])
    return simulate_tiers(trace, ("lru", RAM_BLOCKS), (policy, DISK_BLOCKS))


def test_disk_that_learns_gets_more_hits_than_one_with_lru():
    assert np.sum(replayed("adaptive")) > 1.5 * np.sum(replayed("lru"))


@pytest.mark.abuse
@both_policies
def test_replay_gives_the_hits_of_each_tier_of_a_daemon(start_daemon, policy):
    play_slowly(daemon := start_daemon(disk_policy=policy, **SETTINGS), CHAINS)
    for tier, hits in zip(("ram", "disk"), replayed(policy)):
        assert daemon.metric("served_blocks_total", tier=tier) == pytest.approx(hits.sum(), rel=0.1)


@pytest.mark.abuse
def test_disk_keeps_what_it_has_learned_and_what_ram_has_across_a_restart(start_daemon):
    play_slowly(daemon := start_daemon(**SETTINGS), CHAINS)
    blocks, keys = daemon.client().namespace("chat", SIZE), keys_of(CHAINS[-1])
    daemon.restart(ram_refill="off")
    assert blocks.lookup(keys).tiers == ["disk"] * len(keys)
    later = [[each + 10**6 for each in ids] for ids in chat(63)]  # A new policy is LRU so long.
    assert play_slowly(daemon, later) > 1.2 * np.sum(replayed("adaptive", later))


@pytest.mark.abuse
def test_pinned_blocks_stay_on_a_disk_that_turns_over(start_daemon):
    daemon = start_daemon(**SETTINGS)
    put(blocks := daemon.client().namespace("m", SIZE), pinned := chain("pinned", 8))
    assert blocks.pin(pinned) == 8
    for turn in range(6):
        put(blocks, other := chain(turn, 1))
        assert blocks.pin(other) == 1  # The daemon then soon marks all pinned blocks as used.
        time.sleep(0.7)
        for number in range(8):
            put(blocks, chain(f"{turn} {number}", 8))
            daemon.wait_until_written()
    daemon.crash_and_restart()
    assert blocks.lookup(pinned).prefix == 8
