"""Tracks what a router has been told about tierd's chunks, and makes the events that update it.

llm-d counts references, and drops a store whose parent it does not know. So a chunk is announced
once, on its best tier, and only while its parent is.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, KVCacheEvent

from tierd_client.vllm.events.metadata import ChunkMetadata

_ROOT = b""
_METADATA = 0  # This is the number of the metadata's namespace. The shards' follow it.


def location_bit(namespace: int, on_disk: bool) -> int:
    """Returns the bit that says that this namespace has a chunk in RAM, or on disk."""
    return 1 << 2 * namespace + on_disk


def location_bits(namespace: int) -> int:
    """Returns both of a namespace's bits."""
    return location_bit(namespace, False) | location_bit(namespace, True)


class _Announced(NamedTuple):
    """What the router was last told about a chunk."""

    medium: str
    metadata: ChunkMetadata


@dataclass(slots=True)
class _Chunk:
    """A chunk's location bits and metadata. `repeat` asks for it to be announced once more."""

    locations: int = 0
    metadata: ChunkMetadata | None = None
    announced: _Announced | None = None
    repeat: bool = False
    repeated_at: float = -math.inf


class AnnouncementTable:
    """Compares where each chunk is with what was announced. It is not thread-safe.

    Past `limit` it withdraws and forgets the chunks that were used longest ago. `is_partial` then
    says that tierd may have chunks which are not here.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self._in_ram, self._reachable = limit, 0, True
        self.is_partial = False
        self._chunks: OrderedDict[bytes, _Chunk] = OrderedDict()
        self._children: dict[bytes, set[bytes]] = {}
        self._changed: OrderedDict[bytes, None] = OrderedDict()
        self._unread: OrderedDict[bytes, None] = OrderedDict()
        self._forgotten: deque[_Announced] = deque()

    @property
    def has_news(self) -> bool:
        return bool(self._changed or self._forgotten)

    def replace(self, locations: dict[bytes, int], shards: int) -> None:
        """Replaces all locations with a snapshot. What has not changed causes no event."""
        self._in_ram = sum(location_bit(shard + 1, False) for shard in range(shards))
        self.is_partial = len(locations) >= self.limit
        self.update(list(self._chunks.keys() - locations.keys()), clear=-1)
        for key, bits in locations.items():
            self.update([key], add=bits, clear=-1)

    def update(self, keys: Iterable[bytes] | None, add: int = 0, clear: int = 0) -> None:
        """Sets and clears location bits of these keys, or of all keys if that is None."""
        for key in list(self._chunks) if keys is None else keys:
            if not (chunk := self._touch(key) if add else self._chunks.get(key)):
                continue
            before, chunk.locations = chunk.locations, chunk.locations & ~clear | add
            if before and not chunk.locations:
                self._forget(key)
            elif chunk.metadata:
                self._changed[key] = None
            elif chunk.locations & location_bits(_METADATA) and self._medium(chunk):
                self._unread[key] = None

    def set_reachable(self, reachable: bool) -> None:
        if reachable != self._reachable:
            self._reachable = reachable
            self._revisit_children(_ROOT)

    def used(self, key: bytes) -> bool:
        """Notes a use of the chunk, and returns whether its metadata is known and stored."""
        chunk = self._touch(key)
        return bool(chunk.metadata and chunk.locations & location_bits(_METADATA))

    def repeated_since(self, key: bytes, moment: float) -> bool:
        """Returns whether the chunk was described with `repeat` after this monotonic time."""
        chunk = self._chunks.get(key)
        return chunk is not None and chunk.repeated_at > moment

    def unlocated(self, keys: Iterable[bytes]) -> list[bytes]:
        """Returns the keys that may have been forgotten, which only a lookup would find again."""
        known = self._chunks if self.is_partial else {}
        return [key for key in keys if key in known and not self._medium(known[key])]

    def describe(self, key: bytes, metadata: ChunkMetadata, repeat: bool) -> None:
        """Sets a chunk's metadata. Use `repeat` if the engine holds the chunk.

        It is then announced again, since a router may have dropped the first event.
        """
        if chunk := self._chunks.get(key):
            self._unlink(key, chunk)
            chunk.metadata, chunk.repeat = metadata, repeat
            if repeat:
                chunk.repeated_at = time.monotonic()
            self._children.setdefault(metadata.parent, set()).add(key)
            self._changed[key] = None
            self._unread.pop(key, None)

    def take_unread(self, count: int) -> list[bytes]:
        """Returns stored chunks whose metadata has yet to be read from tierd."""
        return [self._unread.popitem(last=False)[0] for _ in range(min(count, len(self._unread)))]

    def router_forgot(self) -> None:
        self._forgotten.clear()
        for chunk in self._chunks.values():
            chunk.announced = None
        self._revisit_children(_ROOT)

    def take_events(self, chunks: int) -> Iterator[KVCacheEvent]:
        for _ in range(chunks):
            if self._forgotten:
                yield _removal(self._forgotten.popleft())
            elif self._changed:
                yield from self._settle(self._changed.popitem(last=False)[0])
            else:
                return

    def _settle(self, key: bytes) -> Iterator[KVCacheEvent]:
        """Yields the events that bring the router up to date on one chunk.

        The store on a new tier precedes the removal from the old, since a router forgets a hash
        that nobody holds, and needs tokens to learn it again.
        """
        chunk = self._chunks[key]
        assert chunk.metadata
        parent = self._chunks.get(chunk.metadata.parent)
        above = parent.announced if parent else None
        findable = self._reachable and (above or chunk.metadata.parent == _ROOT)
        medium, old = self._medium(chunk) if findable else None, chunk.announced
        if bool(medium) != bool(old):
            self._revisit_children(key)
        if old and chunk.repeat:
            yield _removal(old)
            old = None
        chunk.repeat = False
        if old and old.medium == medium:
            return
        chunk.announced = _Announced(medium, chunk.metadata) if medium else None
        if medium:
            yield chunk.metadata.stored(medium, above.metadata if above else None)
        if old:
            yield _removal(old)

    def _medium(self, chunk: _Chunk) -> str | None:
        if (
            not self._in_ram
            or (chunk.locations | chunk.locations >> 1) & self._in_ram != self._in_ram
        ):
            return None
        return str(MEDIUM_CPU if chunk.locations & self._in_ram == self._in_ram else MEDIUM_STORAGE)

    def _touch(self, key: bytes) -> _Chunk:
        if chunk := self._chunks.get(key):
            self._chunks.move_to_end(key)
            return chunk
        if len(self._chunks) >= self.limit:
            self._forget(next(iter(self._chunks)))
            self.is_partial = True
        return self._chunks.setdefault(key, _Chunk())

    def _forget(self, key: bytes) -> None:
        chunk = self._chunks.pop(key)
        self._changed.pop(key, None)
        self._unread.pop(key, None)
        self._unlink(key, chunk)
        if chunk.announced:
            self._forgotten.append(chunk.announced)
            self._revisit_children(key)

    def _unlink(self, key: bytes, chunk: _Chunk) -> None:
        if chunk.metadata:
            self._children[chunk.metadata.parent].remove(key)
            if not self._children[chunk.metadata.parent]:
                del self._children[chunk.metadata.parent]

    def _revisit_children(self, key: bytes) -> None:
        self._changed.update(dict.fromkeys(self._children.get(key, ())))


def _removal(announced: _Announced) -> BlockRemoved:
    return BlockRemoved(block_hashes=announced.metadata.hashes, medium=announced.medium)
