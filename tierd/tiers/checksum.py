"""A block's checksum covers its identity too, so stale metadata can only cause a miss."""

import json
from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_intdigest

from tierd.core.blocks import Extent, NamespaceId


def namespace_seed(id: NamespaceId, salt: int) -> int:
    return xxh3_64_intdigest(json.dumps(id).encode(), salt)


def checksum(seed: int, key: bytes, memory: memoryview, extents: Iterable[Extent]) -> int:
    state = xxh3_64(key, seed)
    for start, length in extents:
        state.update(memory[start : start + length])
    return state.intdigest()
