"""What a drive records about its blocks, as bytes."""

import json
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from tierd.core.blocks import Extent, Generation, Mask, NamespaceId
from tierd.v1 import wire

_HEAD = struct.Struct("<QQIBBB")
_HEADS = np.dtype("<u8,<u8,<u4,u1,u1,u1")
_EXTENT = struct.Struct("<QI")


def seal(data: bytes) -> bytes:
    return xxh3_64_digest(data) + data


def unseal(sealed: bytes) -> bytes:
    """Raises ValueError on damage."""
    if seal(sealed[8:]) != sealed:
        raise ValueError("wrong checksum")
    return sealed[8:]


class NamespaceRow(NamedTuple):
    salt: int
    id: NamespaceId
    model: str
    key_scheme: str
    born: int
    generation: Generation | None

    def encode(self) -> bytes:
        return seal(json.dumps([*self.id, *self[2:]], ensure_ascii=False).encode())

    @classmethod
    def decode(cls, salt: int, value: bytes) -> Self:
        """Raises ValueError on damage."""
        match json.loads(unseal(value)):
            case [
                str(tenant),
                str(name),
                int(size),
                str(model),
                str(scheme),
                int(born),
                (None | [int(), int()]) as pair,
            ]:
                if 0 < size <= wire.MAX_BLOCK_BYTES:
                    id, generation = (
                        NamespaceId(tenant, name, size),
                        Generation(*pair) if pair else None,
                    )
                    return cls(salt, id, model, scheme, born, generation)
        raise ValueError("not a namespace row")


class BlockRow(NamedTuple):
    place: int
    salt: int  # of its namespace
    checksum: int
    written: int  # seconds since the Unix epoch
    key: bytes
    parent: bytes
    owner: str
    split: list[Extent]  # empty if the block is in one piece

    def encode(self) -> bytes:
        owner = self.owner.encode()
        lengths = len(self.key), len(self.parent), len(owner)
        head = _HEAD.pack(self.salt, self.checksum, self.written, *lengths)
        split = [_EXTENT.pack(*extent) for extent in self.split]
        return b"".join((head, self.key, self.parent, owner, *split))


class BlockRows:
    """Many rows, decoded into columns: a row at a time would double the time of a restart.

    They have no checksum of their own. One that lies fails its block's, which covers the identity.
    """

    def __init__(self, places: NDArray[np.int64], values: Sequence[bytes | memoryview]) -> None:
        self.places = places
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        self._bytes = b"".join((*values, bytes(_HEAD.size)))
        self._end = np.cumsum(lengths)
        windows = np.lib.stride_tricks.sliding_window_view(
            np.frombuffer(self._bytes, np.uint8), _HEAD.size
        )
        heads = windows[self._end - lengths].view(_HEADS)[:, 0]
        self.salts, self.checksums, self.written, key, parent, owner = (
            heads[name] for name in _HEADS.names or ()
        )
        self._key = self._end - lengths + _HEAD.size  # where each part starts
        self._parent = self._key + key
        self._owner = self._parent + parent
        self._split = self._owner + owner
        self.sound: Mask = _is_key(key) & (_is_key(parent) | (parent == 0))
        self.sound &= (self._split <= self._end) & ((self._end - self._split) % _EXTENT.size == 0)

    def keys(self, rows: NDArray[np.int64]) -> list[bytes]:
        """This and the rest take the numbers of sound rows."""
        return self._cut(self._key[rows], self._parent[rows])

    def parents(self, rows: NDArray[np.int64]) -> list[bytes]:
        return self._cut(self._parent[rows], self._owner[rows])

    def owners(self, rows: NDArray[np.int64]) -> dict[str, list[int]]:
        """Each one's positions in `rows`."""
        positions: dict[bytes, list[int]] = {}
        for at, owner in enumerate(self._cut(self._owner[rows], self._split[rows])):
            positions.setdefault(owner, []).append(at)
        owners = {}
        for owner, own in positions.items():
            with suppress(UnicodeDecodeError):
                owners[owner.decode()] = own
        return owners

    def splits(self, rows: NDArray[np.int64]) -> dict[int, list[Extent]]:
        """By place."""
        rows = rows[self._split[rows] < self._end[rows]]
        parts = self._cut(self._split[rows], self._end[rows])
        return {
            place: list(_EXTENT.iter_unpack(part))
            for place, part in zip(self.places[rows].tolist(), parts)
        }

    def _cut(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[bytes]:
        data = self._bytes
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]


def _is_key(lengths: NDArray[np.uint8]) -> Mask:
    return (lengths >= wire.MIN_KEY_BYTES) & (lengths <= wire.MAX_KEY_BYTES)
