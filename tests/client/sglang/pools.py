"""SGLang's own host pools, and its own factory's way to a backend."""

from array import array
from unittest.mock import patch

import torch
from sglang.srt.mem_cache.device_pool_info import (
    KVBufferLayout,
    KVBuffers,
    KVScaleBuffers,
    KVScaleLayout,
    MambaStateBufferInfo,
    MHABufferInfo,
    MLABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host import mha_mxfp8
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_unified import PageUnifiedLayout
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str

PAGE, LAYERS, TOKENS = 16, 3, 256
_CPU = torch.device("cpu")
_SIZE = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}


def _layers(heads, width, dtype, count=LAYERS, tokens=TOKENS):
    layers = tuple(torch.zeros(tokens, heads, width, dtype=dtype) for _ in range(count))
    return layers, torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)


def _unified(layout, heads, width, is_mla):
    if layout != "page_unified":
        return None
    shape = {"head_num": heads, "head_group_num": 1, "head_dim": width, "itemsize": 2}
    return PageUnifiedLayout(page_size=PAGE, layer_num=LAYERS, is_mla=is_mla, **shape)


def _mha_info(dtype, width, heads=2, layers=LAYERS, page=PAGE, tokens=TOKENS, **more):
    (k, k_pointers), (v, v_pointers) = (_layers(heads, width, dtype, layers, tokens) for _ in "kv")
    buffers = KVBuffers(
        k=k, v=v, k_data_ptrs=k_pointers, v_data_ptrs=v_pointers, layout=KVBufferLayout.NHD
    )
    shape = {"head_num": heads, "head_dim": width, "v_head_dim": width}
    return MHABufferInfo(buffers=buffers, page_size=page, dtype=dtype, device=_CPU, **shape, **more)


def mha_pool(layout="page_first", dtype=torch.bfloat16, width=32):
    info, unified = _mha_info(dtype, width), _unified(layout, 2, width, False)
    return MHATokenToKVPoolHost(
        info, 2, 0, PAGE, layout, pin_memory=False, page_unified_layout=unified, **_SIZE
    )


def tiny_pool(page, pages):
    """A pool of 8 bytes for each token, so that a daemon can hold a whole trace."""
    info = _mha_info(torch.bfloat16, 2, heads=1, layers=1, page=page, tokens=pages * page)
    size = {"device_capacity_tokens": pages * page, "start_layer": 0, "end_layer": 1}
    return MHATokenToKVPoolHost(info, 2, 0, page, "page_first", pin_memory=False, **size)


def mxfp8_pool():
    """Stand-ins tell the pool that it has the GPU kernels on which it insists. None is called."""
    kind, shape = mha_mxfp8.MHATokenToKVPoolMXFP8Host, (TOKENS // PAGE, 2, PAGE)
    k, v = (tuple(torch.zeros(shape, dtype=torch.uint8) for _ in range(LAYERS)) for _ in "kv")
    scales = KVScaleBuffers(k=k, v=v, layout=KVScaleLayout.MXFP8_INTERLEAVED)

    def staging(pool, *_):
        pool.can_use_write_back_jit, pool.staging_page_capacity = True, 1

    with (
        patch.object(kind, "_init_write_back_staging_buffers", staging),
        patch.object(mha_mxfp8, "can_use_write_back_jit_kernel", return_value=True),
    ):
        info = _mha_info(torch.uint8, 32, scales=scales)
        return kind(info, 2, 0, PAGE, "page_first", pin_memory=False, **_SIZE)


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


def blocks_in_ram(status):
    """How many blocks a namespace of the daemon's status has. Each takes a multiple of 4 KiB."""
    return status.ram_bytes // (-(-status.namespace.block_bytes // 4096) * 4096)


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
