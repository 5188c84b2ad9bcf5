"""The demo's engine: a transformers model whose KV cache lives in a BlockPool."""

import time
from typing import NamedTuple

import torch
from transformers import DynamicCache

from tierd.cli.model.load import Model
from tierd_client import Client, block_keys
from tierd_client.torch import BlockPool, PagedCache
from tierd_client.transformers import PrefixCache
from tierd_client.transformers.shapes import cache_tensors, fill


class Reply(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    loaded_tokens: int


class Engine:
    def __init__(self, client: Client, model: Model, pool_tokens: int) -> None:
        self._model = model
        # cuDNN plans each new length for a second or more, which would swamp the timings.
        torch.backends.cuda.enable_cudnn_sdp(False)
        described = PrefixCache(client, model.network)  # for its namespace and shapes
        described.close()
        self._size = size = described.block_tokens
        self._layers = [
            torch.zeros((pool_tokens // size, heads, size, width), dtype=dtype, device=device)
            for heads, width, dtype, device in described.shapes
        ]
        self.pool = BlockPool(PagedCache(described.blocks, self._layers), size)

    def reply(self, prompt: list[int], length: int) -> Reply:
        start = time.perf_counter()
        request = self.pool.acquire(prompt)
        have, cache = request.cached_tokens // self._size, DynamicCache()
        if have:
            ids = torch.tensor(request.block_ids[:have], device=self._layers[0].device)
            fill(cache, [each.transpose(0, 1)[:, ids].flatten(1, 2)[None] for each in self._layers])
        # The last token always runs alone. Then a hit and a recompute do the very same arithmetic.
        if rest := prompt[request.cached_tokens : -1]:
            self._model.next_token(rest, cache)
        tokens = [self._model.next_token(prompt[-1:], cache)]
        seconds = time.perf_counter() - start
        while len(tokens) < length:
            tokens.append(self._model.next_token(tokens[-1:], cache))

        full = len(prompt) // self._size
        for layer, computed in zip(self._layers, cache_tensors(cache)):
            new = computed[0, :, have * self._size : full * self._size]
            blocks = new.unflatten(1, (full - have, self._size)).transpose(0, 1)
            layer[request.block_ids[have:full]] = blocks
        self.pool.release(request, prompt)
        self.pool.flush()
        return Reply(tokens, seconds, request.loaded_tokens)

    def tiers(self, prompt: list[int]) -> list[str]:
        """The fastest place that has each of the prompt's blocks."""
        keys = block_keys(prompt[:-1], self._size)
        stored = self.pool.cache.blocks.lookup(keys).tiers
        return [
            "gpu" if here else tier or "nowhere"
            for here, tier in zip(self.pool.holds(keys), stored)
        ]
