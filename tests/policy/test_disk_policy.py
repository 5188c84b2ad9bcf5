"""The disk's policy in a real daemon: it learns, lasts, and does what a replay says."""

import time

import numpy as np
import pytest

from tests.support.data import KI, MI
from tests.support.traffic import both_policies, chat, play
from tests.support.workloads import trace_of
from tierd.replay.simulate import simulate_tiers
from tierd.tiers.disk.drive import data_bytes

SIZE, RAM_BLOCKS, DISK_SIZE = 32 * KI, 48, 8 * MI
DISK_BLOCKS = data_bytes(DISK_SIZE, 1 << 20) // SIZE
CHAINS = chat(330)
SETTINGS = {"ram_size": f"{RAM_BLOCKS * SIZE}B", "disk_size": f"{DISK_SIZE}B", "ram_policy": "lru"}


def play_slowly(daemon, chains):
    """Lets the disk write each request before the next comes, as a replay does."""
    blocks, hits = (client := daemon.client()).namespace("chat", SIZE), 0
    for each in chains:
        hits += play(blocks, [each], piece=32)
        while any(tier.unwritten_bytes for tier in client.status().tiers):
            time.sleep(0.001)
    return hits


def replayed(policy):
    trace = trace_of([np.array(each) + 1 for each in CHAINS])
    return simulate_tiers(trace, ("lru", RAM_BLOCKS), (policy, DISK_BLOCKS))


@both_policies
def test_replay_gives_the_hits_of_each_tier_of_a_daemon(start_daemon, policy):
    play_slowly(daemon := start_daemon(disk_policy=policy, **SETTINGS), CHAINS)
    for tier, hits in zip(("ram", "disk"), replayed(policy)):
        print(
            policy, tier, daemon.metric("served_blocks_total", tier=tier), hits.sum(), DISK_BLOCKS
        )
        assert daemon.metric("served_blocks_total", tier=tier) == pytest.approx(hits.sum(), rel=0.1)
    assert np.sum(replayed("adaptive")) > 1.5 * np.sum(replayed("lru"))
