"""Finds out what a model's cache holds, and refuses one that tokens alone do not decide."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tierd_client.errors import Unsupported

_PROBE_TOKENS = 3
PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Shape(NamedTuple):
    """Of one layer's keys or values, which are [1, heads, tokens, width]."""

    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Shape":
        return cls(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)

    @property
    def token_bytes(self) -> int:
        return self.heads * self.width * self.dtype.itemsize

    def empty(self, tokens: int) -> torch.Tensor:
        return torch.empty(
            (1, self.heads, tokens, self.width), dtype=self.dtype, device=self.device
        )


def cache_tensors(cache: Any) -> list[torch.Tensor]:
    """Keys and values, layer by layer."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def cache_argument(model: Any) -> str | None:
    """Its name depends on the version of transformers."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


def forward(model: Any, tokens: torch.Tensor, cache: Any, **options: Any) -> Any:
    with torch.no_grad():
        return model(
            input_ids=tokens, use_cache=True, **{str(cache_argument(model)): cache}, **options
        )


def find_shapes(model: Any) -> list[Shape]:
    """Runs a few tokens through the model, and looks."""
    if reason := _why_not(model):
        raise _refusal(model, reason)
    cache = DynamicCache()
    tokens = torch.ones((1, _PROBE_TOKENS), dtype=torch.long, device=model.device)
    try:
        forward(model, tokens, cache)
    except Exception as error:
        raise _refusal(model, f"it does not run on a DynamicCache ({error})") from error
    tensors = cache_tensors(cache)
    if not tensors or any(
        t is None or t.dim() != 4 or t.shape[2] != _PROBE_TOKENS for t in tensors
    ):
        raise _refusal(model, "it does not keep keys and values for each token")
    return [Shape.of(tensor) for tensor in tensors]


def _why_not(model: Any) -> str:
    config = model.config
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder"
    if not cache_argument(model):
        return "it has no key-value cache"
    if config.get_text_config() is not config:
        return "it takes images or sound, which the keys would leave out"
    if kinds := {type(layer) for layer in DynamicCache(config=config).layers} - {*PLAIN_LAYERS}:
        return f"its cache has a {kinds.pop().__name__}, not only keys and values"
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        return "it has PEFT adapters, which can be switched unseen; merge them first"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            return f"with {each['rope_type']} RoPE, a prefix's keys depend on the prompt's length"
    return ""


def _refusal(model: Any, reason: str) -> Unsupported:
    name = f"{type(model).__name__} ({model.config.model_type})"
    return Unsupported(f"{name} cannot be cached: {reason}")
