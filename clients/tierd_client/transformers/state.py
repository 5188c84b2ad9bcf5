"""Finds everything in a model that can decide its KV, wherever the model keeps it."""

from collections.abc import Collection
from enum import Enum
from functools import partial
from itertools import chain
from logging import Logger
from operator import is_
from pathlib import PurePath
from re import Pattern
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_modules
from torch.utils.hooks import RemovableHandle

from tierd_client.adapter.weights import WeightsHasher
from tierd_client.errors import Unsupported

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_NAMED = (
    Enum,
    Logger,
    Pattern,
    PurePath,
    range,
    slice,
    np.generic,
    torch.dtype,
    torch.layout,
    type,
)
# transformers leaves hooks behind that collect hidden states, or ask for gradients.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")
# These are torch's own tables, or say where a model came from, where it runs and how it samples.
_SKIPPED = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_commit_hash",
    "_compiled_call",
    "_compiled_call_impl",
    "_gradient_checkpointing_func",
    "_hf_hook",
    "_is_hf_initialized",
    "_kernel_repo",
    "_last_compile_config",
    "_name_or_path",
    "_old_forward",
    "_output_capturing_hooks_installed",
    "_previous_max_cache_length",
    "_weight_conversions",
    "forward",
    "generate",
    "generation_config",
    "hf_device_map",
    "hf_quantizer",
    "name_or_path",
    "tokenizer",
    "warnings_issued",
}


class ModelHasher(WeightsHasher):
    """Hashes every tensor that a model's modules lead to.

    After `digest`, `found` has everything else that can decide the KV.
    """

    found: "AttributeWalk"

    def _tensors(self) -> dict[str, torch.Tensor]:
        if not (hasattr(self, "found") and self.found.is_current()):
            self.found = AttributeWalk(self._model)
        return self.found.tensors

    def _hash(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.nn.Parameter) and tensor.dim() and not any(tensor.shape):
                raise Unsupported(f"the parameter {name} is empty, so its weights are elsewhere")
        super()._hash(tensors)


class AttributeWalk:
    """One pass over a model's attributes. It raises `Unsupported` at one that it cannot read.

    `settings` has the classes, and plain attributes such as a scale. `foreign_code` says where a
    hook or a replaced `forward` may change the KV. `_has_hidden_parts` means that something can
    change while every container stays the same, so `is_current` cannot vouch for the model.
    """

    def __init__(self, model: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.settings: list[Any] = []
        self.foreign_code = ""
        hooks = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)
        if any(hooks):
            self.foreign_code = "every module has a forward hook"
        # watch.py sees what the model's own hooks do to its inputs, and the head computes no KV.
        self._may_be_hooked = (model, model.get_output_embeddings())
        # Each value is kept, so that no other takes its id.
        self._seen: dict[int, tuple[str, Any]] = {id(model.config): ("config", model.config)}
        self._objects: list[Any] = []
        self._containers: list[Collection[Any]] = [*hooks]
        self._has_hidden_parts = False
        self._visit("model", model)
        self._members = self._read_members()

    def is_current(self) -> bool:
        """Whether every attribute is still the same object. This is far quicker than a walk."""
        now = self._read_members()
        same = len(now) == len(self._members) and all(map(is_, now, self._members))
        return same and not self._has_hidden_parts

    def _read_members(self) -> list[Any]:
        containers = [*(vars(each).values() for each in self._objects), *self._containers]
        return [*map(type, self._objects), *chain.from_iterable(containers)]

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, list | tuple | set | frozenset):
            self._containers.append(value)
            self.settings.append((path, len(value)))
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            self._visit_all(path, dict(enumerate(items)))
        elif id(value) in self._seen:
            self.settings.append((path, self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = (path, value)
            self.settings.append((path, type(value)))
            self._visit_all(path, self._parts(path, value))

    def _visit_all(self, path: str, parts: dict[Any, Any]) -> None:
        for name, part in parts.items():
            if name in _SKIPPED and not isinstance(part, torch.nn.Module | torch.Tensor):
                continue
            if type(part) in _PLAIN:
                self.settings.append((name, part))
            else:
                self._visit(f"{path}.{name}", part)

    def _parts(self, path: str, value: Any) -> dict[Any, Any]:
        if isinstance(value, torch.Tensor):
            self._objects.append(value)
            if not hasattr(value, "__tensor_flatten__"):  # Such a tensor only wraps others.
                self.tensors[path] = value
            return vars(value)
        if isinstance(value, torch.nn.Module):
            self._look_for_code(path, value)
            self._objects.append(value)
            tables = (value._parameters, value._buffers, value._modules)
            self._containers += [each.values() for each in tables]
            self._containers += [value._forward_pre_hooks, value._forward_hooks]
            own = vars(value)
            parts = {name: own[name] for name in sorted(own.keys() - _SKIPPED)}
            return {**parts, **value._parameters, **value._buffers, **value._modules}
        if isinstance(value, dict):
            self._containers += [value, value.values()]
            return {repr(key): value[key] for key in sorted(value, key=repr)}
        if isinstance(value, RemovableHandle):  # Its hook is looked for on the module.
            return {}
        if isinstance(value, _NAMED):
            return {"name": repr(value)}
        if isinstance(value, torch.device):
            return {"type": value.type}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._has_hidden_parts = True
            return {"shape": value.shape, "type": value.dtype.str, "bytes": value.tobytes()}
        if isinstance(value, ModuleType | BuiltinFunctionType):
            return {"name": value.__name__}
        if isinstance(value, partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, MethodType):
            return {"func": value.__func__, "self": value.__self__}
        if isinstance(value, FunctionType):
            self._has_hidden_parts |= bool(value.__closure__)
            code = value.__code__
            return {
                "name": (value.__module__, value.__qualname__, code.co_code, code.co_names),
                "constants": [each for each in code.co_consts if type(each) in _PLAIN],
                "defaults": (value.__defaults__, value.__kwdefaults__),
                "closure": [cell.cell_contents for cell in value.__closure__ or ()],
            }
        kind: Any = type(value)
        if kind.__new__ is object.__new__ or kind is SimpleNamespace:  # So it is not native.
            state: Any = object.__getstate__(value)  # This is a pair if the class has slots.
            if hasattr(value, "__dict__") and not isinstance(state, tuple):
                self._objects.append(value)
                return dict(vars(value))
            self._has_hidden_parts = True
            return {"slots": state}
        raise Unsupported(f"{path} is a {type(value).__name__}, which may hide weights")

    def _look_for_code(self, path: str, module: torch.nn.Module) -> None:
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if module not in self._may_be_hooked and any(
            _home(hook) not in _HARMLESS_HOOKS for hook in hooks
        ):
            self.foreign_code = f"{path} has a forward hook"
        if forward := vars(module).get("forward"):
            if _home(getattr(forward, "func", None)) == "accelerate.hooks":  # It moves tensors.
                forward = module._old_forward
            forward = getattr(forward, "_torchdynamo_orig_callable", forward)
            function = getattr(forward, "__func__", None)
            if "_kernel_repo" in vars(module) and _name(function).endswith(".forward"):
                # This is a hub kernel, which from_pretrained installs where there is one.
                self.settings.append((path, _name(function), str(module._kernel_repo)))
            elif function is not type(module).forward:
                self.foreign_code = f"{path} has had its forward replaced"


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", "")


def _home(function: Any) -> str:
    return getattr(function, "__module__", None) or ""
