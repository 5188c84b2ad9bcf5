"""Free space in the arena or on disk, as extents that merge when they touch."""

from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from tierd.blocks import Extent, padded

_BINS = 64


class Room(Protocol):
    """What a tier asks of its free space."""

    capacity: int
    chunk: int

    @property
    def free_bytes(self) -> int: ...
    def shortfall(self, size: int) -> int: ...
    def fits_well(self, size: int) -> bool: ...
    def take(self, size: int) -> list[Extent]: ...
    def free(self, extents: Iterable[Extent]) -> None: ...


class Space:
    """Any request that fits in the free bytes succeeds, in several extents if need be."""

    def __init__(self, capacity: int, holes: Iterable[Extent]) -> None:
        self.capacity = capacity
        self.chunk = min(2 << 20, padded(capacity // 64))
        self.free_bytes = 0
        self._bins: list[dict[int, int]] = [{} for _ in range(_BINS)]  # by the length's bit count
        self._bin_bytes = [0] * _BINS
        self._length: dict[int, int] = {}  # by start
        self._start: dict[int, int] = {}  # by end
        self.free(holes)

    def shortfall(self, size: int) -> int:
        """How much must be freed before `size` bytes can be taken."""
        return max(0, size - self.free_bytes)

    def fits_well(self, size: int) -> bool:
        """Whether `size` bytes can be had in pieces of a chunk or more, or in at most two."""
        return sum(self._bin_bytes[min(size, self.chunk).bit_length() :]) >= size

    def take(self, size: int) -> list[Extent]:
        assert size <= self.free_bytes
        extents, top = [], self.capacity.bit_length()
        while size:
            # The smallest hole that is sure to do, or else the largest.
            sure = (2 * size - 1).bit_length()
            order = chain(range(sure, top + 1), range(sure - 1, 0, -1))
            start, length = next(self._bins[at] for at in order if self._bins[at]).popitem()
            self._forget(start, length)
            if length > size:
                self._remember(start + size, length - size)
                length = size
            extents.append((start, length))
            size -= length
        return extents

    def free(self, extents: Iterable[Extent]) -> None:
        for start, length in extents:
            end = start + length
            if after := self._length.get(end):
                self._forget(end, after)
                end += after
            if (before := self._start.get(start)) is not None:
                self._forget(before, start - before)
                start = before
            self._remember(start, end - start)

    def _remember(self, start: int, length: int) -> None:
        self._bins[length.bit_length()][start] = self._length[start] = length
        self._start[start + length] = start
        self._bin_bytes[length.bit_length()] += length
        self.free_bytes += length

    def _forget(self, start: int, length: int) -> None:
        self._bins[length.bit_length()].pop(start, None)
        del self._length[start], self._start[start + length]
        self._bin_bytes[length.bit_length()] -= length
        self.free_bytes -= length
