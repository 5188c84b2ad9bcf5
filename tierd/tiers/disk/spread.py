"""The free space of several drives, as one. A place here has its drive's number on top."""

from collections.abc import Iterable

from tierd.core.blocks import Extent
from tierd.tiers.disk.files import PLACE_BITS
from tierd.tiers.space import Space


class Spread:
    """Each request is met by one drive, and those that have room take turns."""

    def __init__(self, spaces: list[Space]) -> None:
        self.spaces = spaces
        self.usable = list(range(len(spaces)))  # the drives that may be asked
        self.capacity = sum(space.capacity for space in spaces)
        self.chunk = max((space.chunk for space in spaces), default=0)
        self._last = -1

    @property
    def free_bytes(self) -> int:
        return sum(self.spaces[number].free_bytes for number in self.usable)

    def shortfall(self, size: int) -> int:
        return min(self.spaces[number].shortfall(size) for number in self.usable)

    def fits_well(self, size: int) -> bool:
        return any(self.spaces[number].fits_well(size) for number in self.usable)

    def take(self, size: int) -> list[Extent]:
        def rank(number: int) -> tuple[int, bool, bool, int]:
            space = self.spaces[number]
            return space.shortfall(size), not space.fits_well(size), number <= self._last, number

        number = self._last = min(self.usable, key=rank)
        base = number << PLACE_BITS
        return [(base + start, length) for start, length in self.spaces[number].take(size)]

    def free(self, extents: Iterable[Extent]) -> None:
        for place, length in extents:
            number, start = divmod(place, 1 << PLACE_BITS)
            self.spaces[number].free(((start, length),))
