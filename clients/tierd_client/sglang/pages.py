"""Moves the pages of one host pool. A block is a page's spans, back to back."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from tierd_client.blocks import Blocks
from tierd_client.errors import InvalidArgument, Unsupported
from tierd_client.fence import Fence
from tierd_client.misses import count_or_miss
from tierd_client.pipeline import Pipeline, Stage
from tierd_client.window import Window

_SLOTS = 4
_SLOT_BYTES = 32 << 20


def is_a(pool: Any, kind: str) -> bool:
    """By name, since some of SGLang's pool modules cannot be imported without a GPU."""
    return any(base.__name__ == kind for base in type(pool).__mro__)


def span_sizes(pool: Any) -> list[int]:
    """Of one page. A logical pool has none: its pages only mark that the other pools' exist."""
    if is_a(pool, "PageInterleaveHostPool"):
        raise Unsupported("tierd cannot store a sharded pool: drop --enable-kv-cache-sharding")
    if is_a(pool, "UnifiedPageEnvelopeHostPool"):  # which describes only allocated pages
        return [pool.item_bytes]
    try:
        spans = pool.get_page_buffer_meta(torch.arange(l3_page_span(pool)))
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise Unsupported(
            f"tierd cannot find the pages of a {type(pool).__name__} ({error}): "
            "try --hicache-mem-layout page_first"
        ) from None
    return list(spans[1]) if spans else []


class Pages:
    def __init__(self, blocks: Blocks, pool: Any, sizes: list[int]) -> None:
        self.blocks = blocks
        self._pool, self._sizes = pool, sizes
        size = max(_SLOT_BYTES, blocks.block_bytes)
        self._pipeline = Pipeline(blocks.connection, partial(Window, size), size, _SLOTS)

    def move(
        self,
        store: bool,
        keys: Sequence[bytes],
        indices: torch.Tensor,
        parent: bytes | None,
        request_id: str | None,
        fence: Fence,
    ) -> Future[int]:
        """A future of how many leading pages were stored or loaded."""
        batch = self.blocks.batch(keys, parent, request_id)
        stage = self._stage(self._addresses(indices, len(keys)), store)
        move = self._pipeline.store if store else self._pipeline.load
        return count_or_miss(lambda: fence.start(move, batch, stage))

    def close(self) -> None:
        self._pipeline.close()

    def _addresses(self, indices: torch.Tensor, pages: int) -> list[int]:
        if not self._sizes or not pages:
            return []
        addresses, sizes = self._pool.get_page_buffer_meta(indices)
        if list(sizes) != self._sizes * pages:
            raise InvalidArgument(f"{len(indices)} host indices do not make {pages} pages")
        return list(addresses)

    def _stage(self, addresses: list[int], gather: bool) -> Stage[Window]:
        spans, block_bytes = len(self._sizes), self.blocks.block_bytes
        offsets = [0, *accumulate(self._sizes)]

        def stage(window: Window, start: int, stop: int) -> None:
            for page in range(start, stop):
                block = window.address + (page - start) * block_bytes
                own = addresses[page * spans : (page + 1) * spans]
                for address, offset, size in zip(own, offsets, self._sizes):
                    if gather:
                        ctypes.memmove(block + offset, address, size)
                    else:
                        ctypes.memmove(address, block + offset, size)

        return stage
