"""A prompt that ends or branches inside a stored chunk hits as it would with single pages."""

import json
import random
import time
from functools import partial

import pytest
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from benchmarks.engines.sglang_chunks import compare
from tests.client.sglang.engine import SIZE, Engine, prompt
from tests.client.sglang.pools import PAGE, blocks_in_ram, mha_pool, page_keys
from tests.support.daemon import eventually
from tierd.replay.trace import read
from tierd_client import Unavailable
from tierd_client.blocks import Blocks
from tierd_client.router import stored_models


def namespace(daemon, group):
    (model,) = stored_models(daemon.client())
    return next(blocks for blocks in model.namespaces if f"/{group}/" in blocks.name)


def entries(daemon):
    return sum(map(blocks_in_ram, daemon.client().status().namespaces))


def test_another_server_hits_up_to_any_page_of_a_chunk(engine, daemon):
    engine().store(prompt(1, 12))
    assert entries(daemon) == 2 * 12 // SIZE
    for pages in range(1, 12):
        for tokens in (prompt(1, pages), prompt(1, pages, 2, 9)):
            assert engine().exists(tokens) == engine().load(tokens) == pages


def test_a_call_that_ends_inside_a_chunk_does_not_end_the_hit(engine):
    """SGLang stops at a short answer. Its calls start after its own pages, so anywhere."""
    tokens, reader = prompt(1, 22, 2, 3), engine()
    engine().store(prompt(1, 28))
    assert [reader.exists(tokens, at, at + 8) for at in (1, 9, 17)] == [8, 8, 5]
    assert [reader.load(tokens, at, at + 8) for at in (1, 9, 17)] == [8, 8, 5]


def test_a_lookup_that_starts_and_ends_in_one_chunk_finds_it(engine):
    tokens, reader = prompt(1, 7, 2, 5), engine()
    engine().store(prompt(1, 12))
    assert engine().exists(tokens, 5, before=page_keys(tokens)[:5]) == 2
    assert reader.exists(tokens, 0, 5) + reader.exists(tokens, 5) == 7


def test_chunks_that_share_their_first_pages_are_all_found(engine):
    """Each writer stores its whole prompt, as it does when it had found nothing."""
    size = {"chunk_bytes": 100_000}  # 8 pages
    stored = [prompt(1, 16), prompt(1, 10, 2, 6), prompt(1, 10, 2, 2, 3, 4), prompt(1, 9, 4, 7)]
    for tokens in stored:
        assert engine(**size).store(tokens) == 16
    for tokens in stored:
        part = tokens[: 14 * PAGE] + prompt(9, 4)
        assert engine(**size).exists(part) == engine(**size).load(part) == 14


def test_a_hit_goes_on_after_pages_that_only_another_prompts_chunk_has(engine):
    tokens = prompt(1, 2, 2, 13)
    engine().store(tokens, 2)
    engine().store(prompt(1, 4))
    assert engine().exists(tokens) == engine().load(tokens) == 15


def test_a_sliding_window_that_ends_inside_a_chunk_is_found(engine):
    tokens, reader = prompt(1, 10, 2, 3), engine(name=PoolName.SWA)
    engine().store(prompt(1, 16))
    engine(name=PoolName.SWA).store(prompt(1, 16), 4)
    keys = page_keys(tokens)
    window = PoolTransfer(PoolName.SWA, keys=keys[:3], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    assert reader.storage.batch_exists_v2(keys, [window]).kv_hit_pages == 10
    assert reader.load(tokens, 7, 10) == 3


def test_ranks_share_lists_but_each_needs_its_own_chunk(backend, daemon):
    def rank(number):
        return Engine(partial(backend, tp_rank=number, tp_size=2), mha_pool())

    rank(0).store(prompt(1, 8))
    assert [rank(number).exists(prompt(1, 6)) for number in (0, 1)] == [6, 0]
    rank(1).store(prompt(1, 8))
    assert rank(1).load(prompt(1, 6)) == 6 and entries(daemon) == 2 + 2 + 2


def test_lists_and_their_chunks_return_from_disk(engine, daemon):
    engine().store(prompt(1, 8))
    daemon.wait_until_written()
    daemon.crash_and_restart()
    assert engine().exists(prompt(1, 7)) == engine().load(prompt(1, 7)) == 7


def test_a_list_whose_chunk_is_gone_is_a_miss(engine, daemon):
    engine().store(prompt(1, 8))
    namespace(daemon, "kv").purge()
    assert engine().exists(prompt(1, 3)) == engine().load(prompt(1, 3)) == 0


def test_a_list_whose_chunk_is_gone_does_not_hide_the_chunks_after_it(engine, daemon):
    size, hits = {"chunk_bytes": 100_000}, []  # 8 pages, of which a system prompt fills 6
    engine(**size).store(prompt(1, 6, 2, 2))
    namespace(daemon, "kv").purge()
    for question in range(3, 7):
        server, tokens = engine(**size), prompt(1, 6, question, 2)
        hits.append(server.exists(tokens))
        server.store(tokens, hits[-1])
    assert hits == [0, 6, 6, 6]


def test_a_chunk_that_returns_under_its_own_list_is_stored_once(engine, daemon):
    engine().store(prompt(1, 8))
    namespace(daemon, "kv").purge()
    server = engine()
    assert (server.exists(prompt(1, 8)), server.store(prompt(1, 8))) == (0, 8)
    assert entries(daemon) == 2 + 2


def test_a_wrong_list_never_gives_wrong_pages(engine, daemon):
    engine().store(prompt(1, 4))
    ours, theirs = page_keys(prompt(2, 3)), page_keys(prompt(1, 4))
    wrong = bytes.fromhex("".join(ours + theirs[3:]))
    namespace(daemon, "page_lists").put([bytes.fromhex(ours[0])], wrong)
    assert engine().load(prompt(2, 3)) == 0


def test_a_load_brings_lost_lists_back(engine, daemon):
    engine().store(prompt(1, 12))
    namespace(daemon, "page_lists").purge()
    assert engine().exists(prompt(1, 10)) == 8
    assert engine().load(prompt(1, 12)) == 12
    eventually(lambda: engine().exists(prompt(1, 10)) == 10)


def test_loads_in_quick_succession_bring_all_of_their_lists_back(engine, daemon, monkeypatch):
    def slow(*arguments, **named):
        time.sleep(0.05)
        return get(*arguments, **named)

    server, tokens, get = engine(), prompt(1, 32), Blocks.get
    server.store(tokens)
    namespace(daemon, "page_lists").purge()
    monkeypatch.setattr(Blocks, "get", slow)
    assert [server.load(tokens, at, at + 8) for at in range(0, 32, 8)] == [8] * 4
    eventually(lambda: entries(daemon) == 2 * 32 // SIZE)


def test_the_pools_of_a_hybrid_model_share_one_wait_for_slow_lists(engine, monkeypatch):
    engine().store(prompt(1, 16))
    engine(name=PoolName.SWA).store(prompt(1, 16))
    reader, keys = engine(name=PoolName.SWA, lookup_timeout=1), page_keys(prompt(1, 10, 2, 3))
    monkeypatch.setattr(Blocks, "get", lambda *_, **__: time.sleep(2) or 0)
    sidecar = PoolTransfer(PoolName.SWA, keys=keys)
    assert reader.storage.batch_exists_v2(keys, [sidecar]).kv_hit_pages == 8


@pytest.mark.parametrize("fault", ["slow", "failing"])
def test_trouble_with_lists_costs_only_the_last_pages(engine, monkeypatch, fault):
    def get(*_, **__):  # Only lists are read through this call.
        time.sleep(3 if fault == "slow" else 0)
        raise Unavailable("the tier failed")

    engine().store(prompt(1, 12))
    reader = engine(lookup_timeout=1)
    monkeypatch.setattr(Blocks, "get", get)
    started = time.monotonic()
    assert [reader.exists(prompt(1, 10)) for _ in range(5)] == [8] * 5
    assert reader.store(prompt(2, 8)) == reader.load(prompt(2, 8)) == 8
    assert time.monotonic() - started < 2.5


def test_conversations_lose_under_5_percent_of_the_hits_of_single_pages(tmp_path):
    """The benchmark, on a made-up trace whose prompts take several of SGLang's calls."""
    choose, chats, lines = random.Random(1), [[0] for _ in range(6)], []
    for turn in range(1, 41):
        chat = choose.choice(chats)
        chat[-1:] = [chat[-1] and 100 * turn, *range(100 * turn + 1, 100 * turn + 4)]
        length = 512 * len(chat) - choose.randrange(512)
        lines.append(json.dumps({"hash_ids": chat, "input_length": length}))
    (tmp_path / "trace").write_text("\n".join(lines))
    *hits, index = compare(read(tmp_path / "trace"), page_tokens=16, life=4)
    assert all(row.baseline_value and row.met for row in hits), hits
    assert index.ratio < 0.5
