"""What a router has been told about tierd's chunks, and the events that bring it up to date.

llm-d counts references, and drops a store whose parent it does not know. So a chunk is announced
once, on its best tier, and only while its parent is.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, KVCacheEvent

from tierd_client.vllm.events.metadata import Note

_ROOT = b""


def place(namespace: int, on_disk: bool) -> int:
    """A bit. Namespace 0 is that of the notes, and the rest are the shards."""
    return 1 << 2 * namespace + on_disk


_NOTED = place(0, False) | place(0, True)


class _Told(NamedTuple):
    medium: str
    note: Note


@dataclass(slots=True)
class _Chunk:
    places: int = 0
    note: Note | None = None
    told: _Told | None = None
    repeat: bool = False


class Ledger:
    """Not thread-safe. Past `limit` it withdraws and forgets the chunks used longest ago."""

    def __init__(self, limit: int) -> None:
        self.limit, self._in_ram, self._reachable = limit, 0, True
        self.is_partial = False  # tierd may have chunks that this has forgotten
        self._chunks: OrderedDict[bytes, _Chunk] = OrderedDict()
        self._children: dict[bytes, set[bytes]] = {}
        self._changed: OrderedDict[bytes, None] = OrderedDict()
        self._unread: OrderedDict[bytes, None] = OrderedDict()
        self._forgotten: deque[_Told] = deque()

    @property
    def has_news(self) -> bool:
        return bool(self._changed or self._forgotten)

    def replace(self, places: dict[bytes, int], shards: int) -> None:
        """With a snapshot. What has not changed causes no event."""
        self._in_ram = sum(place(shard + 1, False) for shard in range(shards))
        self.is_partial = len(places) >= self.limit
        self.update(list(self._chunks.keys() - places.keys()), clear=-1)
        for key, bits in places.items():
            self.update([key], add=bits, clear=-1)

    def update(self, keys: Iterable[bytes] | None, add: int = 0, clear: int = 0) -> None:
        """None means all of them."""
        for key in list(self._chunks) if keys is None else keys:
            if not (chunk := self._touch(key) if add else self._chunks.get(key)):
                continue
            before, chunk.places = chunk.places, chunk.places & ~clear | add
            if before and not chunk.places:
                self._forget(key)
            elif chunk.note:
                self._changed[key] = None
            elif chunk.places & _NOTED and self._medium(chunk):
                self._unread[key] = None

    def set_reachable(self, reachable: bool) -> None:
        if reachable != self._reachable:
            self._reachable = reachable
            self._revisit_children(_ROOT)

    def used(self, key: bytes) -> bool:
        """Says whether its note is known and stored."""
        chunk = self._touch(key)
        return bool(chunk.note and chunk.places & _NOTED)

    def unplaced(self, keys: Iterable[bytes]) -> list[bytes]:
        """Those of which no event will tell, if tierd has had them all along."""
        known = self._chunks if self.is_partial else {}
        return [key for key in keys if key in known and not self._medium(known[key])]

    def describe(self, key: bytes, note: Note, repeat: bool) -> None:
        """`repeat` it while the engine holds it: a router may have dropped the first telling."""
        if chunk := self._chunks.get(key):
            self._unlink(key, chunk)
            chunk.note, chunk.repeat = note, repeat
            self._children.setdefault(note.parent, set()).add(key)
            self._changed[key] = None
            self._unread.pop(key, None)

    def take_unread(self, count: int) -> list[bytes]:
        """Stored chunks that only their stored note can describe."""
        return [self._unread.popitem(last=False)[0] for _ in range(min(count, len(self._unread)))]

    def router_forgot(self) -> None:
        self._forgotten.clear()
        for chunk in self._chunks.values():
            chunk.told = None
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
        chunk = self._chunks[key]
        assert chunk.note
        parent = self._chunks.get(chunk.note.parent)
        above = parent.told if parent else None
        findable = self._reachable and (above or chunk.note.parent == _ROOT)
        medium, old = self._medium(chunk) if findable else None, chunk.told
        if bool(medium) != bool(old):
            self._revisit_children(key)
        if old and chunk.repeat:
            yield _removal(old)
            old = None
        chunk.repeat = False
        if old and old.medium == medium:
            return
        chunk.told = _Told(medium, chunk.note) if medium else None
        if medium:  # first: a router forgets a hash that nobody holds, and needs tokens to learn it
            yield chunk.note.stored(medium, above.note if above else None)
        if old:
            yield _removal(old)

    def _medium(self, chunk: _Chunk) -> str | None:
        if not self._in_ram or (chunk.places | chunk.places >> 1) & self._in_ram != self._in_ram:
            return None
        return str(MEDIUM_CPU if chunk.places & self._in_ram == self._in_ram else MEDIUM_STORAGE)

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
        if chunk.told:
            self._forgotten.append(chunk.told)
            self._revisit_children(key)

    def _unlink(self, key: bytes, chunk: _Chunk) -> None:
        if chunk.note:
            self._children[chunk.note.parent].remove(key)
            if not self._children[chunk.note.parent]:
                del self._children[chunk.note.parent]

    def _revisit_children(self, key: bytes) -> None:
        self._changed.update(dict.fromkeys(self._children.get(key, ())))


def _removal(told: _Told) -> BlockRemoved:
    return BlockRemoved(block_hashes=told.note.hashes, medium=told.medium)
