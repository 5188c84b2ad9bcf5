"""Finds everything in a model that can decide its KV, wherever the model keeps it."""

from enum import Enum
from functools import partial
from logging import Logger
from re import Pattern
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_modules

from tierd_client.errors import Unsupported
from tierd_client.torch.weights import Weights

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_NAMED = (Enum, Logger, Pattern, range, slice, np.generic, torch.dtype, torch.layout, type)
# torch's own tables, and notes on where a model came from, where it runs and how it samples.
_SKIPPED = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_commit_hash",
    "_compiled_call",
    "_compiled_call_impl",
    "_hf_hook",
    "_is_hf_initialized",
    "_last_compile_config",
    "_name_or_path",
    "_old_forward",
    "_output_capturing_hooks_installed",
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


class State(Weights):
    """The hash covers every tensor that the modules lead to, and `digest` also notes the rest."""

    settings: list[Any]  # each module's class and attributes, such as a scale
    foreign_code: str  # where a hook or a replaced `forward` may change the KV, if anywhere

    def _tensors(self) -> dict[str, torch.Tensor]:
        walk = _Walk(self._model)
        self.settings, self.foreign_code = walk.settings, walk.foreign_code
        return walk.tensors


class _Walk:
    def __init__(self, model: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.settings: list[Any] = []
        self.foreign_code = ""
        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            self.foreign_code = "every module has a forward hook"
        # The watch sees what the model's own hooks do to its inputs, and the head computes no KV.
        self._may_be_hooked = (model, model.get_output_embeddings())
        # Each value is kept, so that no other takes its id.
        self._seen: dict[int, tuple[str, Any]] = {id(model.config): ("config", model.config)}
        self._visit("model", model)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, list | tuple | set | frozenset):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            self._visit_all(path, dict(enumerate(items)))
        elif id(value) in self._seen:
            self.settings.append((path, self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = (path, value)
            self.settings.append((path, type(value)))
            if parts := self._parts(path, value):
                self._visit_all(path, parts)

    def _visit_all(self, path: str, parts: dict[Any, Any]) -> None:
        for name, part in parts.items():
            if name in _SKIPPED:
                continue
            if type(part) in _PLAIN:
                self.settings.append((name, part))
            else:
                self._visit(f"{path}.{name}", part)

    def _parts(self, path: str, value: Any) -> dict[Any, Any]:
        if isinstance(value, torch.Tensor):
            if isinstance(value, torch.nn.Parameter) and value.dim() and not any(value.shape):
                raise Unsupported(f"the parameter {path} is empty, so its weights are elsewhere")
            if not hasattr(value, "__tensor_flatten__"):  # which only wraps other tensors
                self.tensors[path] = value
            return vars(value)
        if isinstance(value, torch.nn.Module):
            self._look_for_code(path, value)
            own = vars(value)
            parts = {name: own[name] for name in sorted(own.keys() - _SKIPPED)}
            return {**parts, **value._parameters, **value._buffers, **value._modules}
        if isinstance(value, dict):
            return {repr(key): value[key] for key in sorted(value, key=repr)}
        if isinstance(value, _NAMED):
            return {"name": repr(value)}
        if isinstance(value, torch.device):
            return {"type": value.type}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {"shape": value.shape, "type": value.dtype.str, "bytes": value.tobytes()}
        if isinstance(value, ModuleType | BuiltinFunctionType):
            return {"name": value.__name__}
        if isinstance(value, partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, MethodType):
            return {"func": value.__func__, "self": value.__self__}
        if isinstance(value, FunctionType):
            code = value.__code__
            return {
                "name": (value.__module__, value.__qualname__, code.co_code, code.co_names),
                "constants": [each for each in code.co_consts if type(each) in _PLAIN],
                "defaults": (value.__defaults__, value.__kwdefaults__),
                "closure": [cell.cell_contents for cell in value.__closure__ or ()],
            }
        if type(value).__new__ is object.__new__ or type(value) is SimpleNamespace:
            state: Any = object.__getstate__(value)  # a pair, if the class has slots
            return {"slots": state} if isinstance(state, tuple) else state or {}
        raise Unsupported(f"{path} is a {type(value).__name__}, which may hide weights")

    def _look_for_code(self, path: str, module: torch.nn.Module) -> None:
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if (
            hooks
            and module not in self._may_be_hooked
            # transformers leaves hooks behind that only collect hidden states.
            and any(not _home(hook).startswith("transformers.utils.") for hook in hooks)
        ):
            self.foreign_code = f"{path} has a forward hook"
        if forward := vars(module).get("forward"):
            if _home(getattr(forward, "func", None)) == "accelerate.hooks":  # It moves tensors.
                forward = module._old_forward
            forward = getattr(forward, "_torchdynamo_orig_callable", forward)
            if getattr(forward, "__func__", None) is not type(module).forward:
                self.foreign_code = f"{path} has had its forward replaced"


def _home(function: Any) -> str:
    return getattr(function, "__module__", None) or ""
