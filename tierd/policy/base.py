"""What a tier asks of an eviction policy. A policy does no I/O and never sees a key."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tierd.blocks import Handles


class Facts(NamedTuple):
    """Columns, indexed by handle, that the policy reads and the store keeps up to date."""

    parent: NDArray[Any]  # 0 for none; fixed while the block is on the tier
    size: NDArray[Any]
    holds: NDArray[Any]  # a block with holds stays


class Policy(Protocol):
    """Handles come head first, and without repeats."""

    def add(self, handles: Handles, stranded: bool) -> None:
        """The tier now has these. `stranded` ones lie past a block that it evicted."""

    def use(self, handles: Handles) -> None:
        """A request used these blocks of the tier."""

    def remove(self, handles: Handles) -> None:
        """These left the tier for a reason other than eviction."""

    def released(self, handles: Handles) -> None:
        """Holds on these ended. They may repeat, have other holds, or not be on the tier."""

    def evict(self, size: int, count: int) -> Handles | None:
        """Picks and forgets victims, leaves before trunks, until `size` bytes or `count` blocks.

        It does a bounded amount of work, so it may return too few. None means that every block
        is held.
        """
