"""Moves chunks, each some of the engine's blocks in one KV group, to and from the daemon."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import torch
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers

from tierd_client.blocks import Blocks
from tierd_client.fence import Fence
from tierd_client.torch.paged import PagedCache
from tierd_client.vllm.messages import Chunks

_NULL_BLOCK = 0

Started = tuple[Future[int], int]  # and the count that means success


def layers_by_group(caches: CanonicalKVCaches) -> list[list[torch.Tensor]]:
    return [
        [caches.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in refs]
        for refs in caches.group_data_refs
    ]


def block_ids(pointers: DevicePointers, groups: list[list[torch.Tensor]]) -> Iterator[list[int]]:
    """Each group's, worked back from the addresses in its first layer."""
    at = 0
    for count, layers in zip(pointers.group_block_counts, groups):
        addresses = pointers.ptrs[at : at + count].tolist() if layers else []
        yield [(address - layers[0].data_ptr()) // layers[0].stride(0) for address in addresses]
        at += count * len(layers)


class GroupCache:
    def __init__(
        self, windows: PagedCache, blocks: Blocks, layers: list[torch.Tensor], per_chunk: int
    ) -> None:
        self.blocks = blocks
        self._layers, self._per_chunk = layers, per_chunk
        self._cache = windows.over(layers, blocks, per_chunk)
        spare = blocks.block_bytes - blocks.block_bytes // per_chunk
        self._unwanted = layers[0].new_empty((1, spare))

    def store(
        self, chunks: Chunks, ids: list[int], request_id: str, fence: Fence
    ) -> Iterator[Started]:
        size, runs = self._per_chunk, list[list[int]]()
        for at, parent in enumerate(chunks.parents):
            # vLLM pads a window's first chunk with its null block. A longer hit would load that.
            if _NULL_BLOCK in ids[at * size : (at + 1) * size]:
                continue
            if runs and chunks.keys[runs[-1][-1]] == parent:
                runs[-1].append(at)
            else:
                runs.append([at])
        for run in runs:
            start, stop = run[0], run[-1] + 1
            keys, blocks = chunks.keys[start:stop], ids[start * size : stop * size]
            parent = chunks.parents[start]
            yield (
                self._cache.store(keys, blocks, parent, request_id=request_id, fence=fence),
                len(run),
            )

    def load(
        self, keys: list[bytes], ids: list[int], first_block: int, request_id: str, fence: Fence
    ) -> Iterator[Started]:
        """The engine may have the start of the first chunk, and not want all of the last."""
        size, skip = self._per_chunk, first_block % self._per_chunk
        while ids:
            if skip or len(ids) < size:
                count, taken = 1, size - skip
                cache, places = self._part_of_chunk(skip, ids[:taken]), [0]
            else:
                count = len(ids) // size
                cache, places, taken = self._cache, ids[: count * size], count * size
            yield cache.load(keys[:count], places, request_id=request_id, fence=fence), count
            keys, ids, skip = keys[count:], ids[taken:], 0

    def _part_of_chunk(self, skip: int, ids: Sequence[int]) -> PagedCache:
        """A cache of one chunk, whose other blocks land in spare memory."""
        block_bytes = self.blocks.block_bytes // self._per_chunk
        before = skip * block_bytes
        after = (self._per_chunk - skip - len(ids)) * block_bytes
        tensors = [
            self._unwanted[:, :before],
            *(layer[id : id + 1] for id in ids for layer in self._layers),
            self._unwanted[:, before : before + after],
        ]
        return self._cache.over([tensor for tensor in tensors if tensor.numel()])
