"""The adaptive policy alone. Handles stand for the blocks."""

import random

import numpy as np
import pytest

from tests.support.traffic import chat
from tierd.policy import history
from tierd.policy.adaptive import Adaptive
from tierd.policy.base import Above, Facts, Use


def handles(blocks):
    return np.array(blocks, np.int64)


class Cache:
    def __init__(self, capacity, length=20_000):
        self.parent, self.size, self.holds = np.zeros((3, length), np.int32)
        self.size[:] = 1
        self.facts = Facts(self.parent, self.size, self.holds)
        self.policy = Adaptive(self.facts)
        self.capacity, self.stored = capacity, set()

    def touch(self, use, blocks, stranded=False):
        self.policy.learn(use, handles(blocks))
        self.policy.use(handles([each for each in blocks if each in self.stored]))
        self.policy.add(handles([each for each in blocks if each not in self.stored]), stranded)
        self.stored.update(blocks)

    def request(self, ids, piece=1000):
        use, chain = Use(), [id + 1 for id in ids]
        self.parent[chain[1:]] = chain[:-1]
        for start in range(0, len(chain), piece):
            self.touch(use, chain[start : start + piece])
        while (excess := len(self.stored) - self.capacity) > 0:
            self.stored.difference_update(self.policy.evict(excess, excess).tolist())
        return handles(chain)


@pytest.mark.parametrize("seed", range(8))
def test_no_block_is_lost_held_ones_stay_and_free_leaves_go_first(seed, monkeypatch):
    monkeypatch.setattr(history, "MAX_RUNS", (12, 1000)[seed % 2])
    chance, cache, uses = random.Random(seed), Cache(0, 41), [Use(), Use()]
    policy, stored, holds = cache.policy, cache.stored, cache.holds
    cache.parent[1:] = [chance.choice((at, at, chance.randint(0, at))) for at in range(40)]
    cache.size[:] = [chance.choice((1, 5)) for _ in range(41)]
    if seed >= 6:  # It is a lower tier, and RAM has some of the blocks, a few of them pinned.
        cache.facts.above = Above(np.arange(41) % 3 == 0, np.arange(41) % 9 == 0)

    def evict(size, count):
        victims = policy.evict(size, count)
        if victims is None:
            assert all(holds[each] for each in stored)
            return
        left = victims.tolist()
        assert len(left) <= count and cache.size[victims].sum() < size + 5
        while left:
            free = {each for each in stored if not holds[each]}
            allowed = free - {cache.parent[each] for each in stored} or free
            left.remove(gone := next(each for each in left if each in allowed))
            stored.remove(gone)

    for _ in range(1500):
        blocks = [chance.randint(1, 40)]
        while cache.parent[blocks[0]] and chance.random() < 0.85:
            blocks.insert(0, int(cache.parent[blocks[0]]))
        if chance.random() < 0.2:
            blocks = chance.sample(range(1, 41), 4)
        match chance.choice(["new", "touch", "touch", "remove", "hold", "release", "evict"]):
            case "new":
                uses[chance.randrange(2)] = Use()
            case "touch":
                (use := chance.choice(uses)).storing = chance.random() < 0.3
                cache.touch(use, blocks, stranded=chance.random() < 0.1)
            case "remove":
                policy.remove(handles([each for each in blocks[-2:] if each in stored]))
                stored.difference_update(blocks[-2:])
            case "hold":
                holds[blocks[-1]] = 1
            case "release":
                holds[blocks] = 0
                policy.released(handles(blocks))
            case "evict":
                evict(chance.randint(1, 30), chance.randint(1, 12))
    holds[:] = 0
    policy.released(handles(range(1, 41)))
    for _ in range(len(stored)):
        evict(1, 1)
    assert not stored and policy.evict(1, 1) is None


def test_request_in_pieces_teaches_the_same_as_a_whole_one():
    whole, pieces = Cache(10_000), Cache(10_000)
    for chain in chat(300):
        whole.request(chain)
        pieces.request(chain, piece=2)
    ours, theirs = (cache.policy.history.model for cache in (whole, pieces))
    assert ours.reused.sum() == pytest.approx(theirs.reused.sum()) and ours.reused.sum() > 100
    for traits, kind in ours.classes.items():
        assert np.allclose(ours.reused[kind], theirs.reused[theirs.classes[traits]])


def test_chance_tells_a_conversation_from_a_prompt_that_never_returns():
    cache = Cache(150)
    assert cache.policy.chance(cache.request([0, 15_000])) == 1
    for chain in chat(600):
        cache.request(chain)
    cache.capacity = 1000
    assert cache.policy.chance(cache.request([0, *range(16_000, 16_003)])) > 0.6
    assert cache.policy.chance(cache.request([0, *range(17_000, 17_020)])) < 0.2


def test_history_is_bounded_by_the_blocks_and_by_a_number_of_runs(monkeypatch):
    cache = Cache(50)
    for chain in chat(300):
        cache.request(chain)
    assert 1400 < cache.policy.history.known <= 32 * 50
    monkeypatch.setattr(history, "MAX_RUNS", 20)
    for id in range(10_000, 10_100):
        cache.request([id])
    assert len(cache.policy.history.runs) == 20
    assert cache.stored == set(range(10_051, 10_101))
