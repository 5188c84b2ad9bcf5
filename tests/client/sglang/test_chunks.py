"""Calls as SGLang's cache controller makes them: runs of a chain, from any page to any other."""

import random

import pytest
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)

from tests.client.sglang.engine import SIZE, prompt
from tests.client.sglang.pools import (
    PAGE,
    blocks_in_ram,
    contents,
    indices,
    mha_pool,
    mla_pool,
    page_keys,
    scramble,
)
from tests.client.sglang.test_storage import POOLS
from tests.engines.peer_stand_in import answer_as_peer
from tests.support.daemon import eventually
from tierd_client.router import stored_models
from tierd_client.sglang import chunks


def stored(daemon):
    """For each namespace of pages or chunks: its pages in a block, and its blocks in RAM."""
    found = [each for each in daemon.client().status().namespaces if each.ram_bytes]
    found = [each for each in found if "/page_lists/" not in each.namespace.name]
    page = min(each.namespace.block_bytes for each in found)
    return sorted((each.namespace.block_bytes // page, blocks_in_ram(each)) for each in found)


def test_by_default_small_pages_make_blocks_of_about_2_mib(backend, daemon):
    pool, tokens = mha_pool(width=640), prompt(1, 19)
    page = len(contents(pool)[0])
    extra = HiCacheStorageExtraInfo(prefix_keys=[])
    assert all(backend(pool).batch_set_v1(page_keys(tokens), indices(pool, range(19)), extra))
    assert stored(daemon) == [(1, 3), (8, 2)] and 8 * page == 1920 << 10


@pytest.mark.parametrize(("make", "layout"), POOLS)
def test_any_run_of_pages_comes_back(engine, make, layout):
    tokens, reader = prompt(1, 14), engine(make(layout))
    assert engine(make(layout)).store(tokens) == 14
    assert [reader.exists(tokens + prompt(2, 5), at) for at in range(14)] == [*range(14, 0, -1)]
    for start, stop in ((0, 14), (1, 3), (3, 9), (6, 14), (13, 14)):
        assert reader.load(tokens, start, stop) == stop - start


def test_stores_of_any_length_add_up_to_whole_chunks(engine, daemon):
    tokens, writer = prompt(1, 16), engine()
    for start, stop in ((0, 1), (1, 3), (3, 10), (10, 16)):
        assert writer.store(tokens, start, stop) == stop - start
        assert engine().load(tokens) == stop
    (model,) = stored_models(daemon.client())
    assert [holder.prefix for holder in model.locate(tokens)] == [4]
    next(blocks for blocks in model.namespaces if ".pages/" in blocks.name).purge()
    assert engine().load(tokens) == 16


@pytest.mark.parametrize("own", [1, 2, 9])
def test_a_prompt_that_parts_from_another_inside_a_chunk_is_whole_elsewhere(engine, own):
    first, second, writer = prompt(1, 12), prompt(1, 6, 2, own), engine()
    writer.store(first)
    assert engine().exists(prompt(1, 6, 3, 6)) == 6
    assert writer.store(second, 6) == own
    assert engine().exists(second) == engine().load(second) == 6 + own
    assert engine().exists(prompt(1, 6, 3, 6)) == 6
    assert engine().load(first) == 12


def test_pages_after_a_lost_head_hit_once_it_is_back(engine):
    tokens = prompt(1, 13)
    assert engine().store(tokens, 2) == 11
    assert engine().exists(tokens) == 0 and engine().load(tokens, 2) == 11
    engine().store(tokens, 0, 2)
    assert engine().exists(tokens) == engine().load(tokens) == 13


def test_without_prefix_keys_pages_go_singly(engine, daemon, caplog):
    tokens, writer = prompt(1, 11), engine()
    assert writer.store(tokens, 0, 5, before=None) + writer.store(tokens, 5, before=None) == 11
    assert caplog.text.count("hicache_storage_pass_prefix_keys") == 1
    assert stored(daemon) == [(1, 11)]
    assert engine().exists(tokens) == engine().load(tokens) == 11


def test_a_decode_servers_offloading_is_not_told_to_set_what_it_has_set(engine, caplog):
    assert engine(hicache_storage_pass_prefix_keys=True).store(prompt(1, 5), before=None) == 5
    assert "hicache_storage_pass_prefix_keys" not in caplog.text


def test_a_store_with_a_wrong_prefix_never_gives_wrong_pages(engine):
    tokens, other, writer = prompt(1, 12), prompt(2, 6), engine()
    writer.store(tokens, 0, 4)
    writer.store(other)
    assert writer.store(tokens, 6, before=page_keys(other)) == 6
    assert engine().load(tokens) == 4
    assert engine().load(tokens, 6) == 6


def test_a_sliding_window_is_found_in_its_chunks(engine, daemon):
    tokens, writer, reader = prompt(1, 20), engine(name=PoolName.SWA), engine(name=PoolName.SWA)
    assert engine().store(tokens) == 20 and writer.store(tokens, 7, 18) == 11
    keys = page_keys(tokens)
    window = PoolTransfer(PoolName.SWA, keys=keys[:10], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    assert reader.storage.batch_exists_v2(keys, [window]).restorable_prefix_pages == [17, 18]
    assert reader.load(tokens, 8, 18) == 10
    assert stored(daemon) == [(1, 3), (SIZE, 2), (SIZE, 5)]


def test_a_lookup_promotes_chunks_and_the_tail(engine, daemon):
    tokens = prompt(1, 10)
    engine().store(tokens)
    daemon.wait_until_written()
    daemon.crash_and_restart()
    assert engine().exists(tokens) == 10
    eventually(lambda: daemon.metric("used_bytes", tier="ram"))
    eventually(lambda: stored(daemon) == [(1, 2), (SIZE, 2)])


def test_a_frozen_daemon_ends_a_store_that_reads_its_head_by_the_deadline(engine, daemon, metric):
    tokens, writer = prompt(1, 10), engine(timeout=1)
    writer.store(tokens, 0, 3)
    with daemon.frozen():
        assert writer.store(tokens, 3) == 0
    scramble(writer.pool, 3)
    assert metric(writer.storage, "timeouts_total", operation="store") == 1
    eventually(lambda: writer.store(tokens, 3) == 7)
    assert engine().load(tokens) == 10


@pytest.mark.parametrize("remembered", [5, 1000])
def test_a_random_tree_of_prompts_loads_only_right_pages(engine, monkeypatch, remembered):
    monkeypatch.setattr(chunks, "_REMEMBERED_PAGES", remembered)
    choose, writer, prompts = random.Random(remembered), engine(mla_pool()), [[]]
    for word in range(40):
        base = choose.choice(prompts)
        start = choose.randint(0, min(20, len(base) // PAGE))
        prompts.append(base[: start * PAGE] + prompt(word, choose.randint(1, 11)))
        assert writer.store(prompts[-1], start) == len(prompts[-1]) // PAGE - start
    reader = engine(mla_pool())
    for tokens in prompts[1:]:
        found = reader.exists(tokens)
        assert reader.load(tokens) >= found
        assert found == len(tokens) // PAGE or remembered == 5


def test_a_peers_pages_are_promoted_and_loaded(engine, monkeypatch):
    tokens, reader = prompt(1, 10), engine()
    engine().store(tokens)
    promoted = answer_as_peer(monkeypatch)
    assert reader.exists(tokens) == reader.load(tokens) == 10
    eventually(lambda: len(promoted) == 2 + 2)
