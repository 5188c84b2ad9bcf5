"""The latest purges. Every drive keeps a copy, so one that was away can learn what it missed."""

import json
import struct
from collections.abc import Iterable
from typing import Self

from xxhash import xxh3_64_intdigest

from tierd.core.blocks import NamespaceId, microseconds
from tierd.tiers.disk.records import seal, unseal

MAX_PURGES = 4096
_ENTRY = struct.Struct("<QQ")
_FORGOTTEN = 0  # the scope whose time is that of the latest purge that no longer fits


class Purges:
    def __init__(self, entries: Iterable[tuple[int, int]] = ()) -> None:
        """An entry is a scope, which is the hash of a tenant or a namespace, and a time."""
        self.latest = 0
        self._times: dict[int, int] = {}  # oldest first
        self._forgotten = 0
        for scope, time in sorted(entries, key=lambda entry: entry[1]):
            self._note(scope, time)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """A damaged copy knows of no purge."""
        try:
            return cls(_ENTRY.iter_unpack(unseal(data)))
        except (ValueError, struct.error):
            return cls()

    def encode(self) -> bytes:
        return seal(b"".join(_ENTRY.pack(*entry) for entry in self.entries()))

    def entries(self) -> list[tuple[int, int]]:
        return [(_FORGOTTEN, self._forgotten), *self._times.items()]

    def add(self, purged: str | NamespaceId) -> None:
        self._note(_scope(purged), max(microseconds(), self.latest + 1))

    def missed(self, copy: "Purges", id: NamespaceId) -> bool:
        """Whether the namespace was purged, or may have been, without `copy` hearing of it."""
        return self._forgotten > copy.latest or any(
            self._times.get(scope, 0) > copy._times.get(scope, copy._forgotten)
            for scope in (_scope(id.tenant), _scope(id))
        )

    def _note(self, scope: int, time: int) -> None:
        self.latest = time
        if scope == _FORGOTTEN:
            self._forgotten = time
            return
        self._times.pop(scope, None)
        self._times[scope] = time
        if len(self._times) > MAX_PURGES:
            self._forgotten = max(self._forgotten, self._times.pop(next(iter(self._times))))


def _scope(purged: str | NamespaceId) -> int:
    return xxh3_64_intdigest(json.dumps(purged).encode()) | 1
