"""SGLang's own host pools, and its own factory's way to a backend."""

from array import array

import torch
from sglang.srt.mem_cache.device_pool_info import (
    KVBufferLayout,
    KVBuffers,
    MambaStateBufferInfo,
    MHABufferInfo,
    MLABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_unified import PageUnifiedLayout
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str

PAGE, LAYERS, TOKENS = 16, 3, 256
_CPU = torch.device("cpu")
_SIZE = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}


def _layers(heads, width, dtype):
    layers = tuple(torch.zeros(TOKENS, heads, width, dtype=dtype) for _ in range(LAYERS))
    return layers, torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)


def _unified(layout, heads, width, is_mla):
    if layout != "page_unified":
        return None
    shape = {"head_num": heads, "head_group_num": 1, "head_dim": width, "itemsize": 2}
    return PageUnifiedLayout(page_size=PAGE, layer_num=LAYERS, is_mla=is_mla, **shape)


def mha_pool(layout="page_first", dtype=torch.bfloat16, width=32):
    (k, k_pointers), (v, v_pointers) = _layers(2, width, dtype), _layers(2, width, dtype)
    buffers = KVBuffers(
        k=k, v=v, k_data_ptrs=k_pointers, v_data_ptrs=v_pointers, layout=KVBufferLayout.NHD
    )
    shape = {"head_num": 2, "head_dim": width, "v_head_dim": width}
    info = MHABufferInfo(buffers=buffers, page_size=PAGE, dtype=dtype, device=_CPU, **shape)
    unified = _unified(layout, 2, width, False)
    return MHATokenToKVPoolHost(
        info, 2, 0, PAGE, layout, pin_memory=False, page_unified_layout=unified, **_SIZE
    )


def mla_pool(layout="page_first"):
    layers, pointers = _layers(1, 48, torch.bfloat16)
    info = MLABufferInfo(
        buffers=layers,
        data_ptrs=pointers,
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        page_size=PAGE,
        kv_lora_rank=32,
        qk_rope_head_dim=16,
        kv_cache_dim=48,
        dtype=torch.bfloat16,
        device=_CPU,
    )
    sizes = {
        **_SIZE,
        "target_layer_num": LAYERS,
        "page_unified_layout": _unified(layout, 1, 48, True),
    }
    return MLATokenToKVPoolHost(info, 2, 0, PAGE, layout, pin_memory=False, **sizes)


def mamba_pool():
    conv = torch.zeros(LAYERS, 8, 4, 16, dtype=torch.bfloat16)
    info = MambaStateBufferInfo(temporal=torch.zeros(LAYERS, 8, 2, 16, 16), conv=(conv,))
    return MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")


def backend(daemon, pool, options=None, **config):
    extra = {
        "backend_name": "tierd",
        "module_path": "tierd_client.sglang",
        "class_name": "TierdStorage",
        "address": daemon.address,
        "weights_id": "v1",
        "lookup_timeout": 5,
        **(options or {}),
    }
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1}
    defaults = {
        **ranks,
        "attn_cp_rank": 0,
        "attn_cp_size": 1,
        "is_mla_model": isinstance(pool, MLATokenToKVPoolHost),
        "enable_storage_metrics": True,
        "is_page_first_layout": pool.layout == "page_first",
    }
    storage_config = HiCacheStorageConfig(**defaults | config, extra_config=extra)
    storage = StorageBackendFactory.create_backend("dynamic", storage_config, pool)
    storage.register_mem_pool_host(pool)
    storage.on_host_pools_registered()
    assert extra["interface_v1"]
    return storage


def page_keys(tokens, seed=None):
    return get_hash_str(array("q", tokens), seed, PAGE)


def indices(pool, pages):
    return torch.cat([torch.arange(pool.page_size) + page * pool.page_size for page in pages])


def scramble(pool, seed):
    random = torch.Generator().manual_seed(seed)
    mamba = isinstance(pool, MambaPoolHost)
    for buffer in [pool.temporal_buffer, *pool.conv_buffer] if mamba else [pool.kv_buffer]:
        buffer.view(torch.uint8).random_(generator=random)
    return pool


def contents(pool):
    """Every page's bytes, read by SGLang's own indexing and not through the pointers."""
    pages = (pool.get_data_page(at) for at in range(0, pool.size, pool.page_size))
    return [page.contiguous().view(torch.uint8).numpy().tobytes() for page in pages]
