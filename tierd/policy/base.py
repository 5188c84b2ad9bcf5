"""What a tier asks of an eviction policy. A policy does no I/O and never sees a key."""

from typing import Any, Protocol

from numpy.typing import DTypeLike, NDArray

from tierd.blocks import Handles
from tierd.columns import column


class Facts:
    """Columns, indexed by handle, that the store keeps up to date and a tier's policies read.

    A tier has a policy for each tenant, made as `Policy(facts, number)`.
    """

    def __init__(
        self, parent: NDArray[Any], size: NDArray[Any], holds: NDArray[Any], policies: int = 1
    ) -> None:
        self.parent = parent  # 0 for none; fixed while the block is on the tier
        self.size = size
        self.holds = holds  # a block with holds stays
        self.policies = policies
        self._columns: dict[str, NDArray[Any]] = {}

    def column(self, name: str, dtype: DTypeLike, spare: int = 0) -> NDArray[Any]:
        """A column that the tier's policies share, since a block has only one tenant.

        Past the handles it has `spare` rows for each policy.
        """
        if name not in self._columns:
            self._columns[name] = column(dtype, len(self.parent) + spare * self.policies)
        return self._columns[name]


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
