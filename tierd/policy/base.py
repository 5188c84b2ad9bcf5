"""What a tier asks of an eviction policy. A policy does no I/O and never sees a key."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from numpy.typing import DTypeLike, NDArray

from tierd.core.blocks import Fingerprints, Handles
from tierd.core.columns import column

T = TypeVar("T")


class Facts:
    """Columns, indexed by handle, that the store keeps up to date and a tier's policies read.

    A tier has a policy for each tenant, made as `Policy(facts, number)`.
    """

    def __init__(
        self,
        parent: NDArray[Any],
        size: NDArray[Any],
        holds: NDArray[Any],
        policies: int = 1,
        fingerprint: Fingerprints | None = None,
    ) -> None:
        self.parent = parent  # 0 for none; fixed while the block is on the tier
        self.size = size
        self.holds = holds  # a block with holds stays
        self.policies = policies
        self._fingerprint = fingerprint
        self._columns: dict[str, NDArray[Any]] = {}
        self._shared: dict[object, object] = {}

    def fingerprints(self, handles: Handles) -> Fingerprints:
        """What a block is known by if it returns. Where no handle is reused, that will do."""
        return handles if self._fingerprint is None else self._fingerprint[handles]

    def shared(self, make: Callable[[], T]) -> T:
        """The one of its kind among the tier's policies."""
        if make not in self._shared:
            self._shared[make] = make()
        return cast(T, self._shared[make])

    def column(self, name: str, dtype: DTypeLike, spare: int = 0) -> NDArray[Any]:
        """A column that the tier's policies share, since a block has only one tenant.

        Past the handles it has `spare` rows for each policy.
        """
        if name not in self._columns:
            self._columns[name] = column(dtype, len(self.parent) + spare * self.policies)
        return self._columns[name]


class Use:
    """One request's use of one chain, which may take several calls."""

    def __init__(self) -> None:
        self.storing = False  # a put of its own is making room
        self.notes: Any = None  # the policy's


class Policy(Protocol):
    """Handles come head first, and without repeats."""

    def learn(self, use: Use, handles: Handles) -> None:
        """The use goes on to these blocks, which the tier has or is about to get."""

    def chance(self, handles: Handles) -> float:
        """How likely the chain that holds these just-added blocks is to be used again."""

    def add(self, handles: Handles, stranded: bool) -> None:
        """The tier now has these. `stranded` ones lie past a block that it evicted."""

    def use(self, handles: Handles) -> None:
        """A call touched these blocks of the tier."""

    def remove(self, handles: Handles) -> None:
        """These left the tier for a reason other than eviction."""

    def released(self, handles: Handles) -> None:
        """Holds on these ended. They may repeat, have other holds, or not be on the tier."""

    def evict(self, size: int, count: int) -> Handles | None:
        """Picks and forgets victims, leaves before trunks, until `size` bytes or `count` blocks.

        It does a bounded amount of work, so it may return too few. None means that every block
        is held.
        """
