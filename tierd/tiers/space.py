"""Free space in the arena or on disk, as extents that merge when they touch."""

from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from tierd.core.blocks import Extent, padded

_BINS = 64
_ZONE_BITS = 28


class _Table:
    """Numbers by place, with a dict for each zone: one large one would stall as it resizes."""

    def __init__(self) -> None:
        self.zones: dict[int, dict[int, int]] = {}  # none is empty

    def put(self, place: int, number: int) -> None:
        self.zones.setdefault(place >> _ZONE_BITS, {})[place] = number

    def pop(self, place: int) -> int | None:
        if not (zone := self.zones.get(place >> _ZONE_BITS)):
            return None
        number = zone.pop(place, None)
        if not zone:
            del self.zones[place >> _ZONE_BITS]
        return number

    def last(self) -> Extent:
        """It goes through `popitem`, which does not walk past removed items again and again."""
        number, zone = self.zones.popitem()
        place, value = zone.popitem()
        self.zones[number], zone[place] = zone, value
        return place, value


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
        self._bins = [_Table() for _ in range(_BINS)]  # lengths by start, by their bit count
        self._bin_bytes = [0] * _BINS
        self._after = _Table()  # a hole's length, by its start
        self._before = _Table()  # and by its end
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
            start, length = next(self._bins[at] for at in order if self._bins[at].zones).last()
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
            if after := self._after.pop(end):
                self._forget(end, after)
                end += after
            if before := self._before.pop(start):
                start -= before
                self._forget(start, before)
            self._remember(start, end - start)

    def _remember(self, start: int, length: int) -> None:
        self._bins[length.bit_length()].put(start, length)
        self._after.put(start, length)
        self._before.put(start + length, length)
        self._bin_bytes[length.bit_length()] += length
        self.free_bytes += length

    def _forget(self, start: int, length: int) -> None:
        self._bins[length.bit_length()].pop(start)
        self._after.pop(start)
        self._before.pop(start + length)
        self._bin_bytes[length.bit_length()] -= length
        self.free_bytes -= length
