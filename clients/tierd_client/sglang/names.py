"""Names a rank's namespaces. SGLang's keys cover tokens and salt, so all else must be here."""

from importlib.metadata import version
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, l3_page_span

from tierd_client.adapter.groups import shard_name
from tierd_client.keys import namespace_name
from tierd_client.sglang.pages import is_a

_TRAILING = (PoolName.MAMBA, PoolName.SWA, PoolName.DRAFT_SWA)


def model_id(config: HiCacheStorageConfig, weights_id: str, anchor: Any) -> str:
    return namespace_name(
        "sglang",
        sglang=version("sglang"),
        weights=weights_id,
        model=config.model_name,  # to which SGLang has added the KV dtype and format
        ranks=[config.tp_size, config.pp_size, config.attn_cp_size, config.dcp_size],
        replicated=config.is_rank_replicated,
        pool=[type(anchor).__name__, anchor.layout, str(anchor.dtype), l3_page_span(anchor)],
    )


def pool_namespaces(
    config: HiCacheStorageConfig, model: str, name: str, pool: Any, sizes: list[int]
) -> list[str]:
    """Of single pages, and of chunks. Ranks share them where SGLang has one write for all."""
    drafts = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and is_a(pool, "MHATokenToKVPoolHost")
    replicated = config.is_rank_replicated and name != PoolName.MAMBA and not drafts
    unified = config.unified_suffixes is not None or config.unified_pool_plans is not None
    shard, shards = 0, 1
    for rank, size in (
        (config.pp_rank, config.pp_size),
        (0, 1) if unified else (config.attn_cp_rank, config.attn_cp_size),
        (config.dcp_rank, config.dcp_size) if replicated else (config.tp_rank, config.tp_size),
    ):
        shard, shards = shard * size + rank, shards * size
    layout = namespace_name(
        "layout",
        pool=[type(pool).__name__, pool.layout, str(pool.dtype), sizes],
        layers=[getattr(pool, "start_layer", None), getattr(pool, "end_layer", None)],
        order=repr(getattr(pool, "page_unified_layout", None)),
    )
    return [
        f"{shard_name(model, group, int(name in _TRAILING), shard, shards)}/{layout[-16:]}"
        for group in (f"{name}.pages", name)
    ]
