"""How the fleet index lies in Valkey.

Blocks are spread over 32 parts. Each part's keys share a hash tag, so a script may use them
together on a cluster, and a question about any number of blocks is at most 32 commands.

    tierd:{PART}:blocks      hash   field of a block -> flags, then a holder after another
                                    life -> the number of its last write to this part
    tierd:{PART}:leases      zset   life -> when its holders may be swept away
    tierd:{0}:node:LIFE      JSON   a NodeRecord, until the node's lease ends
    tierd:{0}:name:HASH             the latest life of a node, so that a restart retires the last
    tierd:{0}:heard:LIFE            how far that node has acted on the log of purges
    tierd:{0}:generations    hash   scope -> generation
    tierd:{0}:purges         zset   scope -> when its generation last rose

A life is a random number. A node takes a new one whenever it starts over, which disowns at one
stroke all that it said before.
"""

import json
from binascii import crc_hqx
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tierd.core.blocks import NamespaceId

PARTS = 32
FIELD = np.dtype([("namespace", "<u8"), ("key", "<u8")])
HOLDER = np.dtype([("life", "<u4"), ("pod", "<u4"), ("tier", "u1")])
CHANGE = np.dtype([("field", FIELD), ("holder", HOLDER), ("held", "u1")])
# Flags: more nodes, or more engines, hold the block than it lists.
CROWDED_STORED, CROWDED_GPU = 1, 2


def _tag(part: int) -> str:
    """One whose slot lies in the part's 32nd of a cluster's, so that shards get equal shares."""
    tags = (f"{part}.{attempt}" for attempt in count())
    return next(tag for tag in tags if crc_hqx(tag.encode(), 0) % 16384 * PARTS // 16384 == part)


_PREFIXES = [f"tierd:{{{_tag(part)}}}:" for part in range(PARTS)]


def name(what: str, part: int = 0) -> str:
    return _PREFIXES[part] + what


def fields(id: NamespaceId, keys: Sequence[bytes]) -> NDArray[Any]:
    """Keys may collide, which costs a miss. No choice of key reaches into another namespace."""
    found = np.empty(len(keys), FIELD)
    found["namespace"] = _namespace_hash(id)
    found["key"] = np.fromiter(map(xxh3_64_intdigest, keys), np.uint64, len(keys))
    return found


def by_part(fields: NDArray[Any]) -> dict[int, NDArray[np.intp]]:
    """The positions of each part's fields, in order."""
    parts = (fields["key"] % PARTS).astype(np.uint8)
    order, ends = np.argsort(parts, kind="stable"), np.bincount(parts).cumsum().tolist()
    spans = enumerate(zip([0, *ends], ends))
    return {part: order[start:end] for part, (start, end) in spans if start < end}


def pod_number(pod: str) -> int:
    return crc32(pod.encode())


@lru_cache(4096)
def _namespace_hash(id: NamespaceId) -> int:
    return int.from_bytes(sha256(json.dumps(id).encode()).digest()[:8])


class NodeRecord(NamedTuple):
    node: str
    address: str  # of gRPC
    peer_address: str  # empty if it serves no peers
    attached: dict[str, list[str]]  # pods, by tenant
    owners: list[str]  # the latest pods that stored or loaded blocks
    ram_seconds: float  # to load a byte
    disk_seconds: float

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, value: bytes) -> Self | None:
        """None for a damaged one. Fields that a later version adds are ignored."""
        try:
            given = json.loads(value)
            record = cls(*(given[field] for field in cls._fields))
            lists = [list(record[:3]), record.owners, *record.attached.values()]
            for texts in lists:
                "".join(list.copy(texts)).encode()  # raises unless it is a list of text
            return record if min(record.ram_seconds, record.disk_seconds) >= 0 else None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
