"""What the store asks of a tier below RAM.

A lower tier is a `LocalTier` or a `RemoteTier`, and most are also a `WritableTier`. To add one,
write a package beside this file, build it in `tierd.server.build`, and run the suite in
tests/tiers/conformance.py on it. "Adding a tier" in docs/architecture.md has the steps.

Every method runs on the event loop and must not block it: move bytes on `Workers` of the tier's
own, so that a tier that hangs stalls no other. No method is ever cancelled, and none may raise
once the tier has started. A tier that meets an error marks its `health` failed, answers with
misses, and probes until it works again.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, NamespaceId, Places, Tier
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeRecorder
from tierd.runtime.health import Health
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, wait_for_any
from tierd.tiers.residency import Residency

# For each key, 0 if a remote tier lacks it. Any other number is the tier's own note of where it is.
Locations = NDArray[np.uint32]


class TierStatus(NamedTuple):
    """A tier's row in the answer to Status. The gauges read it too."""

    capacity_bytes: int = 0
    used_bytes: int = 0
    blocks: int = 0
    unwritten_bytes: int = 0
    error: str = ""
    detail: str = ""  # Where the tier is, and how it is reached.


class LowerTier(ABC):
    """Somewhere that RAM is filled from. The store tries the tiers in the order of `build.py`."""

    name: Tier  # What clients and metrics call it. Several tiers may share a name.
    health: Health
    meter: Meter  # It times the reads, so that a lookup can say how long a load would take.
    purges: PurgeRecorder  # It makes sure that purged blocks never come back from this tier.
    rank: int  # Its place in the order, which `Hierarchy` sets. Lower ranks are tried first.

    @abstractmethod
    async def start(self) -> None:
        """Opens the tier before the daemon serves, and calls `health.recover` if that works.

        A wrong setting raises StartError. Broken hardware only marks the tier failed.
        """

    @abstractmethod
    def has(self, handles: Handles) -> Mask:
        """Which blocks `read` could load now, as far as this node knows without asking."""

    @abstractmethod
    def read(self, namespace: Namespace, handles: Handles, target: Places) -> Awaitable[Mask]:
        """Reads distinct blocks to `target` in RAM's arena, and says which arrived intact.

        The tier must check the bytes: a damaged block is a miss, and the tier forgets it. Once the
        result is there, the tier may not touch `target` again.

        The caller holds the index entries, and has called `has` in this same turn of the loop.
        This may be an `async def`, whose body starts in a later turn. A tier that evicts should
        be a plain `def` instead, which holds the blocks at once and returns a coroutine.
        """

    @abstractmethod
    def status(self) -> TierStatus:
        """The metrics thread calls this too, so it may only read numbers and strings."""


class LocalTier(LowerTier):
    """A tier that only this node changes, so the index knows all of its blocks.

    Its `residency` allots its space, applies quotas, evicts, and tells watchers of each change.
    The store drops blocks through it, as when they are purged or the index is full.
    """

    residency: Residency


class RemoteTier(LowerTier):
    """A tier that other nodes change too, so each call asks it afresh."""

    is_other_nodes = False  # If so, Locate names those nodes instead of this tier.
    read_bytes = 8 << 20  # The most that one `read` should be given.

    def __init__(self, index: NodeIndex) -> None:
        # The store copies the answers of `find` here, for the blocks that it is about to read.
        self.locations: Locations = index.new_column(np.uint32)

    @property
    def answers(self) -> bool:
        """Whether `find` is worth calling now."""
        return self.health.readable

    @abstractmethod
    async def find(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float, to_first_miss: bool = False
    ) -> Locations:
        """Asks which keys it has. Keys with no answer by the monotonic `deadline` are misses.

        Only blocks of the namespace's current generation count, and a tier that reports any must
        have called `PurgeLog.confirm`. With `to_first_miss`, it may skip the keys after a miss.
        """

    def has(self, handles: Handles) -> Mask:
        found: Mask = self.locations[handles].astype(bool) & self.health.readable
        return found

    def used(self, namespace: Namespace, chain: Handles) -> None:
        """Hears that a chain was reused, from whichever tier, so that it can evict it later."""


class WritableTier(LowerTier):
    """A tier that gets a copy of every block, in the background, after the put has answered."""

    title: str  # What error messages call it, after "the".
    # How many bytes of RAM it holds until they are written, by tenant number.
    held_bytes: Sequence[int] | Mapping[int, int]
    makes_puts_wait = True  # If not, it skips blocks when it falls behind.
    wrote: Signal  # It fires whenever `owes` or `is_settled` may have changed.

    @abstractmethod
    def save(self, namespace: Namespace, chain: Handles, demanded: bool = False) -> None:
        """Queues those of the blocks that it lacks. It must hold what it queues.

        Handles may repeat. A tier may skip blocks to spare itself, unless they are `demanded`.
        """

    @abstractmethod
    def owes(self, handles: Handles) -> Mask:
        """Which blocks it has taken on and has yet to write."""

    @abstractmethod
    def is_safe(self, handles: Handles) -> Mask:
        """Which blocks it has written, so that RAM can drop them."""

    @property
    @abstractmethod
    def is_settled(self) -> bool:
        """Whether the daemon could exit now, and leave nothing unwritten."""

    def catch_up(self) -> None:
        """Hears that a purge has freed room, which blocks that are only in RAM may now have."""

    async def flush(self, deadline: float) -> bool:
        """Waits until it has settled or failed. Returns False if the deadline comes first."""
        while self.health.writable and not self.is_settled:
            if not await wait_for_any(deadline, self.wrote, self.health.changed):
                return False
        return True
