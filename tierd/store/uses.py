"""Tells the eviction policies, the trace and the fleet index how calls use blocks."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from enum import IntEnum

from tierd.core.blocks import Fingerprints, Handles, Mask, NamespaceId, every, without_repeats
from tierd.index.fleet.member import Changes
from tierd.index.node import Namespace, NodeIndex
from tierd.policy.base import Use
from tierd.store.call import Call
from tierd.tiers.hierarchy import Hierarchy

_MAX_OPEN = 4096
_MAX_BLOCKS = 1 << 19  # All the open requests together name at most this many.
_IDLE_SECONDS = 10.0
_MAX_SECONDS = 120.0


class Step(IntEnum):
    """The calls of a request, in their usual order."""

    LOOKUP = 0
    PREPARE = 1  # A promote, a pin, or a hit in the engine's own cache.
    GET = 2
    PUT = 3


class _By(IntEnum):
    """The ways in which a later call can find an open request."""

    ID = 0
    HEAD = 1
    TAIL = 2
    FIRST_MISS = 3


class Request(Use):
    """One request of an engine's, in one namespace."""

    def __init__(self) -> None:
        super().__init__()
        self.started = self.touched = time.monotonic()
        self.step = Step.LOOKUP
        self.pieces: list[Fingerprints] = []  # The blocks of each call. They may overlap.
        self.names: dict[_By, int] = {}


class OpenRequests:
    """Ties the lookup, gets and puts of one request together, so that they count as one use.

    A request id does that exactly. Without one, a call joins a recent request if it starts where
    that one stopped or first missed, or if it is a later step on the same chain.
    """

    def __init__(self) -> None:
        self.on_closed: Callable[[Request], None] = lambda _: None  # The oldest closes first.
        self._open: OrderedDict[Request, None] = OrderedDict()
        self._named: dict[tuple[_By, int], Request] = {}
        self._blocks = 0

    def lookup(self, request_id: str, id: NamespaceId, chain: Fingerprints, prefix: int) -> None:
        request = self.join(request_id, id, Step.LOOKUP, chain, parent=0)
        if not request_id and prefix < len(chain):
            self._name(request, _By.FIRST_MISS, chain.item(prefix))

    def join(
        self, request_id: str, id: NamespaceId, step: Step, chain: Fingerprints, parent: int
    ) -> Request:
        """Finds or opens the request that a call belongs to. The chain must not be empty."""
        if self._blocks > _MAX_BLOCKS or len(self._open) >= _MAX_OPEN:
            self.expire()
        if request_id:
            by, name = _By.ID, hash((request_id, id))
            request = self._named.get((by, name))
        else:
            by, name = _By.HEAD, chain.item(0)
            request = self._guess(step, chain, parent)
        if request is None:
            self._open[request := Request()] = None
            self._name(request, by, name)
        if not (request_id or step is Step.LOOKUP):
            self._name(request, _By.TAIL, chain.item(-1))
        request.step, request.touched = step, time.monotonic()
        if not (request.pieces and _starts_with(request.pieces[0], chain)):
            request.pieces.append(chain)
            self._blocks += _weight(chain)
        return request

    def expire(self, everything: bool = False) -> None:
        now = time.monotonic()
        while self._open:
            request = next(iter(self._open))
            over = now - request.touched > _IDLE_SECONDS or now - request.started > _MAX_SECONDS
            full = self._blocks > _MAX_BLOCKS or len(self._open) >= _MAX_OPEN
            if not (everything or over or full):
                return
            del self._open[request]
            for by in list(request.names):
                self._unname(request, by)
            self._blocks -= sum(map(_weight, request.pieces))
            self.on_closed(request)

    def _guess(self, step: Step, chain: Fingerprints, parent: int) -> Request | None:
        head = chain.item(0)
        stopped = self._named.get((_By.TAIL, parent))
        if stopped and stopped.step > step:
            stopped = None
        missed = self._named.get((_By.FIRST_MISS, head)) if step is Step.PUT else None
        if missed and missed.step < step and not (stopped and stopped.touched > missed.touched):
            return missed
        if stopped:
            return stopped
        if (same := self._named.get((_By.HEAD, head))) and same.step < max(step, Step.PREPARE):
            first = same.pieces[0]
            if _starts_with(first, chain) or _starts_with(chain, first):
                return same
        return None

    def _name(self, request: Request, by: _By, name: int) -> None:
        self._unname(request, by)
        self._named[by, name], request.names[by] = request, name

    def _unname(self, request: Request, by: _By) -> None:
        if by in request.names and self._named.get(key := (by, request.names.pop(by))) is request:
            del self._named[key]


class Usage:
    """Puts, gets and engines' reports all come here to say which blocks they use."""

    def __init__(self, index: NodeIndex, tiers: Hierarchy, fleet: Changes | None) -> None:
        self.requests = OpenRequests()
        self.active_at = 0.0  # This is the monotonic time when a call last used blocks.
        self._index, self._tiers, self._fleet = index, tiers, fleet

    def learn(
        self,
        call: Call,
        namespace: Namespace,
        step: Step,
        chain: Handles,
        for_ram: Mask | None = None,
    ) -> Request:
        """Adds a call to its request, and tells each tier's policy.

        RAM's hears only of the blocks that RAM has or will get. A lower tier's hears of all, so
        that it also learns from the hits that RAM serves.
        """
        namespace.used_at = self.active_at = time.monotonic()
        known_as = self._index.fingerprint
        parent = known_as.item(self._index.parent.item(chain.item(0)))
        request = self.requests.join(call.request_id, namespace.id, step, known_as[chain], parent)
        if self._fleet:
            self._fleet.used(namespace.id, chain)
        whole = without_repeats(chain)
        in_ram = whole if for_ram is None or every(for_ram) else without_repeats(chain[for_ram])
        self._tiers.ram.policies[namespace.tenant].learn(request, in_ram)
        for tier in self._tiers.local:
            tier.residency.policies[namespace.tenant].learn(request, whole)
        return request

    def set_owner(self, namespace: Namespace, handles: Handles, pod: str) -> None:
        # The fleet hears only of the last block: pods that share a prefix take turns owning it.
        if self._fleet and self._index.owners.get(last := handles[-1:]) != [pod]:
            self._fleet.note(namespace.id, self._index.keys(last))
        self._index.owners.set(handles, pod)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(0.05)
            self.requests.expire()


def _starts_with(chain: Fingerprints, start: Fingerprints) -> bool:
    """A key covers its whole prefix, so the two ends decide."""
    return len(start) <= len(chain) and (
        chain.item(0) == start.item(0) and chain.item(len(start) - 1) == start.item(-1)
    )


def _weight(piece: Fingerprints) -> int:
    return len(piece) + 16  # The array itself takes as much memory as 16 blocks.
