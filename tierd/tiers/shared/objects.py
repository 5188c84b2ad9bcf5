"""A block as an object of the shared tier: its name, and the trailer that follows its bytes.

The trailer comes last so that the bytes can be read straight into the arena. It has a fixed part,
which the reader checks, and a line of JSON that tells a person whose block this is.
`encrypted.py` has the form that a node with a key writes.
"""

import json
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tierd.core.blocks import (
    Extent,
    Generation,
    NamespaceId,
    checksum,
    namespace_seed,
    scopes,
    tenant_scope,
)

_MAGIC = b"tierd\0\0\1"  # The last byte is the format's version.
_TRAILER = struct.Struct("<8sQ65p")  # It has the magic, the checksum and the parent's key.
TRAILER_BYTES = _TRAILER.size


class Outgoing(NamedTuple):
    """A block to upload."""

    key: bytes
    parent: bytes
    block: list[Extent]


class Naming:
    """One set of names in the store. These are the names of clear text, and each key has others."""

    is_encrypted = False

    def tenant_prefix(self, tenant: str, generation: int) -> str:
        return f"{tenant_scope(tenant)}-{generation:x}-"

    def namespace_part(self, id: NamespaceId) -> str:
        return scopes(id)[1]

    def objects(self, id: NamespaceId, generation: Generation) -> "Objects":
        return Objects(id, generation, self)

    def block_sizes(self, tenant: str, name: str, key: str, size: int) -> range:
        """The block sizes that could give an object this size, if its namespace has this name.

        There are several because the trailer spells the block size, in 1 to 9 digits.
        """
        most = size - TRAILER_BYTES - len(_about(NamespaceId(tenant, name, 1), key))
        return range(most, max(0, most - 9), -1)


CLEAR_NAMES = Naming()


class Objects:
    """Names, builds and checks the objects of one namespace, in one generation."""

    trailer_bytes = TRAILER_BYTES  # A reader needs this much of what follows the block's bytes.

    def __init__(
        self, id: NamespaceId, generation: Generation, naming: Naming = CLEAR_NAMES
    ) -> None:
        self.id = id
        self.prefix = naming.tenant_prefix(id.tenant, generation.tenant)
        self.prefix += f"{naming.namespace_part(id)}-{generation.namespace:x}-"
        self._seed = namespace_seed(id, sum(generation))

    def names(self, keys: Iterable[bytes]) -> list[str]:
        return [self.prefix + key.hex() for key in keys]

    def room_for(self, count: int) -> int:
        """The bytes that `build` needs in `room`."""
        return 0

    def build(
        self, blocks: Sequence[Outgoing], arena: memoryview, room: memoryview
    ) -> list[list[memoryview]]:
        """Returns each block's object, which may lie in the arena or in `room`. It blocks."""
        return [self.buffers(*each, arena) for each in blocks]

    def buffers(
        self, key: bytes, parent: bytes, block: list[Extent], arena: memoryview
    ) -> list[memoryview]:
        """Returns the whole object: the block's bytes in the arena, and then the trailer."""
        fixed = _TRAILER.pack(_MAGIC, checksum(self._seed, key, arena, block), parent)
        return [*views(arena, block), memoryview(fixed + _about(self.id, key.hex()))]

    def parent(
        self, key: bytes, trailer: bytes | bytearray, memory: memoryview, block: Sequence[Extent]
    ) -> bytes | None:
        """Checks a block, and returns its parent's key, which may be empty, or None on damage."""
        magic, expected, parent = _TRAILER.unpack(trailer)
        intact = magic == _MAGIC and checksum(self._seed, key, memory, block) == expected
        return parent if intact else None


def _about(id: NamespaceId, key: str) -> bytes:
    return json.dumps(id._asdict() | {"key": key}).encode() + b"\n"


def views(arena: memoryview, block: Iterable[Extent]) -> list[memoryview]:
    return [arena[start : start + length] for start, length in block]
