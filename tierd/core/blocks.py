"""The words that every layer shares."""

import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE = 4096
ONE = np.int32(1)  # For `np.add.at` on a column of counts, which is slow with any other type.
_FEW = 64  # numbers, for which a set is quicker than NumPy

# Blocks travel through the daemon in batches, as arrays of index handles. Handle 0 is no block.
Handles = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Hashes of blocks' identities. They outlive a handle, but not the process, and may collide.
Fingerprints = NDArray[np.int64]

# (offset, length) in bytes. A plain tuple, because a batch can make thousands.
Extent = tuple[int, int]


class Tier(IntEnum):
    """Numbered as in the API."""

    NONE = 0
    GPU = 1
    RAM = 2
    DISK = 3
    PEER = 4
    SHARED = 5

    @property
    def label(self) -> str:
        return self.name.lower()


class NamespaceId(NamedTuple):
    tenant: str
    name: str
    block_bytes: int


MAX_GENERATION = 1 << 53  # the fleet index counts in doubles
MAX_SCOPES = 32_768  # purged tenants and namespaces whose generations are remembered


class Generation(NamedTuple):
    """When a tenant and a namespace were last purged, in microseconds since 1970, or 0."""

    tenant: int
    namespace: int


def integers(numbers: Iterable[int], count: int) -> NDArray[np.int64]:
    """An array of Python's integers, in less than half the time that `np.array` takes."""
    array = np.empty(count, np.int64)
    struct.pack_into(f"{count}q", array.data, 0, *numbers)
    return array


def fingerprints(id: NamespaceId, keys: Sequence[bytes]) -> Fingerprints:
    return integers(map(hash, keys), len(keys)) ^ hash(id)


def microseconds() -> int:
    """Since the Unix epoch: the clock of generations and stamps, which nodes compare."""
    return time.time_ns() // 1000


def padded(size: int) -> int:
    """The room that `size` bytes take in RAM or on disk."""
    return -(-size // PAGE) * PAGE


def leading(mask: Mask | NDArray[np.uint8]) -> int:
    """The length of the leading run that is not False or 0."""
    first = mask.tobytes().find(0)
    return len(mask) if first < 0 else first


def every(mask: Mask | NDArray[np.uint8]) -> bool:
    """Like `mask.all()`, whose fixed cost is ten times as high. So is that of `mask.any()`."""
    return 0 not in mask.tobytes()


def some(mask: Mask) -> bool:
    return 1 in mask.tobytes()


def distinct(handles: Handles) -> Mask:
    """Marks the first appearance of each handle."""
    first = np.zeros(len(handles), bool)
    first[np.unique(handles, return_index=True)[1] if _repeats(handles) else slice(None)] = True
    return first


def without_repeats(handles: Handles) -> Handles:
    """In order of first appearance. With no repeats it is the same array, not a copy."""
    return handles[distinct(handles)] if _repeats(handles) else handles


def _repeats(handles: Handles) -> bool:
    if len(handles) <= _FEW:
        return len(set(handles.tolist())) < len(handles)
    ordered = np.sort(handles)
    return some(ordered[1:] == ordered[:-1])


def unique(numbers: NDArray[Any]) -> NDArray[Any]:
    """Sorted, without repeats. `np.unique` hashes, which takes ten times as long at these sizes."""
    ordered = np.sort(numbers)
    if every(differs := ordered[1:] != ordered[:-1]):
        return ordered
    return np.concatenate((ordered[:1], ordered[1:][differs]))


def runs(joined: Mask) -> list[tuple[int, int]]:
    """Cuts len(joined) + 1 items into (start, stop) runs; joined[i] ties item i to the next."""
    if every(joined):
        return [(0, len(joined) + 1)]
    cuts = [at + 1 for at in (~joined).nonzero()[0].tolist()]
    return list(zip([0, *cuts], [*cuts, len(joined) + 1]))


def pair(left: Iterable[Extent], right: Iterable[Extent]) -> Iterator[tuple[int, int, int]]:
    """Lines up two extent lists of equal total length: (left offset, right offset, length)."""
    others = iter(right)
    other = other_length = 0
    for offset, length in left:
        while length:
            if not other_length:
                other, other_length = next(others)
            step = min(length, other_length)
            yield offset, other, step
            offset, length = offset + step, length - step
            other, other_length = other + step, other_length - step
