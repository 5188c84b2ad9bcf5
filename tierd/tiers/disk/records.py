"""The catalog's two kinds of row, and their bytes. Decoding raises ValueError on damage."""

import json
import struct
from typing import NamedTuple, Self

from tierd.blocks import Extent, Generation, NamespaceId
from tierd.v1 import wire

_HEAD = struct.Struct("<QQIBBB")
_EXTENT = struct.Struct("<QI")


class NamespaceRow(NamedTuple):
    salt: int
    id: NamespaceId
    model: str
    key_scheme: str
    born: int
    generation: Generation | None

    def encode(self) -> bytes:
        return json.dumps([*self.id, *self[2:]], ensure_ascii=False).encode()

    @classmethod
    def decode(cls, salt: int, value: bytes) -> Self:
        match json.loads(value):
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

    @classmethod
    def decode(cls, place: int, value: bytes) -> Self:
        try:
            salt, checksum, written, key_end, parent_end, end = _HEAD.unpack_from(value)
            key_end += _HEAD.size
            parent_end += key_end
            end += parent_end
            if len(value) < end:
                raise ValueError("a short block row")
            split = list(_EXTENT.iter_unpack(value[end:])) if len(value) > end else []
        except struct.error as error:
            raise ValueError(error) from None
        key, parent = value[_HEAD.size : key_end], value[key_end:parent_end]
        owner = value[parent_end:end].decode()
        return cls(place, salt, checksum, written, key, parent, owner, split)
