"""What must miss, what must not be stored, and what is refused at start."""

import subprocess

import pytest
import torch
from vllm.config import LoRAConfig, ModelConfig, MultiModalConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request, RequestStatus

from tests.client.vllm.scheduler import conftest
from tests.client.vllm.scheduler.configs import (
    CONNECTOR,
    cache_configs,
    engine_config,
    write_model,
)
from tests.client.vllm.scheduler.driver import continued, tokens
from tests.client.vllm.scheduler.rank import Rank
from tests.support.daemon import eventually, python
from tierd_client import InvalidArgument, Unsupported
from tierd_client.blocks import Blocks
from tierd_client.router import stored_models
from tierd_client.vllm.compat import ModelRunner
from tierd_client.vllm.worker.identity import LoadedWeights, layout_of

PROMPT = tokens(1, 70)


def test_whatever_changes_the_bytes_is_a_miss(start):
    start().run(PROMPT)
    assert start().run(PROMPT) == 64
    others = [
        start(weight=2),
        start(ranks=2),
        start(model={"dtype": "bfloat16"}),
        start(model={"hf_overrides": {"rms_norm_eps": 0.1}}),
        start(options={"tenant": "other"}),
    ]
    assert [other.run(PROMPT) for other in others] == [0] * len(others)


def test_another_image_behind_the_same_tokens_is_a_miss(start, monkeypatch):
    def run(image):
        place = PlaceholderRange(offset=4, length=8)
        feature = MultiModalFeatureSpec(None, "image", image, place)
        return engine.run(PROMPT, mm_features=[feature])

    engine = start()
    engine.run(PROMPT)
    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # this model has no encoder to run
    assert [run("cat"), run("dog"), run("cat")] == [0, 0, 64]


def test_whatever_changes_how_media_is_encoded_changes_the_namespace(tmp_path):
    def layout(lora=None, **options):
        config.model_config.multimodal_config = MultiModalConfig(**options)
        config.lora_config = lora
        return layout_of(config, cache, {})

    config = engine_config(write_model(tmp_path), CONNECTOR, 1, 0, False)
    (cache,), _, _ = cache_configs(config, ["full"], 200)
    assert layout() == layout(mm_processor_cache_gb=1)
    layouts = [
        layout(),
        layout(video_pruning_rate=0.5),
        layout(mm_encoder_attn_dtype="fp8"),
        layout(media_io_kwargs={"video": {"num_frames": 4}}),
        layout(mm_processor_kwargs={"max_pixels": 4}),
        layout(LoRAConfig(enable_tower_connector_lora=True)),
    ]
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.5}')
    assert len({*layouts, layout()}) == len(layouts) + 1


def test_a_checkpoints_buffers_count_as_weights_and_scratch_does_not(start):
    engine = start()
    engine.run(PROMPT)
    engine.ranks[0].model.scratch.fill_(2)
    assert engine.run(PROMPT) == 64
    engine.ranks[0].model.layer_scalar.fill_(2)
    assert engine.run(PROMPT) == 0


def test_weights_reloaded_in_place_miss_and_the_old_ones_hit_when_they_return(start):
    engine = start(ranks=2)
    engine.run(PROMPT)
    engine.reload(2)
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 64]
    engine.reload(1)
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.run(PROMPT) == 64


def test_kv_from_before_a_reload_is_never_stored_for_either_weights(start, monkeypatch):
    engine, longer = start(), PROMPT + tokens(2, 70)
    running = engine.add(PROMPT, reply=80)
    while running.num_tokens < 80:
        engine.step()
    with monkeypatch.context() as patch:  # the engine itself now mixes the two, as vLLM does
        patch.setattr(Rank, "forward", lambda *_: None)
        engine.reload(2)
        engine.drain()
        assert engine.run(longer, forget=False) == 64
    assert start(weight=2).run(longer) == 0
    assert start(weight=1).run(continued(PROMPT, 80)[0]) == 64


def test_a_busy_engine_that_has_not_heard_of_a_reload_loads_nothing_stale(start):
    engine = start()
    engine.run(PROMPT)
    engine.scheduler.reset_prefix_cache()
    busy = engine.add([1], reply=9)
    engine.step_until(lambda: busy.num_output_tokens)
    request = engine.add(PROMPT)
    eventually(engine.connector._manager._requests[request.request_id].keyed.lookup.future.done)
    engine.scheduler.finish_requests(busy.request_id, RequestStatus.FINISHED_ABORTED)
    engine.reload(2)
    engine.drain()
    assert engine.reused[request.request_id] == 0
    assert engine.metrics["skipped_loads", "weights"] == 1


def test_weights_that_cannot_be_seen_need_a_weights_id(start, monkeypatch):
    monkeypatch.delattr(Rank, "get_model")
    with pytest.raises(Unsupported, match='set "weights_id"'):
        start()
    reused = [start(options={"weights_id": id}).run(PROMPT) for id in ("v1", "v2", "v1")]
    assert reused == [0, 0, 64]


def empty(name):
    return lambda layer: layer.register_parameter(name, torch.nn.Parameter(torch.empty(0)))


def move_out(layer):
    layer.weight = layer._parameters.pop("weight").data


def free(layer):
    layer.w13_weight = torch.nn.Parameter(torch.ones(4))
    layer.w13_weight.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    "hide",
    [*map(empty, ("w13_weight", "qweight", "weight_packed", "weight_scale")), move_out, free],
)
def test_weights_that_a_kernel_has_taken_do_not_pass_for_hashed_ones(start, hide):
    engine = start()
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 64]
    hide(engine.ranks[0].model)
    with pytest.raises(Unsupported, match='set "weights_id"'):
        LoadedWeights(ModelRunner(engine.ranks[0]), "", torch.device("cpu"))
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 0]


def test_an_unused_zero_point_may_be_empty(start):
    engine = start()
    empty("w_zp")(engine.ranks[0].model)
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 64]


def test_the_hash_of_ordinary_weights_stays_as_released(start):
    digest = LoadedWeights(ModelRunner(start().ranks[0]), "", torch.device("cpu")).weights()
    assert digest == "abf0bab6d8d582a3c6f8ad7e602a3fc2521a0a7608435a644d165b0ea3e50e3e"


def test_salted_only_leaves_other_requests_out(start, daemon):
    engine = start(options={"salted_only": True})
    assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 0]
    assert not stored_models(daemon.client())
    assert [engine.run(PROMPT, cache_salt="a"), engine.run(PROMPT, cache_salt="a")] == [0, 64]


@pytest.mark.parametrize("hints", [{"store": False}, {"store": "no"}, {"stor": False}, "keep"])
def test_a_request_that_opts_out_or_garbles_its_hints_is_not_stored(start, hints):
    engine = start()
    assert [engine.run(PROMPT, hints=hints), engine.run(PROMPT)] == [0, 0]
    assert engine.run(PROMPT, hints=hints) == 64


def test_keeping_pins_the_full_layers_and_the_last_window_for_a_capped_time(start, daemon):
    engine = start("full window", options={"max_keep_seconds": 1})
    engine.run(tokens(1, 170), hints={"keep_seconds": 1e9})
    client = daemon.client()
    eventually(lambda: client.status().pinned_bytes == (5 + 2) * 4096)
    eventually(lambda: client.status().pinned_bytes == 0)


def test_times_to_keep_share_a_few_pin_labels(start, monkeypatch):
    engine, pins = start(), []
    monkeypatch.setattr(Blocks, "pin", lambda _, keys, seconds, label, also: pins.append(label))
    for seconds in (520, 600, 1000.5, 3000, 1e9):
        engine.run(PROMPT, hints={"keep_seconds": seconds})
    eventually(lambda: len(pins) == 5)
    assert pins == ["keep-1024s"] * 3 + ["keep-3600s"] * 2


def test_the_daemon_follows_what_the_engine_holds(start, daemon):
    def on_gpu():
        return [each.prefix for each in model.locate(PROMPT) if each.tier == "gpu"]

    engine = start(ranks=2, blocks=28)
    engine.run(PROMPT)
    (model,) = stored_models(daemon.client())
    eventually(lambda: on_gpu() == [2])
    engine.run(tokens(2, 24 * 16), forget=False)
    eventually(lambda: on_gpu() == [1])
    engine.run([1])
    eventually(lambda: on_gpu() == [])


def test_a_load_is_skipped_when_recomputing_is_sooner(start):
    start().run(PROMPT)
    assert start(options={"prefill_tokens_per_second": 10}).run(PROMPT) == 64
    fast = start(options={"prefill_tokens_per_second": 1e12})
    assert fast.run(PROMPT) == 0 and fast.metrics["skipped_loads", "slower"] == 1


def test_a_request_is_looked_up_once_however_often_it_is_retried(start, daemon):
    engine = start()
    engine.run(PROMPT)
    engine.run(PROMPT + tokens(2, 64))
    counts = [daemon.metric("lookup_blocks_total", tier=tier) for tier in ("ram", "none")]
    assert counts == [2, 2 + 2]


def test_an_engine_that_hashes_differently_warns(start, caplog):
    first = start()
    first.run(PROMPT)
    second = start(options={"chunk_bytes": 1})
    eventually(lambda: second.run([1]) == 0 and second.metrics["key_scheme_mismatch",])
    assert "as tierd-sha256-v1/32 and this one as tierd-sha256-v1/16" in caplog.text
    assert not first.metrics["key_scheme_mismatch",]


def test_bad_settings_say_what_to_change(start):
    with pytest.raises(InvalidArgument, match="did you mean salted_only"):
        start(options={"salt_only": True})
    with pytest.raises(InvalidArgument, match="must be true or false"):
        start(options={"salted_only": "false"})
    with pytest.raises(InvalidArgument, match='needs "kv_both"'):
        start(kv_role="kv_producer")
    with pytest.raises(Unsupported, match="list it only once"):
        start(children=[None, None])
    with pytest.raises(InvalidArgument, match='needs "weights_id"'):
        start(options={"across_tp_sizes": True})


def test_experts_on_other_data_parallel_ranks_need_a_weights_id(start, monkeypatch, caplog):
    def as_one_of_two(*arguments, **named):
        config = engine_config(*arguments, **named)
        config.parallel_config.data_parallel_size = 2
        monkeypatch.setattr(ModelConfig, "is_moe", True)
        return config

    monkeypatch.setattr(conftest, "engine_config", as_one_of_two)
    engine = start()
    assert [engine.run(PROMPT) for _ in range(2)] == [0, 0] and not engine.started
    assert "experts on other data-parallel ranks" in caplog.text
    ranks = [start(options={"weights_id": "v1"}) for _ in range(2)]
    assert [each.run(PROMPT) for each in ranks] == [0, 64]


def test_a_runner_that_may_overwrite_blocks_unseen_is_refused(start, monkeypatch):
    monkeypatch.delattr(Rank, "update_requests")
    with pytest.raises(Unsupported, match="vLLM's own runners"):
        start()


@pytest.mark.parametrize(
    "notify", [lambda rank: None, lambda rank: rank.connector.on_kv_cache_ready()]
)
def test_a_worker_that_does_not_show_its_runner_is_refused(start, monkeypatch, notify):
    monkeypatch.setattr(Rank, "notify_kv_cache_ready", notify)
    with pytest.raises(Unsupported, match="vLLM's own runners"):
        start(options={"weights_id": "v1"})


def test_another_vllm_release_is_refused(tmp_path):
    (tmp_path / "vllm-0.37.0.dist-info").mkdir()
    (tmp_path / "vllm-0.37.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.37.0\n")
    script = "import sys; sys.path.insert(0, sys.argv[1]); import tierd_client.vllm"
    _, said = python(script, tmp_path, stderr=subprocess.PIPE).communicate()
    assert "works with vllm 0.35.x or 0.36.x, but 0.37.0 is installed" in said
