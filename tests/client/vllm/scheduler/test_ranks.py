"""Ranks on several nodes, and engines with different numbers of ranks."""

from itertools import product
from unittest import mock

import pytest

from tests.client.vllm.scheduler.configs import by_head
from tests.client.vllm.scheduler.driver import tokens
from tests.support.daemon import eventually
from tests.support.data import MI, chain, put
from tierd_client.engine_keys import engine_keys
from tierd_client.errors import Unsupported
from tierd_client.router import stored_models
from tierd_client.vllm.worker import gpu_memory, jobs

PROMPT = tokens(1, 100)


@pytest.fixture
def nodes(daemon, start_daemon):
    return [daemon, start_daemon(ram_size="64Mi", disk_size="256Mi")]


def namespaces(daemon):
    return stored_models(daemon.client())[0].namespaces


@pytest.mark.parametrize(
    ("kinds", "ranks", "shards"),
    [("full window mamba", 2, [{"0of2"}, {"1of2"}]), ("mla mla", 6, [{"0of1"}, {"0of1"}])],
)
def test_a_hit_needs_every_nodes_shards(start, nodes, kinds, ranks, shards):
    engine = start(kinds, ranks, nodes=nodes)
    assert [engine.run(PROMPT) for _ in range(2)] == [0, 96]
    assert [{each.name[-4:] for each in namespaces(node)} for node in nodes] == shards
    for node in nodes:
        node.client().purge_tenant()
        loads = engine.loads
        assert (engine.run(PROMPT), engine.loads) == (0, loads)
        assert engine.run(PROMPT) == 96


def test_the_scheduler_needs_no_daemon_of_its_own(start, daemon, start_daemon):
    nodes = [start_daemon(), start_daemon()]
    daemon.kill()
    engine = start(ranks=2, nodes=nodes)
    assert [engine.run(PROMPT) for _ in range(2)] == [0, 96]
    engine.run(PROMPT, params={"do_remote_decode": True})
    ids = sorted(node.client().status().fleet_id for node in nodes)
    assert engine.reply_params["tierd"]["prefilled"]["nodes"] == ids


def test_a_frozen_daemon_on_another_node_costs_one_timeout(start, nodes):
    engine = start(ranks=2, nodes=nodes, options={"lookup_timeout": 1})
    engine.run(PROMPT)
    with nodes[1].frozen():
        assert [engine.run(PROMPT) for _ in range(3)] == [0] * 3
        assert engine.metrics["timeouts", "lookup"] == 1 and not engine.metrics["connected",]
    eventually(lambda: engine.run(PROMPT) == 96)


def test_a_hit_in_the_engines_own_cache_keeps_a_far_nodes_shards(start, daemon, start_daemon):
    far = start_daemon(ram_size="16Mi", ram_policy="lru")
    engine, filler = start(ranks=2, nodes=[daemon, far]), far.client().namespace("filler", MI)
    engine.run(PROMPT)
    engine.run(unused := tokens(2, 100), forget=False)
    for turn in range(8):
        put(filler, chain(f"turn {turn}", 4))
        engine.run(PROMPT, forget=False, hints={"store": False})
    assert (engine.run(PROMPT), engine.run(unused)) == (96, 0)


@pytest.mark.parametrize(("kinds", "heads"), [("full window", 6), ("full full", 2), ("mla mla", 1)])
def test_any_number_of_ranks_loads_what_another_stored(start, daemon, kinds, heads):
    engines = [start(kinds, ranks, **by_head(heads)) for ranks in (1, 2, 6)]
    for seed, (writer, reader) in enumerate(product(engines, engines)):
        prompt = tokens(seed, 100)
        assert (writer.run(prompt), reader.run(prompt)) == (0, 96)
    (model,) = stored_models(daemon.client())
    assert len(model.namespaces) == heads * len(set(kinds.split()))
    assert model.locate(prompt)[0].prefix == 3


def test_a_lost_head_is_a_miss_and_part_of_a_chunk_loads_by_head(start, daemon):
    one, three = start(**by_head(6)), start(ranks=3, **by_head(6))
    one.run(PROMPT)
    three.run(PROMPT[:17])
    assert three.run(PROMPT, forget=False) == 96
    lost = namespaces(daemon)[4]
    lost.purge()
    assert three.run(PROMPT) == 0
    assert lost.lookup(engine_keys(PROMPT, lost.namespace.key_scheme)).prefix == 3


def test_layers_that_cannot_be_cut_by_head_are_refused(start):
    with pytest.raises(Unsupported, match='remove "across_tp_sizes"'):
        start("full mamba", **by_head(1))


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ({"enable_extensible_kv_cache": True}, "host"),  # vLLM's default on CUDA
        ({"gpu_memory_utilization": 0.98}, "host"),
        ({"gpu_memory_utilization": 0.97}, "auto"),
        ({"enable_extensible_kv_cache": False}, "auto"),
        ({"enable_extensible_kv_cache": True, "kv_cache_memory_bytes": 1 << 30}, "auto"),
    ],
)
def test_a_gpu_that_vllm_fills_gets_host_mode_and_the_flag_is_logged(
    start, monkeypatch, caplog, flags, mode
):
    def on_a_stand_in_gpu(settings, engine, device):
        vars(engine.cache_config).update({"gpu_memory_utilization": None} | flags)
        return gpu_memory.transfer_mode(settings, engine, device)

    monkeypatch.setattr(gpu_memory, "total_bytes", lambda _: 80 << 30)
    monkeypatch.setattr(jobs, "transfer_mode", on_a_stand_in_gpu)
    with mock.patch.object(jobs, "PagedCache", wraps=jobs.PagedCache) as windows:
        engine = start()
    assert windows.call_args.kwargs["mode"] == mode
    assert ("set --gpu-memory-utilization 0.97 or lower" in caplog.text) == (mode == "host")
    assert [engine.run(PROMPT) for _ in range(2)] == [0, 96]
