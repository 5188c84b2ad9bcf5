"""Paged attention. Each cache has the shape (blocks, heads, tokens in a block, head size)."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    real = slot_mapping >= 0
    slots, size = slot_mapping[real], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // size, :, slots % size] = new[: len(real)][real]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    sliding_window,
    block_table,
    **_,
):
    spans = pairwise(query_start_loc.tolist())
    for (start, stop), length, table in zip(spans, seq_lens.tolist(), block_table):
        if start == stop:
            continue
        first_query = length - (stop - start)
        # Blocks before the window are null, or hold anything at all.
        first_key = max(0, first_query - sliding_window + 1) if sliding_window > 0 else 0
        keys, values = (
            _read(cache, table, first_key, length) for cache in (key_cache, value_cache)
        )
        mask = None
        if first_query or sliding_window > 0:
            behind = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
            mask = (behind >= 0) & (behind < (sliding_window if sliding_window > 0 else length))
        queries = query[start:stop].transpose(0, 1)[None]
        attended = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        output[start:stop] = attended[0].transpose(0, 1)


def _read(cache, table, start, stop):
    blocks = table[: -(-stop // cache.shape[2])].long()
    return cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, start:stop]


OPS = {
    "cpu_attn_get_scheduler_metadata": lambda **_: None,
    "cpu_attn_reshape_and_cache": write_cache,
    "cpu_attention_with_kv_cache": attend,
}
