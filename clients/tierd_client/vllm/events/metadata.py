"""Chunk metadata: what a KV event says about a chunk, which its key does not give away.

It is stored in tierd under the chunk's key, so that this engine after a restart, and its neighbours
on the node, can announce a chunk that they have never seen.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from vllm.distributed.kv_events import BlockStored
from vllm.v1.request import Request

from tierd_client.adapter.groups import shard_name
from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.vllm.compat import EngineCache, event_hash
from tierd_client.vllm.model import GroupShape

_PAGE = 4096
_LENGTH_BYTES = 4


class ChunkMetadata(NamedTuple):
    """One chunk's metadata. It is stored as a msgpack array, so the fields' order is fixed.

    `parent` is tierd's key of the chunk before, or empty. `hashes` has vLLM's hash of each block.
    The last three fields are set only with `keep_tokens`: `tokens` has 4 bytes for each, and
    `extra_keys` includes the salt.
    """

    parent: bytes
    hashes: list[int | bytes]
    block_size: int
    tokens: bytes = b""
    extra_keys: list[tuple[Any, ...] | None] | None = None
    lora_name: str | None = None

    def stored(self, medium: str, parent: "ChunkMetadata | None") -> BlockStored:
        return BlockStored(
            block_hashes=self.hashes,
            parent_block_hash=parent.hashes[-1] if parent else None,
            token_ids=array("I", self.tokens).tolist(),
            block_size=self.block_size,
            lora_id=None,
            medium=medium,
            lora_name=self.lora_name,
            extra_keys=self.extra_keys,
        )


class ChunkDescriber(NamedTuple):
    """Makes the metadata of a request's chunks in one KV group."""

    cache: EngineCache
    shape: GroupShape
    blocks_per_chunk: int
    keep_tokens: bool

    def describe(self, request: Request, chain: Sequence[bytes], at: int) -> ChunkMetadata:
        shape, parent = self.shape, chain[at - 1] if at else b""
        step, size = shape.hashes // self.blocks_per_chunk, shape.tokens // self.blocks_per_chunk
        ends = request.block_hashes[at * shape.hashes + step - 1 : (at + 1) * shape.hashes : step]
        hashes = list(map(event_hash, ends))
        if not self.keep_tokens or request.prompt_embeds is not None:
            return ChunkMetadata(parent, hashes, size)
        start, stop = at * shape.tokens, (at + 1) * shape.tokens
        extra = self.cache.event_extra_keys(request, range(start, stop, size), size)
        tokens = array("I", request.all_token_ids[start:stop]).tobytes()
        lora = request.lora_request.name if request.lora_request else None
        return ChunkMetadata(parent, hashes, size, tokens, extra, lora)


class MetadataStore:
    """Reads and writes metadata in a namespace of its own.

    That is named like a KV group, so that a router's purge of the model removes it too.
    """

    def __init__(self, monitor: HealthMonitor, model_id: str, describer: ChunkDescriber) -> None:
        group, tokens = "notes.tokens" if describer.keep_tokens else "notes", describer.shape.tokens
        self._describer, self._size = describer, (1 + (4 * tokens + _PAGE // 2) // _PAGE) * _PAGE
        name, scheme = shard_name(model_id, group, 0, 0, 1), describer.shape.key_scheme
        self.blocks = monitor.client.namespace(
            name, self._size, model=monitor.model, key_scheme=scheme
        )

    def write(self, by_key: Mapping[bytes, ChunkMetadata]) -> None:
        blocks = {}
        for key, metadata in by_key.items():
            data = msgspec.msgpack.encode(metadata)
            if _LENGTH_BYTES + len(data) <= self._size:  # Only a very long salt does not fit.
                blocks[key] = (len(data).to_bytes(_LENGTH_BYTES) + data).ljust(self._size, b"\0")
        if blocks:
            self.blocks.put(blocks, b"".join(blocks.values()), by_key[next(iter(blocks))].parent)

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, ChunkMetadata]]:
        out = bytearray(len(keys) * self._size)
        while keys:
            count = self.blocks.get(keys, out)
            for key, start in zip(keys[:count], range(0, len(out), self._size)):
                body = start + _LENGTH_BYTES
                data = out[body : body + int.from_bytes(out[start:body])]
                with suppress(msgspec.DecodeError):  # Another release may use another format.
                    if self._fits(metadata := msgspec.msgpack.decode(data, type=ChunkMetadata)):
                        yield key, metadata
            keys = keys[count + 1 :]

    def _fits(self, metadata: ChunkMetadata) -> bool:
        whole = len(metadata.tokens) in (0, 4 * self._describer.shape.tokens)
        return whole and len(metadata.hashes) == self._describer.blocks_per_chunk
