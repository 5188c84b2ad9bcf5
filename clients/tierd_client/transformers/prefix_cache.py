"""Keeps a transformers model's prefixes in tierd."""

import json
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from transformers import DynamicCache

from tierd_client.client import Client
from tierd_client.cuda import Mode
from tierd_client.errors import InvalidArgument, TierdError, Unsupported
from tierd_client.keys import block_keys, key_scheme, namespace_name
from tierd_client.misses import log_miss
from tierd_client.torch.paged import PagedCache
from tierd_client.torch.weights import Weights
from tierd_client.transformers.shapes import PLAIN_LAYERS, Shape, cache_tensors, find_shapes

MAX_BLOCK_TOKENS = 256
_BLOCK_BYTES = 2 << 20  # unless 16 tokens take more

Tokens = torch.Tensor | Sequence[int]


class PrefixCache:
    """For one sequence at a time, without padding, whose positions count from 0.

    The namespace follows the model's weights and configuration, even if they change in place.
    """

    def __init__(
        self, client: Client, model: Any, block_tokens: int | None = None, *, mode: Mode = "auto"
    ) -> None:
        if block_tokens is not None and not 1 <= block_tokens <= MAX_BLOCK_TOKENS:
            raise InvalidArgument(f"block_tokens must be from 1 to {MAX_BLOCK_TOKENS}")
        self._client, self._model, self._mode = client, model, mode
        self._wanted_tokens = block_tokens
        self._weights = Weights(model)
        self._facts: dict[str, Any] = {}
        self._device: torch.device | None = None
        self._made_under: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._follow_model()

    def restore(self, input_ids: Tokens, salt: bytes | str | None = None) -> Any:
        """A cache for `generate` with the longest stored prefix, short of the whole prompt."""
        self._follow_model()
        keys = block_keys(_row(input_ids)[:-1], self.block_tokens, salt)
        # With no config every layer keeps every token, so a sliding-window model can be saved too.
        cache = DynamicCache()
        self._made_under[cache] = self.blocks.name
        try:
            hits = self.blocks.lookup(keys).prefix if keys else 0
        except TierdError as error:
            log_miss(error)
            return cache
        if hits:
            tensors = [shape.empty(hits * self.block_tokens) for shape in self.shapes]
            loaded = self._paged(tensors, hits).load(keys[:hits], range(hits)).result()
            fill(
                cache, [tensor[:, :, : loaded * self.block_tokens] for tensor in tensors if loaded]
            )
        return cache

    def save(self, input_ids: Tokens, cache: Any, salt: bytes | str | None = None) -> int:
        """Stores the full blocks that `cache` has of `input_ids`. Returns how many tokens."""
        name, tokens = self.blocks.name, _row(input_ids)
        self._follow_model()
        if self._made_under.get(cache, name) != self.blocks.name:
            return 0  # the weights have changed, perhaps after this was computed
        if not isinstance(cache, DynamicCache) or any(
            type(each) not in PLAIN_LAYERS for each in cache.layers
        ):
            raise Unsupported(
                f"only a plain DynamicCache can be saved, not this {type(cache).__name__}"
            )
        length = cache.get_seq_length()
        keys = block_keys(tokens[:length], self.block_tokens, salt)
        if not keys:
            return 0
        tensors = cache_tensors(cache)
        if [Shape.of(each) for each in tensors] != self.shapes or len(tensors[0]) != 1:
            raise Unsupported("the cache is not this model's, or holds more than one sequence")
        if any(tensor.shape[2] != length for tensor in tensors):
            log_miss(
                Unsupported("a sliding window has dropped tokens: pass restore's cache to generate")
            )
            return 0
        store = self._paged(tensors, len(keys)).store(keys, range(len(keys)))
        try:
            return store.result() * self.block_tokens
        except BaseException:  # It may have come just before `result` began.
            store.stop()
            raise

    def close(self) -> None:
        self._windows.close()

    def _follow_model(self) -> None:
        model = self._model
        facts = {
            "weights": self._weights.digest(),
            "config": _settings(model.config),
            "training": model.training,
            "transformers": transformers.__version__,
        }
        if facts == self._facts and model.device == self._device:
            return
        self.shapes = find_shapes(model)
        token_bytes = sum(shape.token_bytes for shape in self.shapes)
        fitting = 1 << max(4, (_BLOCK_BYTES // token_bytes).bit_length() - 1)
        self.block_tokens = self._wanted_tokens or min(fitting, MAX_BLOCK_TOKENS)
        layout = [(shape.heads, shape.width, str(shape.dtype)) for shape in self.shapes]
        self.blocks = self._client.namespace(
            namespace_name(model.config.model_type, layout=layout, **facts),
            token_bytes * self.block_tokens,
            model=model.name_or_path[-60:] or model.config.model_type,
            key_scheme=key_scheme(self.block_tokens),
        )
        one_block = [shape.empty(self.block_tokens) for shape in self.shapes]
        self._windows = PagedCache(self.blocks, one_block, mode=self._mode)
        self._facts, self._device = facts, model.device

    def _paged(self, tensors: list[torch.Tensor], count: int) -> PagedCache:
        """Views each [1, heads, tokens, width] as [blocks, heads, block tokens, width]."""
        size = self.block_tokens
        return self._windows.over(
            [
                each[0, :, : count * size].unflatten(1, (count, size)).transpose(0, 1)
                for each in tensors
            ]
        )


def fill(cache: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Gives an empty DynamicCache these keys and values, without the copy that `update` makes."""
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2])):
        cache.update(keys[:, :, :0], values[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values


def _row(input_ids: Tokens) -> Any:
    tokens = torch.as_tensor(input_ids).cpu().numpy()
    if tokens.ndim == 2 and len(tokens) == 1:
        return tokens[0]
    if tokens.ndim != 1:
        raise InvalidArgument(f"input_ids must be one sequence, not a batch of {tokens.shape}")
    return tokens


def _settings(config: Any) -> str:
    settings = config.to_dict() | {"attention": config._attn_implementation, "_name_or_path": ""}
    return json.dumps(settings, sort_keys=True, default=str)
