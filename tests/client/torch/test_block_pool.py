import random

import pytest
import torch

from tests.support.daemon import eventually
from tierd_client import InvalidArgument, block_keys
from tierd_client.torch import BlockPool, PagedCache, PoolFull

B = 4


class Engine:
    """Its KV for a token is a hash of the whole prefix, so a wrong block shows."""

    def __init__(self, client, device, blocks=20):
        self.kv = torch.zeros((blocks, B), dtype=torch.int64, device=device)
        self.pool = BlockPool(PagedCache(client.namespace("m", 8 * B), [self.kv]), B)

    def start(self, tokens, salt=None):
        request = self.pool.acquire(tokens, salt)
        right = [hash((salt, *tokens[: at + 1])) for at in range(len(tokens))]
        assert request.cached_tokens < len(tokens)
        assert self.read(request)[: request.cached_tokens] == right[: request.cached_tokens]
        for at in range(request.cached_tokens, len(tokens)):
            self.kv[request.block_ids[at // B], at % B] = right[at]
        return request

    def read(self, request):
        return self.kv[request.block_ids].flatten().tolist()

    def run(self, tokens, salt=None):
        self.pool.release(request := self.start(tokens, salt), tokens)
        self.pool.flush()
        return request


def prompt(name, blocks):
    return [name * 1000 + at for at in range(blocks * B)]


@pytest.mark.parametrize(("length", "cached"), [(1, 0), (B - 1, 0), (B, 0), (B + 1, B), (2 * B, B)])
def test_prefix_is_reused_and_a_token_is_left(client, device, length, cached):
    engine, tokens = Engine(client, device), prompt(1, 2)[:length]
    engine.run(tokens)
    again = engine.run(tokens)
    assert (again.cached_tokens, again.loaded_tokens) == (cached, 0)
    assert engine.run(tokens, salt="other").cached_tokens == 0


def test_tails_move_down_above_90_percent_and_come_back(client, device):
    engine, keys = Engine(client, device), block_keys(prompt(1, 10), B)
    blocks = engine.pool.cache.blocks
    engine.run(prompt(1, 10))
    engine.run(prompt(2, 8))
    assert (engine.pool.used_blocks, blocks.lookup(keys).tiers) == (18, [None] * 10)
    engine.run(prompt(3, 3))
    assert engine.pool.used_blocks == 18
    assert blocks.lookup(keys).tiers == [None] * 7 + ["ram"] * 3
    assert [(each.pod, each.tier, each.prefix) for each in blocks.locate(keys)] == [
        ("pod-a", "gpu", 7)
    ]
    back = engine.run([*prompt(1, 10), 0])
    assert (back.cached_tokens, back.loaded_tokens) == (10 * B, 3 * B)


def test_running_requests_keep_their_blocks(client, device):
    engine = Engine(client, device)
    running = engine.start(prompt(1, 12))
    its_kv = engine.read(running)
    for name in range(2, 8):
        engine.run(prompt(name, 8))
    with pytest.raises(PoolFull, match="9 more blocks are needed, and running requests leave 8"):
        engine.start(prompt(9, 9))
    assert engine.read(running) == its_kv
    assert engine.pool.cache.blocks.lookup(block_keys(prompt(1, 12), B)).tiers == [None] * 12
    engine.pool.release(running)
    with pytest.raises(InvalidArgument, match="released"):
        engine.pool.release(running)


def test_random_requests_and_aborts_leak_no_block(client, device):
    engine, chance, running, loaded = Engine(client, device), random.Random(1), [], 0
    for _ in range(300):
        tokens = prompt(0, 1) + prompt(chance.randrange(1, 8), 6)[: chance.randrange(6 * B)]
        try:
            running.append((engine.start(tokens), tokens))
            loaded += running[-1][0].loaded_tokens
        except PoolFull:
            assert running
        while running and chance.random() < 0.5:
            request, tokens = running.pop(chance.randrange(len(running)))
            engine.pool.release(request, tokens if chance.random() < 0.8 else ())
    for request, tokens in running:
        engine.pool.release(request, tokens)
    assert loaded
    assert len(set(engine.start(prompt(9, 20)).block_ids)) == 20


def test_pool_works_without_a_daemon_and_reports_when_one_comes(start_daemon, device):
    daemon = start_daemon(started=False)
    engine = Engine(daemon.client(), device)
    for name in range(4):
        assert engine.run(prompt(name, 12)).cached_tokens == 0
    keys, router = block_keys(prompt(3, 12), B), daemon.client().namespace("m", 8 * B)
    for _ in range(2):
        daemon.start()
        eventually(
            lambda: [(each.tier, each.prefix) for each in router.locate(keys)] == [("gpu", 12)]
        )
        daemon.kill()
