"""Holds every use of vLLM's internals: all that is outside its connector and offloading interfaces.

Check this file first for a new vLLM release.

vLLM shows a connector neither its model runner nor its engine core, but tierd needs both. So
importing this module wraps the two methods from which vLLM calls the connector's start-up hooks.
While one of them runs, `model_runner` or `engine_loop` leads to the object that it runs on.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_events import AllBlocksCleared
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorMetadata
from vllm.model_executor.layers.linear import LinearBase
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.cpu import hints
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerBase

from tierd_client.errors import Unsupported
from tierd_client.vllm.messages import StepMetadata

LINEAR_LAYERS = (LinearBase, torch.nn.Linear)
UNKNOWN_RUNNER = (
    "tierd cannot tell when this model runner overwrites KV blocks: "
    "use one of vLLM's own runners, or leave tierd out"
)
event_hash = kv_cache_utils.maybe_convert_block_hash
read_model_file = get_hf_file_to_dict


def _expose_self(owner: type, name: str) -> ContextVar[Any]:
    """Wraps a method, and returns a variable that holds its `self` while it runs."""
    method, running_on = getattr(owner, name), ContextVar[Any](name, default=None)

    @wraps(method)
    def exposed(self: Any) -> None:
        token = running_on.set(self)
        try:
            method(self)
        finally:
            running_on.reset(token)

    setattr(owner, name, exposed)
    return running_on


_worker = _expose_self(WorkerBase, "notify_kv_cache_ready")
_core = _expose_self(EngineCore, "_set_kv_connector_handshake_metadata")


class ModelRunner:
    """The object that holds a worker's model, and writes its KV blocks."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        model = getattr(runner, "get_model", lambda: None)()
        draft = getattr(runner, "get_draft_model", lambda: None)()
        self.models = [] if model is None else [model] if draft is None else [model, draft]

    def lora_adapters(self) -> dict[int, Any]:
        manager = getattr(self.models[0], "lora_manager", None) if self.models else None
        return manager.list_adapters() if manager else {}

    def flush_before_blocks_change(self, flush: Callable[[Any], None]) -> None:
        """Has the runner call `flush` with a step's metadata before it overwrites reused blocks.

        In vLLM 0.35, `handle_preemptions` comes only after it has zeroed and copied into them.
        """
        if not (update := getattr(type(self._runner), "update_requests", None)):
            raise Unsupported(UNKNOWN_RUNNER)

        def update_requests(scheduler_output: Any) -> None:
            for step in _each_connectors(scheduler_output.kv_connector_metadata):
                if isinstance(step, StepMetadata) and step.jobs_to_flush:
                    flush(step)
            update(self._runner, scheduler_output)

        self._runner.update_requests = update_requests


def _each_connectors(metadata: Any) -> Iterator[Any]:
    if isinstance(metadata, MultiKVConnectorMetadata):
        for each in metadata.metadata:
            yield from _each_connectors(each)
    else:
        yield metadata


def _children(connector: Any) -> list[Any]:
    nested = getattr(connector, "sub_connectors", None)
    return [each for child in nested for each in _children(child)] if nested else [connector]


class EngineLoop:
    """The engine core's loop, which sleeps on its input queue while it has no work."""

    def __init__(self, core: Any) -> None:
        self._scheduler = core.scheduler
        self._inputs = getattr(core, "input_queue", None)  # An in-process engine has no loop.

    @property
    def is_paused(self) -> bool:
        return bool(self._scheduler.pause_state != PauseState.UNPAUSED)

    @property
    def connectors(self) -> list[Any]:
        """The engine's only connector, or all that are inside its MultiConnector."""
        return _children(self._scheduler.connector)

    def recompute_failed_loads(self) -> bool:
        """Overrides `kv_load_failure_policy`. Returns whether that was needed."""
        was_needed = not self._scheduler.recompute_kv_load_failures
        self._scheduler.recompute_kv_load_failures = True
        return was_needed

    def wake(self) -> None:
        if self._inputs and self._inputs.empty():
            self._inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))


class EngineCache:
    """vLLM's own prefix cache. An engine key is one of its block hashes with a KV group's id."""

    def __init__(self, connector: Any, pool: Any) -> None:
        self._manager = connector._kv_cache_manager
        self._pool, self._cached = pool, pool.cached_block_hash_to_block
        self.tokens_per_hash: int = pool.hash_block_size
        self.tokens_per_block: int = self._manager.coordinator.scheduler_block_size
        self.publishes_events: bool = pool.enable_kv_cache_events

    def __len__(self) -> int:
        return len(self._cached)

    def engine_keys(self) -> Iterator[bytes]:
        yield from (key for block in self._pool.blocks if (key := block.block_hash))
        for keys in self._pool.cached_block_hashes_by_block.values():  # These end inside a block.
            yield from keys

    def on_hit(self, callback: Callable[[Request, int], None]) -> None:
        """Calls back with the tokens that vLLM finds here for a waiting request, even with 0.

        No hook shows a connector the part of a hit that ends inside a block, as a recurrent model's
        may. And vLLM admits some requests without asking every child of a MultiConnector.
        """
        find = self._manager.get_computed_blocks

        def get_computed_blocks(request: Request, *arguments: Any, **named: Any) -> Any:
            _, tokens, _ = found = find(request, *arguments, **named)
            callback(request, tokens)
            return found

        self._manager.get_computed_blocks = get_computed_blocks

    def on_reset(self, callback: Callable[[], None]) -> None:
        """Calls back when this cache has been emptied, which means that no request holds KV."""
        reset = self._manager.reset_prefix_cache

        def reset_prefix_cache() -> Any:
            if is_empty := reset():
                callback()
            return is_empty

        self._manager.reset_prefix_cache = reset_prefix_cache

    def block_id(self, engine_key: bytes) -> int | None:
        block = self._cached.get_one_block(engine_key)
        return block.block_id if block else None

    def event_extra_keys(self, request: Request, starts: Iterable[int], size: int) -> Any:
        """Returns what vLLM hashes besides the tokens, for the blocks that begin at `starts`."""
        keys = [self._pool.generate_event_extra_keys(request, at, at + size, 0)[0] for at in starts]
        return kv_cache_utils.to_event_extra_keys(keys)

    def publish_reset(self) -> None:
        self._pool.kv_event_queue.append(AllBlocksCleared())

    def on_published_reset(self, callback: Callable[[], None]) -> None:
        """Calls back when vLLM publishes AllBlocksCleared, of which no hook tells a connector."""
        take = self._pool.take_events

        def take_events() -> Any:
            events = take()
            if any(isinstance(event, AllBlocksCleared) for event in events):
                callback()
            return events

        self._pool.take_events = take_events


def model_runner() -> ModelRunner:
    """Returns the worker's model runner. Call it from `on_kv_cache_ready`."""
    return ModelRunner(getattr(_worker.get(), "model_runner", None))


def engine_loop() -> EngineLoop | None:
    """Returns the loop, if it is vLLM's own. Call it from the handshake's hook in the scheduler."""
    return EngineLoop(core) if (core := _core.get()) else None


def lease_actions(request: Request) -> tuple[list[str], dict[str, float], bool]:
    """Returns the leases that `kv_hints` releases and retains, and whether it forbids a store."""
    if not hasattr(hints, "CPUActions"):  # This is vLLM 0.35.
        releases, retains = hints.parse_cpu_actions(request.kv_hints)
        return releases, retains, False
    actions = hints.parse_cpu_actions(request.kv_hints, request.session_id)
    return actions.releases + actions.invalidations, actions.retains, actions.invalidate_request


def layer_specs(group: Any) -> list[Any]:
    """Returns a KV group's specs. Only vLLM 0.35 has those of the other pipeline stages too."""
    return list(getattr(group, "distinct_specs", None) or group.kv_cache_specs.values())


def has_fixed_kv_size(engine: VllmConfig) -> bool:
    """Whether the user has sized the KV cache in bytes. A saved start-up plan sets that too."""
    return bool(engine.cache_config.kv_cache_memory_bytes) and not envs.VLLM_ENABLE_STARTUP_PLAN


def lora_tensors(adapter: Any) -> dict[str, Any]:
    return {name: vars(each) for name, each in adapter.loras.items()}


def attention_backend(engine: VllmConfig, layer_name: str) -> str | None:
    layer = engine.compilation_config.static_forward_context.get(layer_name)
    return layer and str(layer.get_attn_backend().__name__)


def root_block_hash(engine: VllmConfig) -> bytes:
    """Returns the hash that vLLM's chains start from. It shows the algorithm and the seed."""
    function = get_hash_fn_by_name(engine.cache_config.prefix_caching_hash_algo)
    return bytes(function(kv_cache_utils.resolve_none_hash_seed(function)))
