"""vLLM keeps its prefix cache when weights change. What comes from there must not be stored."""

from typing import Any

from vllm.v1.kv_offload.base import get_offload_block_hash
from vllm.v1.request import Request

from tierd_client.errors import Refused
from tierd_client.misses import log_miss

_Scope = tuple[str, str] | None  # a LoRA adapter's name and path, as vLLM hashes it, or all


class Outdated:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._keys: dict[_Scope, dict[bytes, list[bytes]]] = {}  # the engine's, by block hash
        self._adapters: dict[_Scope, dict[int, str]] = {}

    def mark(self, scope: _Scope = None) -> None:
        """Everything that the engine has cached now."""
        keys = self._keys[scope] = {}
        for block in self._pool.blocks:
            if key := block.block_hash:
                keys.setdefault(get_offload_block_hash(key), []).append(key)

    def covers(self, request: Request, adapter: dict[int, str], tokens: int) -> bool:
        """Whether the engine's own hit of that many tokens comes from earlier weights."""
        lora = request.lora_request
        scope = (lora.lora_name, lora.lora_path) if lora else None
        if adapter and self._adapters.setdefault(scope, adapter) != adapter:
            self._adapters[scope] = adapter
            self.mark(scope)
        covered = False
        for keys in filter(None, map(self._keys.get, {None, scope})):
            for hash in keys.keys() & request.block_hashes:
                if not any(map(self._pool.cached_block_hash_to_block.get_one_block, keys[hash])):
                    del keys[hash]
            hit = request.block_hashes[: tokens // self._pool.hash_block_size]
            covered |= not keys.keys().isdisjoint(hit)
        if covered:
            advice = "vLLM reuses KV from before a weight update: reset its prefix cache"
            log_miss(Refused(advice, reason="outdated"))
        return covered
