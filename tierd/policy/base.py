"""The contract between a tier and its eviction policy.

A policy does no I/O and never sees a key: it knows each block by its integer handle. Blocks form
trees. A leaf is a block with no child on the tier, and a trunk is a block with one or more.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tierd.core.blocks import Fingerprints, Handles, Mask
from tierd.core.columns import column

T = TypeVar("T")
Learned = Mapping[str, NDArray[Any]]  # What a policy keeps across a restart, as named arrays.
Marks = NDArray[np.int64]  # A policy's own note about each block. 0 says that it knows nothing.


class Above(NamedTuple):
    """What a lower tier's policies may know about RAM. `released` tells when it drops a block."""

    here: Mask
    holds: NDArray[Any]  # A pin is a hold.


class Facts:
    """What a tier's policies may know about its blocks, as columns indexed by handle.

    The store keeps the columns up to date, and the policies read them. A tier has one policy for
    each tenant, made as `Policy(facts, number)`, where the numbers count from 0.
    """

    def __init__(
        self,
        parent: NDArray[Any],
        size: NDArray[Any],
        holds: NDArray[Any],
        policies: int = 1,
        fingerprints: Callable[[Handles], Fingerprints] = lambda handles: handles,
        new_cleared_column: Callable[[DTypeLike], NDArray[Any]] | None = None,
    ) -> None:
        self.parent = parent  # It is 0 for none, and stays the same while a block is on the tier.
        self.size = size
        self.holds = holds  # A block with holds must not be evicted.
        self.above: Above | None = None  # Only a lower tier has this.
        self.policies = policies  # The tier never has more than this many.
        # This gives numbers that identify blocks after their eviction, and after a restart. A
        # replay never reuses a handle, so there the handles themselves serve.
        self.fingerprints = fingerprints
        self._new_cleared_column = new_cleared_column or partial(column, length=len(parent))
        self._columns: dict[str, NDArray[Any]] = {}
        self._shared: dict[object, object] = {}

    def shared(self, make: Callable[[], T]) -> T:
        """Calls `make` once for the tier, and gives all of its policies that same object."""
        if make not in self._shared:
            self._shared[make] = make()
        return cast(T, self._shared[make])

    def column(self, name: str, dtype: DTypeLike, spare: int = 0) -> NDArray[Any]:
        """A column that the tier's policies share, since a block has only one tenant.

        After the rows of the handles, it has `spare` extra rows for each policy.
        """
        if name not in self._columns:
            self._columns[name] = column(dtype, len(self.parent) + spare * self.policies)
        return self._columns[name]

    def cleared_column(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        """Like `column`, but a row goes back to 0 before its handle stands for another block."""
        if name not in self._columns:
            self._columns[name] = self._new_cleared_column(dtype)
        return self._columns[name]


@dataclass(eq=False)
class Use:
    """One request's use of one chain, which may take several calls."""

    storing: bool = False  # It is true while this request's put is evicting to make room.
    # Each tier's policy may keep anything here between the calls.
    states: "dict[Policy, Any]" = field(default_factory=dict)


class Policy(Protocol):
    """Follows one tenant's blocks on one tier, and picks which of them to evict.

    Handles come in the order of their chain, head first, and without repeats. Only RAM's policy is
    asked for a `chance`, and for `marks`.
    """

    def learn(self, use: Use, handles: Handles) -> None:
        """Reports the next blocks of a use. Those that the tier lacks may come later, or never."""

    def chance(self, handles: Handles) -> float:
        """How likely the chain that holds these just-added blocks is to be used again."""

    def add(self, handles: Handles, stranded: bool) -> None:
        """Reports new blocks of one size. They are `stranded` if an earlier one was evicted.

        A lower tier adds what it recovers before any use is reported, and orders it with `use`.
        """

    def use(self, handles: Handles) -> None:
        """Reports that a call touched these blocks of the tier."""

    def backdate(self, handles: Handles, after: int) -> None:
        """Reports that these blocks were last used just after that one, or with 0 before all."""

    def remove(self, handles: Handles) -> None:
        """Reports blocks that left the tier for a reason other than eviction."""

    def released(self, handles: Handles) -> None:
        """Reports ended holds and, on a lower tier, blocks that RAM has dropped.

        The blocks may repeat, have other holds, or be off the tier.
        """

    def evict(self, size: int, count: int) -> Handles | None:
        """Picks and forgets victims, leaves before trunks, until `size` bytes or `count` blocks.

        It does a bounded amount of work, so it may return too few. None means that every block
        is held.
        """

    def save(self, whole: bool) -> Learned:
        """Returns a copy of what it has learned, for the next start.

        The names of large arrays start with an underscore. They come only with `whole`, which is
        set at a stop, and are left out even then if there is no room for them.
        """

    def load(self, learned: Learned) -> None:
        """Takes what `save` returned, before it hears of any use.

        The setting may have changed since, so it ignores what another policy has saved.
        """

    def marks(self, handles: Handles) -> Marks:
        """Returns what `restore` needs to know about these blocks after the next start."""

    def expect(self, prints: Fingerprints, marks: Marks) -> None:
        """Hears of blocks that the tier had before the start, and is about to read back."""

    def restore(self, handles: Handles, marks: Marks) -> None:
        """Like `add`, for blocks that are older than all that it has. The hottest come first."""
