"""vLLM's configs for a model that is only a list of layer kinds, planned by vLLM's own code."""

import json

import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayerConfig,
    MambaSpec,
    MLAAttentionSpec,
)

BLOCK, WINDOW, PAGE_BYTES = 16, 40, 2048
CONNECTOR = {
    "kv_connector": "TierdConnector",
    "kv_connector_module_path": "tierd_client.vllm",
    "kv_role": "kv_both",
}


def by_head(total):
    """The settings of an engine that stores each of a model's `total` KV heads by itself."""
    model = {"hf_overrides": {"num_key_value_heads": total}}
    return {"model": model, "options": {"across_tp_sizes": True, "weights_id": "v1"}}


def write_model(folder):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def engine_config(folder, transfer, ranks, drafts, overlap, dtype="float16", **model):
    config = VllmConfig(
        model_config=ModelConfig(
            folder,
            skip_tokenizer_init=True,
            max_model_len=416,
            enforce_eager=True,
            dtype=dtype,
            served_model_name="model",
            **model,
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=416, is_encoder_decoder=False, max_num_batched_tokens=96, max_num_seqs=8
        ),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
        parallel_config=ParallelConfig(
            tensor_parallel_size=ranks, distributed_executor_backend="mp"
        ),
        device_config=DeviceConfig("cpu"),
        kv_transfer_config=KVTransferConfig(**transfer),
    )
    # The CPU platform would refuse or undo these.
    config.scheduler_config.async_scheduling = overlap
    config.cache_config.kv_cache_layout = "LBHNC"
    if drafts:
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
        config.num_hash_lookahead_tokens = 1  # as for EAGLE
    return config


def heads_of(config, rank):
    """A rank has one KV head of its own, unless the test gives the model's number."""
    total, ranks = config.model_config.get_total_num_kv_heads(), config.parallel_config.world_size
    if "num_key_value_heads" not in config.model_config.hf_overrides:
        return [rank]
    return [rank * total // ranks + at for at in range(max(1, total // ranks))]


def _layer(kind, heads):
    attention = {"block_size": BLOCK, "num_kv_heads": heads, "dtype": torch.float16}
    if kind == "mamba":
        spec = MambaSpec(block_size=BLOCK, shapes=((PAGE_BYTES,),), dtypes=(torch.uint8,))
        return KVCacheLayerConfig(MambaManager.config(enable_prefix_caching=True), spec)
    if kind == "mla":
        spec = MLAAttentionSpec(head_size=64, max_tp_shards=1, **attention)
        return KVCacheLayerConfig(FullAttentionManager.config(), spec)
    manager = FullAttentionManager.config()
    if kind == "window":
        manager = SlidingWindowManager.config(sliding_window=WINDOW)
    return KVCacheLayerConfig(manager, AttentionSpec(head_size=32, **attention))


def cache_configs(config, kinds, blocks):
    """Each worker's, then the scheduler's, and its block sizes."""
    ranks = config.parallel_config.world_size
    heads = len(heads_of(config, 0))
    layers = [{f"layers.{at}.{kind}": _layer(kind, heads) for at, kind in enumerate(kinds)}] * ranks
    config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = blocks
    config.cache_config.mamba_block_size = BLOCK
    groups = planning.get_global_kv_cache_groups(config, layers)
    if hasattr(planning, "plan_kv_cache"):  # from vLLM 0.36
        scheduler, workers = planning.plan_kv_cache(config, layers, [1 << 30] * ranks, groups)
    else:
        workers = planning.get_kv_cache_configs(config, layers, [1 << 30] * ranks, groups)
        scheduler = kv_cache_utils.generate_scheduler_kv_cache_config(workers)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(scheduler, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(scheduler, config, *sizes)
    for each in (*workers, scheduler):
        each.hash_block_size, each.cache_hit_alignment_tokens = sizes[1], alignment
    return workers, scheduler, sizes
