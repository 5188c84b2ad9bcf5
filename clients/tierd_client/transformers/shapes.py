"""Finds out what a model's cache holds, and refuses a model if tokens alone do not decide it."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tierd_client.errors import Unsupported

_PROBE = (5, 17, 9, 23, 12, 30, 7, 14)
_PROBE_PREFIX = 4
_PROBE_LAYERS = 3  # Deeper in a mixture of experts, rounding may pick another expert.
CACHE_NAMES = ("cache", "past_key_values")
PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Shape(NamedTuple):
    """Describes one layer's keys or values, which are [1, heads, tokens, width]."""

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
    """Returns the keys and values, layer by layer."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def fill(cache: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Gives an empty DynamicCache these keys and values, without the copy that `update` makes."""
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2])):
        cache.update(keys[:, :, :0], values[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values


def cache_argument(model: Any) -> str | None:
    """Returns the name of the model's cache argument, which depends on transformers' version."""
    return next((name for name in CACHE_NAMES if _takes(model, name)), None)


def forward(model: Any, tokens: torch.Tensor, cache: Any, **options: Any) -> Any:
    with torch.no_grad():
        return model(
            input_ids=tokens, use_cache=True, **{str(cache_argument(model)): cache}, **options
        )


def compute(
    model: Any, tokens: Any, held: Sequence[torch.Tensor] = (), **options: Any
) -> list[torch.Tensor]:
    """Computes the keys and values of one sequence, which goes on from those in `held`.

    It bypasses the hooks on the model itself, which could change the inputs.
    """
    fill(cache := DynamicCache(), held)
    if _takes(model, "logits_to_keep"):
        options["logits_to_keep"] = 1
    options[str(cache_argument(model))] = cache
    ids = torch.tensor(tokens, device=model.device).long()[None]
    with torch.no_grad():
        model.forward(input_ids=ids, use_cache=True, **options)
    return cache_tensors(cache)


def alike(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], tokens: int) -> bool:
    """Whether the first tokens' keys and values differ by no more than rounding."""
    tolerance = max(1e-3, *(8 * torch.finfo(each.dtype).eps for each in ours))
    pairs = ((a[:, :, :tokens].float(), b[:, :, :tokens].float()) for a, b in zip(ours, theirs))
    return all((a - b).norm() <= tolerance * a.norm() for a, b in pairs)


def find_shapes(model: Any) -> list[Shape]:
    check_kind(model)
    return probe(model)[0]


def check_kind(model: Any) -> None:
    if reason := _why_not(model):
        raise refusal(model, reason)


def probe(model: Any, *, shapes_only: bool = False) -> tuple[list[Shape], bool]:
    """Runs a few tokens through the model. Returns its shapes, and whether it draws at random."""
    reason, gpus = "", [model.device] if model.device.type == "cuda" else []

    def generators() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    tokens = [token % model.config.vocab_size for token in _PROBE]
    try:
        before, tensors = generators(), compute(model, tokens)
        # The draws may have been another thread's. Then a second run gives the same result.
        drawn = not all(map(torch.equal, before, generators()))
        if random := drawn and not all(map(torch.equal, tensors, compute(model, tokens))):
            torch.set_rng_state(before[0])
            for gpu, state in zip(gpus, before[1:]):
                torch.cuda.set_rng_state(state, gpu)
        if not tensors or any(
            t is None or t.dim() != 4 or t.shape[2] != len(tokens) for t in tensors
        ):
            reason = "it does not keep keys and values for each token"
        elif not (random or shapes_only):
            reason = _why_not_reusable(model, tokens, tensors)
    except Exception as error:
        raise refusal(model, f"it does not run on a DynamicCache ({error})") from error
    if reason:
        raise refusal(model, reason)
    return [Shape.of(tensor) for tensor in tensors], random


def refusal(model: Any, reason: object) -> Unsupported:
    name = f"{type(model).__name__} ({model.config.model_type})"
    return Unsupported(f"{name} cannot be cached: {reason}")


def _why_not_reusable(model: Any, tokens: list[int], whole: list[torch.Tensor]) -> str:
    first = whole[: 2 * _PROBE_LAYERS]
    head, tail = tokens[:_PROBE_PREFIX], tokens[_PROBE_PREFIX:]
    if not alike(first, compute(model, head + head), len(head)):
        return "a token's keys and values depend on later tokens"
    # `generate` passes positions, and a plain call leaves them to the model.
    positions = torch.arange(len(head), len(tokens), device=model.device)[None]
    options = {"position_ids": positions} if _takes(model, "position_ids") else {}
    held = [each[:, :, : len(head)] for each in whole]
    if not alike(first, compute(model, tail, held, **options), len(tokens)):
        return "going on from a prefix gives other keys and values than computing it all"
    return ""


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _masks_its_window(model: Any) -> bool:
    """Whether the mask hides old tokens. It must, since a restored cache keeps them all."""
    sources = [inspect.getmodule(kind) for kind in type(model.base_model).__mro__]
    return any(
        hasattr(source, mask)
        for source in sources
        for mask in ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    )


def _why_not(model: Any) -> str:
    config = model.config
    if hasattr(model, "active_peft_config") or any(
        hasattr(module, "adapter_layer_names") for module in model.modules()
    ):
        return "it has PEFT adapters or virtual tokens, which can be switched unseen; merge them"
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder"
    if not cache_argument(model):
        return "it has no key-value cache"
    if config.get_text_config() is not config:
        return "it takes images or sound, which the keys would leave out"
    try:
        kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    except (AttributeError, KeyError) as error:
        return f"its config does not describe a DynamicCache ({error})"
    if others := kinds - {*PLAIN_LAYERS}:
        return f"its cache has a {others.pop().__name__}, not only keys and values"
    if DynamicSlidingWindowLayer in kinds and not _masks_its_window(model):
        return "its config has a sliding_window that only its cache applies, not its attention"
    if any(".quantized.dynamic." in type(module).__module__ for module in model.modules()):
        return "quantize_dynamic hides its weights, and scales each token by the whole prompt"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            return f"with {each['rope_type']} RoPE, a prefix's keys depend on the prompt's length"
    return ""
