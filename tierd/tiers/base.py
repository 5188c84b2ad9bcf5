"""What the store asks of a tier below RAM.

A lower tier is a `LocalTier` or a `RemoteTier`, and most are also a `WritableTier`. To add one,
write a package beside this file, build it in `tierd.server.build`, and run the suite in
tests/tiers/conformance.py on it. "Adding a tier" in docs/architecture.md has the steps.

Tiers do not cascade. Each writable tier copies every put straight from RAM, and a block that a tier
evicts moves nowhere. A get fills RAM and, if it reads from a peer, the local tiers too.

Every method runs on the event loop and must not block it. Move bytes on `Workers` of the tier's
own, with a call that releases the GIL, so that a tier that hangs stalls no other. No method is ever
cancelled, and none may raise once the tier has started. A tier that meets an error marks its
`health` failed, answers with misses, and probes until it works again. It must also watch for hangs
(see `Workers.longest_job`), since calls wait for its reads until it is marked unreadable. There is
no `stop`: the process just exits, after `flush`.

A tier keeps what it knows about blocks in arrays indexed by handle. Use `column` for a value that
matters only while the block is stored or held, and `NodeIndex.new_column` for one that must be
reset when the handle is reused. Any batch of handles may have repeats, and 0 for unknown keys.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, NamespaceId, Places, Tier
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeRecorder
from tierd.runtime.health import Health
from tierd.runtime.metrics import Meter
from tierd.runtime.tasks import Signal, Waiter, wait_for_any
from tierd.tiers.residency import Residency
from tierd.v1.peer_pb2 import PeerChain, PeerResponse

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
    key_id: str = ""  # The API's TierStatus explains these four.
    old_blocks: int = 0
    unreadable_blocks: int = 0
    unwiped_bytes: int = 0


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
        """Reads distinct blocks to `target` in `ram.arena.view`, and says which arrived intact.

        Check the bytes with a `checksum` that covers the namespace and the key. A damaged block is
        a miss: forget it, and count it in `metrics.CORRUPT_BLOCKS`. Once the result is there, the
        tier may not touch `target` again, unless it has passed a hung read to `ram.abandon`.

        The caller holds the index entries, and has called `has` in this same turn of the loop. The
        body of an `async def` starts in a later turn, when a tier that evicts may have lost the
        blocks. Such a tier needs a plain `def`, which holds them and then returns a coroutine.
        """

    @abstractmethod
    def status(self) -> TierStatus:
        """The metrics thread calls this too, so it may only read numbers and strings."""


class LocalTier(LowerTier):
    """A tier that only this node changes, so the index knows all of its blocks.

    Its `residency` allots its space, applies quotas, evicts, and tells watchers of each change.
    The store drops blocks through it, as when they are purged or the index is full. When the tier
    becomes unreadable, and when it recovers, it must pass its blocks to `residency.announce`.
    `NodeIndex.scan` lists the candidates.

    A new local tier must start empty, because only the disk can rebuild the index at start. A tier
    whose blocks outlive the daemon should be a `RemoteTier`, which needs no recovery.
    """

    residency: Residency

    # The rest matters only to a tier whose blocks outlive the daemon.

    @property
    def last_purge(self) -> int:
        """A number that rises with each purge that it records, whichever daemon it serves."""
        return 0

    @property
    def state_room(self) -> int:
        """The bytes that the node's state should fit in."""
        return 0

    @property
    def state_is_stale(self) -> bool:
        """Whether its copy of the state may name purged blocks. A purge fires `purges.work`."""
        return False

    async def load_states(self) -> list[bytes]:
        """The copies of the node's state that it has. They may be old or damaged."""
        return []

    async def save_state(self, state: bytes, last_purge: int) -> bool:
        """Keeps the node's state for the next start. Returns False if that should have worked.

        It names no block that was purged up to `last_purge`.
        """
        return True


class RemoteTier(LowerTier):
    """A tier whose blocks the index does not know, so each call asks it by key."""

    read_bytes = 8 << 20  # The most that one `read` should be given.

    def __init__(self, index: NodeIndex) -> None:
        # The store copies the answers of `find` here, for the blocks that it is about to read.
        self.locations: Locations = index.new_column(np.uint32)

    @property
    def can_answer(self) -> bool:
        """Whether `find` is worth calling now."""
        return self.health.readable

    @abstractmethod
    async def find(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float, to_first_miss: bool = False
    ) -> Locations:
        """Asks which keys it has. Keys with no answer by the monotonic `deadline` are misses.

        Store blocks under their namespace's generation, and report only those of the current one.
        Before reporting any, pass the generations that the tier has to `PurgeLog.confirm`, which
        returns the current one. Without that call, lookups would hit but gets would miss.

        With `to_first_miss`, it may skip the keys after a miss.
        """

    async def find_on(
        self,
        nodes: Sequence[str],
        id: NamespaceId,
        keys: Sequence[bytes],
        deadline: float,
        to_first_miss: bool = False,
    ) -> Locations:
        """Like `find`, for a caller that names nodes to ask first. Only a peer tier has nodes."""
        return await self.find(id, keys, deadline, to_first_miss)

    async def find_patiently(
        self, id: NamespaceId, keys: Sequence[bytes], deadline: float
    ) -> Locations:
        """Like `find`, for a drain, which would rather wait than take a slow answer for a miss."""
        return await self.find(id, keys, deadline)

    def has(self, handles: Handles) -> Mask:
        found: Mask = self.locations[handles].astype(bool) & self.health.readable
        return found

    def used(self, namespace: Namespace, chain: Handles) -> None:
        """Hears that a chain was reused, from whichever tier, so that it keeps the chain longer."""


class Peers(RemoteTier):
    """The other nodes, as a tier, and as the other end of a drain or a warm.

    A node is known by its location. The methods raise OSError, with a message for the operator.
    """

    @abstractmethod
    async def nodes(self, deadline: float, reading: bool) -> dict[int, str]:
        """The names of the other live nodes that serve peers. There is at least one.

        Unless this node will only be `reading`, it must serve peers too.
        """

    @abstractmethod
    async def can_reach(self, node: int, deadline: float) -> bool:
        """Whether `read` can be given blocks whose location is this node. It does not raise."""

    @abstractmethod
    async def offer(self, node: int, chain: PeerChain, fetch: bool) -> tuple[Mask, bool]:
        """Calls that node's `Host.take`, or its `Host.confirm` unless `fetch` is set."""

    @abstractmethod
    async def hottest(self, node: int, tenant: str | None, model: str, start: int) -> PeerResponse:
        """Calls that node's `Host.hottest`."""


class Host(Protocol):
    """What another node's drain or warm asks of this one. The store's `Intake` explains it."""

    async def take(self, source: int, chain: PeerChain, waiter: Waiter) -> tuple[Mask, bool]: ...
    async def confirm(self, chain: PeerChain, waiter: Waiter) -> Mask: ...
    async def hottest(self, tenant: str | None, model: str, start: int) -> PeerResponse: ...


class WritableTier(LowerTier):
    """A tier that gets a copy of every block, in the background, after the put has answered."""

    title: str  # It goes into errors, as in "the shared tier is behind".
    ram_held: Sequence[int] | Mapping[int, int]  # The bytes of RAM that it holds, by tenant number.
    wrote: Signal  # It fires whenever `owes` or `is_settled` may have changed.

    @abstractmethod
    def save(self, namespace: Namespace, chain: Handles, demanded: bool = False) -> None:
        """Queues those of the blocks that it lacks, and holds them in RAM until they are written.

        Some may be on a lower local tier only: skip those, or use `Hierarchy.borrow`. Skip a block
        that could never fit, and write the rest in batches that do. A tier may also skip blocks to
        spare itself, unless they are `demanded`. Write no block of a namespace that is `purged`.
        Copy only `Places.payload`, or clear the padding, which may have another tenant's bytes.
        """

    def copy(self, namespace: Namespace, handles: Handles) -> None:
        """Like `save`, for a drain. The blocks should count as no more recent than they are."""
        self.save(namespace, handles, demanded=True)

    def forgo(self, handles: Handles) -> None:
        """Stops owing those of the blocks that are not queued. A drain found no room for them."""

    def is_writing(self, handles: Handles) -> Mask:
        """Which blocks are queued. One that could not be written may leave the queue still owed."""
        return self.owes(handles)

    @abstractmethod
    def owes(self, handles: Handles) -> Mask:
        """Which blocks it has taken on and has yet to write."""

    @abstractmethod
    def is_safe(self, handles: Handles) -> Mask:
        """Which blocks it has written, so that a demote can drop them from RAM."""

    @property
    @abstractmethod
    def is_settled(self) -> bool:
        """Whether the daemon could exit now, and leave nothing unwritten."""

    @property
    def makes_puts_wait(self) -> bool:
        """Whether puts should wait while it holds too much RAM. If not, it must skip blocks."""
        return True

    def catch_up(self) -> None:
        """Hears that a purge has freed room, which blocks that are only in RAM may now have."""

    @property
    def owed_since(self) -> float:
        """The Unix time from which puts may be unwritten, and stay on a local tier in a crash."""
        return time.time()

    async def resume(self, owed_since: float | None) -> None:
        """Hears that the daemon has started with blocks. Those used since then may be unwritten.

        The time is None if it is not known.
        """
        self.catch_up()

    async def flush(self, deadline: float) -> bool:
        """Waits until it has settled or failed. Returns False if the deadline comes first."""
        while self.health.writable and not self.is_settled:
            if not await wait_for_any(deadline, self.wrote, self.health.changed):
                return False
        return True
