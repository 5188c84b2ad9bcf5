"""The connector's options, its checks of the engine's config, and the size of a chunk."""

import copy
import math
import socket
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from tierd_client.adapter.options import MAX_CHUNK_TOKENS, EngineSettings
from tierd_client.client import Client
from tierd_client.errors import InvalidArgument
from tierd_client.vllm import compat


@dataclass(frozen=True)
class Settings(EngineSettings):
    """The options in kv_connector_extra_config. docs/vllm.md explains each."""

    salted_only: bool = False
    store_replies: bool = True
    max_keep_seconds: float = 3600.0
    transfer_mode: str = "auto"
    window_bytes: int = 0
    keep_tokens: bool = False
    announce_chunks: int = 131_072
    across_tp_sizes: bool = False
    prefill_wait: float = 1.0
    trust_other_connectors: bool = False


def checked_settings(engine: VllmConfig) -> Settings:
    transfer = engine.kv_transfer_config
    if transfer.kv_role != "kv_both":
        raise InvalidArgument(f'kv_role is "{transfer.kv_role}", but tierd needs "kv_both"')
    settings = Settings.parse(transfer.kv_connector_extra_config, "kv_connector_extra_config")
    if settings.across_tp_sizes and not settings.weights_id:
        raise InvalidArgument(
            '"across_tp_sizes" needs "weights_id" in kv_connector_extra_config, since the hash of '
            "a rank's weights changes with the number of ranks"
        )
    return settings


def may_span_nodes(engine: VllmConfig) -> bool:
    return bool(engine.parallel_config.nnodes_within_dp > 1 or engine.parallel_config.use_ray)


def daemon_name(client: Client) -> str:
    """Returns a name that two of an engine's processes share only if they use the same daemon."""
    return f"{socket.gethostname()} {client.address}"


def blocks_per_chunk(engine: VllmConfig, cache: KVCacheConfig, settings: Settings) -> int:
    """Returns the power of two that brings a chunk nearest to `chunk_bytes`.

    It uses the average number of layers and not this worker's, since all pipeline stages must
    agree.
    """
    groups = cache.kv_cache_groups
    if cache.has_mamba_layers:  # vLLM hands recurrent state over one block at a time.
        return 1
    shares = len(groups) * engine.parallel_config.pipeline_parallel_size
    layers = engine.model_config.get_total_num_hidden_layers() / shares
    page = max(
        spec.page_size_bytes // (spec.num_kv_heads if settings.across_tp_sizes else 1)
        for group in groups
        for spec in compat.layer_specs(group)
    )
    most = MAX_CHUNK_TOKENS / max(group.block_size for group in groups)
    nearest = round(math.log2(settings.chunk_bytes / (page * layers)))
    power = min(nearest, math.floor(math.log2(most)))
    return int(2 ** max(0, power))


def offloading_view(engine: VllmConfig, dense: bool = False, **extra: Any) -> VllmConfig:
    """Returns a copy of the engine's config, as vLLM's offloading code should see it."""
    view = copy.copy(engine)
    view.kv_transfer_config = copy.copy(engine.kv_transfer_config)
    view.kv_transfer_config.kv_connector_extra_config = extra
    if dense:
        view.cache_config = copy.copy(engine.cache_config)
        view.cache_config.prefix_cache_retention_interval = None
    return view
