"""Reads what a request asks of the cache, and turns its wish to keep blocks into pins."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from vllm.v1.request import Request

from tierd_client.adapter.misses import log_miss
from tierd_client.errors import InvalidArgument
from tierd_client.vllm import compat
from tierd_client.vllm.scheduler.handoff import Handoff

_MAX_LEASES = 4096  # The daemon allows no more labels than this.


@dataclass
class Hints:
    """The first three come from "tierd" in `kv_transfer_params`, and the rest from `kv_hints`.

    `retains` has the seconds for each lease, and `message_id` names the envelope that they came in.
    """

    store: bool = True
    keep_seconds: float = 0
    prefilled: Handoff | None = None
    retains: dict[str, float] = field(default_factory=dict)
    releases: Sequence[str] = ()
    message_id: str = ""


def read_hints(request: Request) -> Hints:
    """Parses the hints. One that makes no sense may have meant "do not store", and is taken so."""
    hints = _own_hints((request.kv_transfer_params or {}).get("tierd", {}))
    if not hints:
        advice = 'a request\'s hints must be {"store": false} or {"keep_seconds": 600}'
        log_miss(InvalidArgument(advice, reason="hints"))
        hints = Hints(store=False)
    if request.kv_hints:
        hints.releases, hints.retains, forgets = compat.lease_actions(request)
        hints.store, hints.message_id = hints.store and not forgets, request.kv_hints.message_id
    return hints


def _own_hints(given: Any) -> Hints | None:
    if isinstance(given, dict) and given.keys() <= {"store", "keep_seconds", "prefilled"}:
        store, seconds = given.get("store", True), given.get("keep_seconds", 0)
        if type(store) is bool and type(seconds) in (int, float) and seconds >= 0:
            return Hints(store, seconds, Handoff.parse(given.get("prefilled")))
    return None


class PinLabels:
    """Chooses the label and the time of each pin, and remembers when each lease ends."""

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._lease_ends: dict[str, float] = {}

    def grant(self, hints: Hints) -> Iterator[tuple[str, float]]:
        """Yields the label and the seconds of each pin that a finished request has asked for.

        With one label for all `keep_seconds`, a short pin would replace a long one on a shared
        prefix. The daemon allows only so many labels, so that time is rounded up to a power of two.
        """
        if hints.keep_seconds:
            capped = max(min(hints.keep_seconds, self._max_seconds), 1)
            seconds = min(2 ** math.ceil(math.log2(capped)), self._max_seconds)
            yield f"keep-{seconds:.0f}s", seconds
        now = time.monotonic()
        for lease, seconds in hints.retains.items():
            left = self._lease_ends.pop(lease, now) - now  # A second retain never shortens a lease.
            seconds = max(min(seconds, self._max_seconds), left)
            self._lease_ends[lease] = now + seconds
            if len(self._lease_ends) > _MAX_LEASES:
                del self._lease_ends[next(iter(self._lease_ends))]
            yield _label(lease), seconds

    def release(self, lease: str) -> str:
        """Forgets a lease, and returns the label of its pins."""
        self._lease_ends.pop(lease, None)
        return _label(lease)


def _label(lease: str) -> str:
    return f"lease-{sha256(lease.encode(errors='surrogatepass')).hexdigest()[:32]}"
