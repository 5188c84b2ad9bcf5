"""Watches what a model feeds a restored cache, since keys and values do not show their tokens.

Two hooks stay on the model. They hold no state, and ignore a call that has no restored cache.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tierd_client.errors import Unsupported
from tierd_client.transformers.shapes import CACHE_NAMES, cache_tensors

Row = NDArray[np.int64]

_CHECKED = ("input_ids", "attention_mask", "position_ids", "cache_position", *CACHE_NAMES)
_HARMLESS = ("use_cache", "return_dict", "logits_to_keep", "labels")


class PrefixMismatch(Unsupported):
    """The model was called in a way that would not have computed the restored prefix."""

    def __init__(self, cause: str) -> None:
        advice = "PrefixCache.generate takes any call"
        super().__init__(f"the restored prefix does not fit this call: {cause}. {advice}")
        self.cause = cause


class Record:
    """What is known of one cache: its first `len(tokens)` positions are exactly those tokens' KV.

    `doubt` says why the later ones are not. Once the cache has changed outside a call of the model,
    nothing is known and `unseen` is true. `changed` returns how the model differs from the one that
    `restore` saw.
    """

    def __init__(self, cache: Any, prompt: Row, model: Any, changed: Callable[[], str]) -> None:
        self.tokens, self.doubt, self.unseen = prompt[: cache.get_seq_length()], "", False
        self.changed = changed
        self._model = weakref.ref(model)
        self._prompt: Row | None = prompt  # The first call clears it.
        self._fed: Row | None = None
        self._inputs: dict[str, Any] = {}  # They are those of the running call.
        self._starts_from_prefix = False
        self._stamp = _track(cache)
        cache.tierd_record = self

    def __getstate__(self) -> dict[str, Any]:
        """Marks a copy as unseen: its calls are still checked, but its tensors are not trusted."""
        return vars(self) | {"unseen": True, "changed": str, "_model": str, "_stamp": []}

    def look(self, cache: Any) -> None:
        """Catches up with what happened to the cache between calls. Only a crop is harmless."""
        length = cache.get_seq_length()
        self.tokens = self.tokens[:length]
        if length and _stamp(cache) != self._stamp:
            if _rows(cache) > 1:  # Beams change places, but they all have the tokens so far.
                self.doubt = self.doubt or "the cache holds several sequences"
            else:
                self.unseen = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, model: Any, cache: Any, inputs: dict[str, Any]) -> None:
        self.look(cache)
        ids, first = inputs.get("input_ids"), self._prompt is not None
        fed, is_copied = None if ids is None else ids.cpu().numpy().astype(np.int64), False
        if fed is not None:
            self._drop_what_is_fed_again(cache, fed[0], inputs)
            if is_copied := len(fed) > 1 == _rows(cache):
                cache.batch_repeat_interleave(len(fed))
        held = cache.get_seq_length()
        conflict, doubt = _objections(inputs, held)
        if model is not self._model():
            self.unseen = True
        else:
            conflict = self.changed() or conflict
        if fed is not None and (fed != fed[0]).any():
            doubt = "the cache holds several sequences"
            if is_copied:  # A caller that has copied the prefix itself says that they share it.
                conflict = conflict or "the model is fed a batch of different sequences"
        is_hooked = len(model._forward_pre_hooks) > 1
        if fed is not None and self._prompt is not None and is_hooked and not doubt:
            rest = self._prompt[held : held + fed.shape[1]]
            if held and not np.array_equal(fed[0, : len(rest)], rest):
                conflict = conflict or "a hook on the model changes its input_ids"
        self._inputs, self._starts_from_prefix = inputs, first and bool(held)
        if conflict and self._starts_from_prefix:
            raise PrefixMismatch(conflict)
        self.doubt, self._prompt = self.doubt or conflict or doubt, None
        self._fed = None if self.doubt or fed is None or held != len(self.tokens) else fed[0]
        self._stamp = []  # A call that fails halfway leaves the cache unseen.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, cache: Any, inputs: dict[str, Any]) -> None:
        seen, self._inputs = self._inputs, {}
        ids = inputs.get("input_ids")
        if (
            inputs.keys() != seen.keys()
            or any(value is not seen[name] for name, value in inputs.items())
            or not (ids is None or self._fed is None or np.array_equal(ids[0].cpu(), self._fed))
        ):
            self._fed, self.doubt = None, "a hook that was added after restore changes the inputs"
            if self._starts_from_prefix:
                raise PrefixMismatch(self.doubt)
        if self._fed is not None:
            length = len(self.tokens) + len(self._fed)
            if all(layer.get_seq_length() == length for layer in cache.layers):
                self.tokens = np.concatenate([self.tokens, self._fed])
            else:
                self.doubt = "the cache did not grow by the tokens that the model was fed"
        self._fed, self._stamp = None, _track(cache)

    def _drop_what_is_fed_again(self, cache: Any, fed: Row, inputs: dict[str, Any]) -> None:
        """Crops tokens that `generate` feeds again, as it does with drafts or use_cache=False."""
        held = cache.get_seq_length()
        if (places := inputs.get("cache_position")) is not None:  # Older releases pass it.
            start = int(places[0])
        elif self._prompt is None:
            start = held if inputs.get("use_cache", True) or len(fed) != held + 1 else 0
        elif (positions := inputs.get("position_ids")) is not None:
            start = held if positions.flatten()[0] else 0
        elif (mask := inputs.get("attention_mask")) is not None and hasattr(mask, "shape"):
            start = 0 if mask.shape[-1] == len(fed) else held
        else:  # Text that repeats can fit both readings. Then it goes on, as in any other cache.
            whole, rest = self._prompt, self._prompt[held:]
            goes_on = np.array_equal(fed[: len(rest)], rest)
            start = 0 if np.array_equal(fed[: len(whole)], whole) and not goes_on else held
        again = self.tokens[start : start + len(fed)]
        if start < held and np.array_equal(fed[: len(again)], again):
            cache.crop(start - held)
            self.tokens = self.tokens[:start]


def record_of(cache: Any) -> Record | None:
    return getattr(cache, "tierd_record", None)


def watch(model: torch.nn.Module) -> None:
    """Puts the hooks where they see the inputs last, and the cache first."""
    for number, hook in list(model._forward_pre_hooks.items()):
        if hook is _before:
            model._forward_pre_hooks.move_to_end(number)  # type: ignore[attr-defined]
            return
    model.register_forward_pre_hook(_before, with_kwargs=True)
    model.register_forward_hook(_after, with_kwargs=True, prepend=True)


def _before(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for cache in (*args, *kwargs.values()):
        if record := record_of(cache):
            record.before(model, cache, inputs := _named(model, args, kwargs))
            if "use_cache" in kwargs:  # Some models would ignore the restored prefix.
                kwargs["use_cache"] = inputs["use_cache"] = True


def _after(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _output: Any) -> None:
    for cache in (*args, *kwargs.values()):
        if record := record_of(cache):
            record.after(cache, _named(model, args, kwargs))


def _named(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(model.forward).parameters if args else ()
    return dict(zip(names, args)) | kwargs


def _objections(inputs: dict[str, Any], held: int) -> tuple[str, str]:
    """Returns why the restored KV does not fit this call, and why its new KV cannot be stored."""
    for name, value in inputs.items():
        if value is not None and name not in _CHECKED + _HARMLESS and name[:7] != "output_":
            return f"the model is given {name}", ""
    if inputs.get("input_ids") is None:
        return "the model is given no input_ids", ""
    end = held + inputs["input_ids"].shape[1]
    if (mask := inputs.get("attention_mask")) is not None:
        if not isinstance(mask, torch.Tensor) or mask.dim() != 2:
            return "", "attention_mask is not a row of ones"
        if mask.shape[1] != end:
            return "attention_mask does not match the cache's length", ""
        if not (mask == 1).all():
            cause = "attention_mask hides tokens, as it does for padding"
            return ("", cause) if (mask[:, :held] == 1).all() else (cause, "")
    for name in ("position_ids", "cache_position"):
        if (positions := inputs.get(name)) is not None:
            positions = positions.cpu().numpy()
            if positions.shape[-1] != end - held or (positions != np.arange(held, end)).any():
                return f"{name} does not count on from the cache's length", ""
    return "", ""


def _rows(cache: Any) -> int:
    return len(cache.layers[0].keys) if cache.get_seq_length() else 0


def _track(cache: Any) -> list[tuple[Any, ...]]:
    """Stamps the cache. torch counts no writes to inference tensors, so plain ones replace them."""
    for layer in cache.layers:
        for name in ("keys", "values"):
            if (old := getattr(layer, name)) is not None and old.is_inference():
                with torch.inference_mode(False):
                    place = old.untyped_storage(), old.storage_offset(), old.shape, old.stride()
                    new = torch.empty(0, dtype=old.dtype, device=old.device).set_(*place)
                setattr(layer, name, new)
    return _stamp(cache)


def _stamp(cache: Any) -> list[tuple[Any, ...]]:
    """Returns a value that changes when a tensor is replaced or written, but not when it is
    cropped.
    """
    return [
        (
            weakref.ref(each.untyped_storage()),
            each.data_ptr(),
            each.stride(),
            0 if each.is_inference() else each._version,
        )
        for each in cache_tensors(cache)
        if each is not None
    ]
