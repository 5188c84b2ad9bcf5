"""The adaptive policy never gets noticeably fewer hits than LRU, and still wins where it can."""

import random

import numpy as np
import pytest

from tests.support.data import KI
from tests.support.traffic import play
from tests.support.workloads import SHAPES, trace_of, workload
from tierd.policy import adaptive
from tierd.replay.simulate import simulate


def both(trace, capacity):
    return (simulate(trace, policy, capacity) for policy in ("adaptive", "lru"))


@pytest.mark.parametrize("shape", SHAPES)
def test_generated_workloads_get_the_hits_of_lru(shape):
    for seed, (capacity, requests) in enumerate([(64, 700), (100, 150), (400, 500)]):
        hits, lru = both(workload(shape, capacity, requests, seed), capacity)
        assert hits.sum() >= 0.995 * lru.sum(), (capacity, requests, seed)


def test_without_the_guard_the_agents_would_lose(monkeypatch):
    """So the workloads are hard enough to show a guard that does not work."""
    monkeypatch.setattr(adaptive.Guard, "most_at_stake", lambda *_: 1e9)
    hits, lru = both(workload("agents", 64, 700, 0), 64)
    assert hits.sum() < 0.97 * lru.sum()


@pytest.mark.parametrize("seed", range(4))
def test_with_no_loan_even_a_model_that_is_noise_is_never_behind(seed, monkeypatch):
    """The bound holds after every request, and whatever the policy believes."""
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    monkeypatch.setattr(adaptive, "_MAX_LOAN", 0)
    monkeypatch.setattr(adaptive, "_FADE", 0)  # It thus forgets that its trial loses.
    monkeypatch.setattr(
        "tierd.policy.model._worth_and_chance", lambda table: numbers.random((2, *table.shape))
    )
    chains = [[]]
    for number in range(1, 900):
        stem = chance.choice(chains[-8:])[: chance.randint(0, 90)]
        chains.append(stem + [20 * number + at for at in range(chance.randint(0, 19))])
    hits, lru = both(trace_of([np.array(chain, np.int64) for chain in chains]), 64)
    assert (hits < lru).any()
    assert (hits.cumsum() >= 0.997 * lru.cumsum()).all()


def test_loop_on_which_lru_never_hits_keeps_most_of_the_cache_in_use():
    chains = [np.arange(1, 11) + 10 * (number % 12) for number in range(400)]
    hits, lru = both(trace_of(chains), 100)
    assert lru.sum() == 0 and hits[200:].mean() > 7


def test_policy_wins_again_after_traffic_that_suited_lru():
    first, then = workload("recent", 100, 800, 0).chains, workload("chats", 100, 3000, 0).chains
    hits, lru = both(trace_of(first + [chain + 100_000 for chain in then]), 100)
    assert hits[:800].sum() >= 0.995 * lru[:800].sum()
    assert hits[2300:].sum() > 1.1 * lru[2300:].sum()


def test_daemon_serves_a_few_agents_as_well_as_with_lru(start_daemon):
    chains, hits = [chain.tolist() for chain in workload("agents", 64, 300, 0).chains], []
    for policy in ("adaptive", "lru"):
        daemon = start_daemon(ram_size=f"{64 * 16 * KI}B", ram_policy=policy)
        hits.append(play(daemon.client().namespace("m", 16 * KI), chains, 16, with_ids=True))
    assert hits[0] >= 0.995 * hits[1] > 1000
