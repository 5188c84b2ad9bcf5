"""Cuts a rank's KV pages by head, so that engines with other numbers of ranks can load them."""

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches

from tierd_client.errors import Unsupported
from tierd_client.vllm.messages import Heads


def own_heads(engine: VllmConfig, caches: CanonicalKVCaches) -> Heads:
    """Returns this rank's KV heads. All ranks hold the same MLA state, which counts as one head."""
    model = engine.model_config
    total = 1 if model.use_mla else model.get_total_num_kv_heads()
    found = {_heads_of(ref, total) for refs in caches.group_data_refs for ref in refs}
    if len(found) != 1 or not (own := found.pop()):
        raise Unsupported(
            "tierd cannot tell which KV heads this rank holds. It cannot with pipeline or context "
            "parallel, recurrent layers, scales in the KV cache, or layers that differ in their "
            'KV heads: remove "across_tp_sizes" from kv_connector_extra_config'
        )
    return Heads(own, total)


def _heads_of(ref: CanonicalKVCacheRef, total: int) -> range | None:
    """Returns the heads of one layer, if vLLM says that its page is a part of that of all heads."""
    mapping = ref.mapping
    if not (mapping and mapping.parallelism_agnostic and len(mapping.runs) == 1):
        return None
    (run,), (size, rest) = mapping.runs, divmod(mapping.canonical_page_size_bytes, total)
    if rest or run.num_fragments > 1 or run.canonical_offset % size or run.fragment_size % size:
        return None
    return range(run.canonical_offset // size, (run.canonical_offset + run.fragment_size) // size)


def by_head(layers: list[torch.Tensor], count: int) -> list[list[torch.Tensor]]:
    """Returns, for each of `count` heads, a view of its part of every layer's pages."""
    return [[layer.chunk(count, dim=1)[head] for layer in layers] for head in range(count)]
