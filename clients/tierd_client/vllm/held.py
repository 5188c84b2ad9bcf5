"""Follows the engine's own prefix cache, and reports it to the daemon as the `gpu` tier."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vllm.v1.kv_offload.base import make_offload_key
from vllm.v1.request import Request

from tierd_client.groups import Group
from tierd_client.reporter import Reporter
from tierd_client.vllm.model import Shape


class _Chunk(NamedTuple):
    group: int
    key: bytes
    engine_key: bytes


class Held:
    """A chunk counts as held while its last block is, since the engine evicts tails first."""

    def __init__(self, pool: Any) -> None:
        self._cached = pool.cached_block_hash_to_block
        self._reporters: list[Reporter] = []
        self._chunks: dict[int, _Chunk] = {}  # by block id

    def start_over(self, groups: Sequence[Group]) -> None:
        self.close()
        self._reporters = [Reporter(group.shards[0], group.shards[1:]) for group in groups]

    def leading_chunks(self, request: Request, shape: Shape) -> int:
        ends = request.block_hashes[shape.hashes - 1 :: shape.hashes]
        held = (self._block(make_offload_key(end, shape.id)) for end in ends)
        return next((at for at, block in enumerate(held) if not block), len(ends))

    def add(self, group: int, key: bytes, engine_key: bytes) -> None:
        chunk = _Chunk(group, key, engine_key)
        if (block := self._block(engine_key)) and self._chunks.get(block.block_id) != chunk:
            self._chunks[block.block_id] = chunk
            self._reporters[group].holds([key])

    def used(self, group: int, keys: Sequence[bytes]) -> None:
        self._reporters[group].uses(keys)

    def allocated(self, block_ids: Iterable[int]) -> None:
        for block_id in self._chunks.keys() & block_ids:
            chunk = self._chunks.pop(block_id)
            if block := self._block(chunk.engine_key):  # a hit, or the engine has a second copy
                self._chunks[block.block_id] = chunk
            else:
                self._reporters[chunk.group].dropped([chunk.key])

    def notice_reset(self) -> None:
        """vLLM can empty its cache without a word to the connector."""
        if not len(self._cached):
            self.allocated(list(self._chunks))

    def close(self) -> None:
        self._chunks.clear()
        for reporter in self._reporters:
            reporter.close()

    def _block(self, engine_key: bytes) -> Any:
        return self._cached.get_one_block(engine_key)
