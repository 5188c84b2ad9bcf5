"""Follows vLLM's own prefix cache: what it holds, and what in it may come from other weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from vllm.v1.kv_offload.base import get_offload_block_hash, make_offload_key
from vllm.v1.request import Request

from tierd_client.adapter.gpu_reports import GpuReporter
from tierd_client.adapter.groups import Group
from tierd_client.adapter.misses import log_miss
from tierd_client.errors import Refused
from tierd_client.vllm.compat import EngineCache
from tierd_client.vllm.model import GroupShape
from tierd_client.vllm.scheduler.requests import TrackedRequest

_Scope = tuple[str, str] | None  # This is a LoRA adapter's name and path, or None for all requests.


class _Chunk(NamedTuple):
    """A chunk in the engine's cache, with tierd's key for it and vLLM's key for its last block."""

    group: int
    key: bytes
    engine_key: bytes


class GpuCacheTracker:
    """Reports the engine's cached chunks to the daemon, as the `gpu` tier.

    A chunk counts as held while its last block is, since the engine evicts tails first.
    """

    def __init__(self, cache: EngineCache) -> None:
        self._cache = cache
        self._reporters: list[GpuReporter] = []
        self._chunks: dict[int, _Chunk] = {}  # The key is the id of the chunk's last block.

    def start_over(self, groups: Sequence[Group]) -> None:
        self.close()
        self._reporters = [GpuReporter(group.shards[0], group.shards[1:]) for group in groups]

    def leading_chunks(self, request: Request, shape: GroupShape) -> int:
        ends = request.block_hashes[shape.hashes - 1 :: shape.hashes]
        held = (self._cache.block_id(make_offload_key(end, shape.id)) for end in ends)
        return next((at for at, block in enumerate(held) if block is None), len(ends))

    def add(self, group: int, key: bytes, engine_key: bytes) -> None:
        chunk, block = _Chunk(group, key, engine_key), self._cache.block_id(engine_key)
        if block is not None and self._chunks.get(block) != chunk:
            self._chunks[block] = chunk
            self._reporters[group].holds([key])

    def used(self, chains: Sequence[Sequence[bytes]]) -> None:
        for reporter, keys in zip(self._reporters, chains):
            if keys:
                reporter.uses(keys)

    def allocated(self, block_ids: Iterable[int]) -> None:
        """Drops the chunks whose last block the engine has just given to another use."""
        for block_id in self._chunks.keys() & block_ids:
            chunk = self._chunks.pop(block_id)
            if (block := self._cache.block_id(chunk.engine_key)) is not None:
                self._chunks[block] = chunk  # It was a hit, or the engine has a second copy.
            else:
                self._reporters[chunk.group].dropped([chunk.key])

    def clear(self) -> None:
        """Drops all chunks, once the engine's cache is empty."""
        self.allocated(list(self._chunks))

    def close(self) -> None:
        self._chunks.clear()
        for reporter in self._reporters:
            reporter.close()


class StaleKvTracker:
    """Remembers which of the engine's cached KV may come from other weights.

    vLLM keeps its prefix cache when weights change, and adds to it what other connectors load. A
    request that reuses such KV must not be stored, and `advice` is then logged. `_keys` has the
    engine keys of stale blocks, by block hash. `_under_way` has the requests with stale KV in
    blocks that get their hashes later, and the position of each one's first stale hash.
    """

    def __init__(
        self,
        cache: EngineCache,
        groups: Sequence[int],
        requests: Callable[[], Iterable[Request]],
        advice: Refused,
    ) -> None:
        self._cache, self._groups, self._requests, self._advice = cache, groups, requests, advice
        self._keys: dict[_Scope, dict[bytes, list[bytes]]] = {}
        self._adapters: dict[_Scope, dict[int, str]] = {}
        self._under_way: dict[str, tuple[Request, int]] = {}

    def mark(self, scope: _Scope = None) -> None:
        """Marks as stale all that the engine has cached, or has begun to load or compute."""
        keys = self._keys[scope] = {}
        for key in self._cache.engine_keys():
            keys.setdefault(get_offload_block_hash(key), []).append(key)
        for request in self._requests():
            if request.num_computed_tokens and scope in (None, _scope(request)):
                self._under_way[request.request_id] = request, 0

    def mark_request(self, request: Request, tokens: int) -> None:
        """Marks as stale all of a request's KV after its first `tokens`."""
        first = tokens // self._cache.tokens_per_hash
        _, before = self._under_way.get(request.request_id, (request, first))
        self._under_way[request.request_id] = request, min(first, before)

    def clear(self) -> None:
        """Forgets the marks, once the engine's cache is empty and no request holds KV."""
        self._keys.clear()
        self._under_way.clear()

    def admitted(self, request: Request, adapter: dict[int, str]) -> None:
        """Notes a request whose adapter is unknown: its KV is stale for any that is known later."""
        if request.lora_request and not adapter:
            self._adapters[_scope(request)] = {}

    def covers(self, tracked: TrackedRequest, adapter: dict[int, str]) -> bool:
        """Whether a request's hit in the engine's own cache is stale."""
        request, scope = tracked.request, _scope(tracked.request)
        # A tail may be copied from a block that was filled further, and so has a later hash.
        tokens = tracked.local_tokens + self._cache.tokens_per_block * bool(tracked.tail_tokens)
        if adapter and self._adapters.setdefault(scope, adapter) != adapter:
            self._adapters[scope] = adapter
            self.mark(scope)
        self._mark_freed(request)
        hit = request.block_hashes[: tokens // self._cache.tokens_per_hash]
        covered = any(
            hit[first] in each.block_hashes[first : first + 1]
            for each, first in self._under_way.values()
            if first < len(hit)
        )
        for keys in filter(None, map(self._keys.get, {None, scope})):
            self._forget_evicted(keys, keys.keys() & request.block_hashes)
            covered |= not keys.keys().isdisjoint(hit)
        if covered:
            log_miss(self._advice)
        return covered

    def _mark_freed(self, waiting: Request) -> None:
        """Marks by hash what finished requests have left, and what one that starts over has."""
        for request, first in list(self._under_way.values()):
            if not (request is waiting or request.is_finished()):
                continue
            del self._under_way[request.request_id]
            keys = self._keys.setdefault(_scope(request), {})
            for hash in request.block_hashes[first:]:
                keys[hash] = [make_offload_key(hash, group) for group in self._groups]
            if len(keys) > 2 * len(self._cache):  # At least half of them have been evicted.
                self._forget_evicted(keys, list(keys))

    def _forget_evicted(self, keys: dict[bytes, list[bytes]], hashes: Iterable[bytes]) -> None:
        for hash in hashes:
            if all(self._cache.block_id(key) is None for key in keys[hash]):
                del keys[hash]


def _scope(request: Request) -> _Scope:
    lora = request.lora_request
    return (lora.lora_name, lora.lora_path) if lora else None
