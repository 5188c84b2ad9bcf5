"""Stand-ins for what HiCache needs from a GPU, which SGLang loads as a plug-in.

They cover HiCache's default layout and I/O backend, `page_first` and `kernel`. The scheduler, the
radix tree, the cache controller, the host pool and the model stay SGLang's own.
"""

import ctypes

import torch


def copy_to_host(
    src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices, item_size, **_
):
    """Copies tokens of all layers from the engine's pool, which is given as layers' addresses."""
    for layers, host in ((src_k_layers, dst_k), (src_v_layers, dst_v)):
        size = (int(src_indices.max()) + 1) * item_size
        for layer, address in enumerate(layers.tolist()):
            memory = (ctypes.c_char * size).from_address(address)
            rows = torch.frombuffer(memory, dtype=host.dtype).view(-1, *host.shape[2:])
            host[dst_indices, layer] = rows[src_indices]


def copy_from_host(src_k, dst_k, src_v, dst_v, src_indices, dst_indices, layer_id, **_):
    """Copies tokens of one layer to the engine's pool."""
    for host, rows in ((src_k, dst_k), (src_v, dst_v)):
        rows[dst_indices] = host[src_indices, layer_id]


def install():
    from sglang.srt.mem_cache.pool_host import common, mha

    mha.transfer_kv_all_layer_lf_pf = copy_to_host
    mha.transfer_kv_per_layer_pf_lf = copy_from_host
    common._cuda_host_register = lambda *_: None
