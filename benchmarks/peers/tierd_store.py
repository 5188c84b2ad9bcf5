"""tierd, with a RAM tier only."""

import secrets
from contextlib import ExitStack

import numpy as np
import torch

from benchmarks.peers.base import TIMEOUT_SECONDS, Bytes, Chain, Store, in_layers
from benchmarks.peers.rows import ROUND_BYTES, STORE_BYTES, Shape
from tierd.cli.child import ChildDaemon
from tierd_client import Client
from tierd_client.torch import PagedCache


class Tierd(Store):
    """Plain blocks are in the client's windows. Paged layers are ordinary torch tensors."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        daemon = stack.enter_context(ChildDaemon(STORE_BYTES))
        self._client = stack.enter_context(Client(daemon.address, timeout=TIMEOUT_SECONDS))
        self._windows = [self._client.window(ROUND_BYTES) for _ in range(2)]

    def open(self, shape: Shape) -> tuple[Bytes, Bytes]:
        self._paged = shape.paged
        self._blocks = self._client.namespace(f"peers-{shape.block_bytes}", shape.block_bytes)
        if shape.paged:
            memories = [torch.empty(ROUND_BYTES, dtype=torch.uint8).numpy() for _ in range(2)]
        else:
            memories = [np.frombuffer(window.buffer, np.uint8) for window in self._windows]
        self._source, self._target = (in_layers(memory, shape) for memory in memories)
        if shape.paged:
            self._caches = self._paged_cache(self._source), self._paged_cache(self._target)
        return self._source, self._target

    def chain(self, source_ids: list[int], target_ids: list[int]) -> Chain:
        blocks, count = self._blocks, len(source_ids)
        keys = [secrets.token_bytes(32) for _ in range(count)]

        def lookup() -> bool:
            return blocks.lookup(keys).prefix == count

        if self._paged:
            source_cache, target_cache = self._caches
            return Chain(
                put=lambda: source_cache.store(keys, source_ids).result() == count,
                lookup=lookup,
                get=lambda: target_cache.load(keys, target_ids).result() == count,
            )
        source = self._source[0, source_ids[0] : source_ids[-1] + 1]
        target = self._target[0, target_ids[0] : target_ids[-1] + 1]
        return Chain(
            put=lambda: blocks.put(keys, source) == count,
            lookup=lookup,
            get=lambda: blocks.get(keys, target) == count,
        )

    def clear(self) -> None:
        self._client.purge_tenant()

    def _paged_cache(self, layers: Bytes) -> PagedCache:
        tensors = [torch.from_numpy(layer).view(torch.bfloat16) for layer in layers]
        return self._stack.enter_context(PagedCache(self._blocks, tensors))
