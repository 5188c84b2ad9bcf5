"""A block as an encrypted object of the shared tier.

A plain hash in a name would let whoever holds the store test guesses of a prompt, so each part of a
name is a keyed hash. Each key thus has names of its own, and a node never opens, or takes for
damaged, an object that it could not decrypt. Only the purge records are the same for all keys.
"""

import json
import struct
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tierd.core.blocks import Extent, Generation, NamespaceId, scopes
from tierd.index.purges import PurgeLog, every_size
from tierd.tiers.shared.objects import Naming, Objects, Outgoing, views

if TYPE_CHECKING:
    from tierd.runtime.cipher import Key

_MAGIC = b"tierd\0\1\1"  # The last two bytes say that it is encrypted, and the format's version.
_PARENT = struct.Struct("65p")  # The parent's key is encrypted with the block, as its last bytes.
_SEAL = struct.Struct("<8s32sH16s")  # It has the magic, the batch's salt, the position and the tag.
_TRAILER_BYTES = _PARENT.size + _SEAL.size


class EncryptedObjects(Objects):
    """The objects of one namespace, in one generation and under one key."""

    trailer_bytes = _TRAILER_BYTES

    def __init__(self, id: NamespaceId, generation: Generation, naming: "KeyedNaming") -> None:
        super().__init__(id, generation, naming)
        # A node without this key cannot find out the block sizes of a name that it purges. So the
        # generation of the name itself counts too.
        of_name = naming.log.generation(scopes(every_size(id))[1])
        self._key, self._label = naming.key, json.dumps([*id, *generation, of_name]).encode()

    def names(self, keys: Iterable[bytes]) -> list[str]:
        return [self.prefix + self._key.name(self._label + key, 20) for key in keys]

    def build(
        self, blocks: Sequence[Outgoing], arena: memoryview, room: memoryview
    ) -> list[list[memoryview]]:
        batch, size = self._key.new_batch("shared"), self.id.block_bytes + _TRAILER_BYTES
        built = []
        for position, (key, parent, block) in enumerate(blocks):
            rest = whole = room[position * size : (position + 1) * size]
            context = batch.encryptor(position, self._label + key)
            for part in (*views(arena, block), memoryview(_PARENT.pack(parent))):
                rest = rest[context.update_into(part, rest) :]
            context.finalize()
            rest[:] = _SEAL.pack(_MAGIC, batch.salt, position, context.tag)
            built.append([whole])
        return built

    def room_for(self, count: int) -> int:
        return count * (self.id.block_bytes + _TRAILER_BYTES)

    def parent(
        self, key: bytes, trailer: bytes | bytearray, memory: memoryview, block: Sequence[Extent]
    ) -> bytes | None:
        magic, salt, position, tag = _SEAL.unpack_from(trailer, _PARENT.size)
        parts = [*views(memory, block), parent := memoryview(bytearray(trailer[: _PARENT.size]))]
        batch = self._key.batch("shared", salt)
        intact = magic == _MAGIC and batch.decrypt(position, self._label + key, tag, parts)
        return _PARENT.unpack(parent)[0] if intact else None


class KeyedNaming(Naming):
    """The names of one key. Each starts with the key's id."""

    is_encrypted = True

    def __init__(self, key: "Key", log: PurgeLog) -> None:
        self.key, self.log = key, log

    def tenant_prefix(self, tenant: str, generation: int) -> str:
        return f"{self.key.id.hex()}-{self._hash(tenant)}-{generation:x}-"

    def namespace_part(self, id: NamespaceId) -> str:
        return self._hash(id)

    def objects(self, id: NamespaceId, generation: Generation) -> Objects:
        return EncryptedObjects(id, generation, self)

    def block_sizes(self, tenant: str, name: str, key: str, size: int) -> range:
        return range(max(1, size - _TRAILER_BYTES), size - _TRAILER_BYTES + 1)

    def _hash(self, what: object) -> str:
        return self.key.name(json.dumps(what).encode(), 10)
