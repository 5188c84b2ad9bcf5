"""vLLM keeps its prefix cache when weights change. What comes from there must not be stored."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vllm.v1.kv_offload.base import get_offload_block_hash, make_offload_key
from vllm.v1.request import Request

from tierd_client.errors import Refused
from tierd_client.misses import log_miss

_Scope = tuple[str, str] | None  # a LoRA adapter's name and path, as vLLM hashes it, or all


class Outdated:
    def __init__(
        self, pool: Any, groups: Sequence[int], requests: Callable[[], Iterable[Request]]
    ) -> None:
        self._pool, self._groups, self._requests = pool, groups, requests
        self._keys: dict[_Scope, dict[bytes, list[bytes]]] = {}  # the engine's, by block hash
        self._adapters: dict[_Scope, dict[int, str]] = {}
        self._under_way: dict[str, Request] = {}  # with old KV in blocks that get hashes later

    def mark(self, scope: _Scope = None) -> None:
        """Everything that the engine has cached now, or has begun to load or compute."""
        keys = self._keys[scope] = {}
        for block in self._pool.blocks:
            if key := block.block_hash:
                keys.setdefault(get_offload_block_hash(key), []).append(key)
        for request in self._requests():
            if request.num_computed_tokens and scope in (None, _scope(request)):
                self._under_way[request.request_id] = request

    def admitted(self, request: Request, adapter: dict[int, str]) -> None:
        """KV from an adapter that is unknown belongs to none that becomes known later."""
        if request.lora_request and not adapter:
            self._adapters[_scope(request)] = {}

    def covers(self, request: Request, adapter: dict[int, str], tokens: int) -> bool:
        """Whether the engine's own hit of that many tokens comes from earlier weights."""
        scope = _scope(request)
        if adapter and self._adapters.setdefault(scope, adapter) != adapter:
            self._adapters[scope] = adapter
            self.mark(scope)
        self._mark_finished()
        hit = request.block_hashes[: tokens // self._pool.hash_block_size]
        covered = any(hit[0] in each.block_hashes[:1] for each in self._under_way.values() if hit)
        for keys in filter(None, map(self._keys.get, {None, scope})):
            for hash in keys.keys() & request.block_hashes:
                if not any(map(self._pool.cached_block_hash_to_block.get_one_block, keys[hash])):
                    del keys[hash]
            covered |= not keys.keys().isdisjoint(hit)
        if covered:
            advice = "vLLM reuses KV from before a weight update: reset its prefix cache"
            log_miss(Refused(advice, reason="outdated"))
        return covered

    def _mark_finished(self) -> None:
        for request in [each for each in self._under_way.values() if each.is_finished()]:
            del self._under_way[request.request_id]
            keys = self._keys.setdefault(_scope(request), {})
            for hash in request.block_hashes:
                keys[hash] = [make_offload_key(hash, group) for group in self._groups]


def _scope(request: Request) -> _Scope:
    lora = request.lora_request
    return (lora.lora_name, lora.lora_path) if lora else None
