"""Asks the daemon about requests, off the scheduler's thread."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tierd_client.adapter.groups import Group
from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.adapter.misses import submit
from tierd_client.errors import Timeout
from tierd_client.vllm.model import GroupShape
from tierd_client.vllm.settings import Settings

_FRESH_SECONDS = 5.0
_THREADS = 4
_MAX_PINS_WAITING = 1024


class LookupAnswer(NamedTuple):
    """The tier of each chunk, by KV group. If `skip` is set, it says why none is to be loaded."""

    tiers: Sequence[Sequence[str | None]] = ()
    skip: str = ""

    def tier(self, group: int, chunk: int) -> str | None:
        return self.tiers[group][chunk] if self.tiers and chunk < len(self.tiers[group]) else None


_UNAVAILABLE = LookupAnswer(skip="unavailable")


@dataclass
class Lookup:
    """One request's lookup. Its `deadline` counts from when the scheduler first waits for it."""

    future: Future[LookupAnswer]
    fresh_until: float
    deadline: float = math.inf
    answer: LookupAnswer | None = None


class Lookups:
    """Runs lookups, promotions and pins on its own threads, so that the scheduler only polls."""

    def __init__(
        self, monitor: HealthMonitor, settings: Settings, shapes: Sequence[GroupShape]
    ) -> None:
        self._monitor, self._settings, self._shapes = monitor, settings, shapes
        self._threads = ThreadPoolExecutor(_THREADS, "tierd-lookup")
        self._pinner = ThreadPoolExecutor(1, "tierd-pin")  # A pin may wait for the disk.
        self._pins: set[Future[None]] = set()
        self._overdue: Future[LookupAnswer] | None = None

    @property
    def available(self) -> bool:
        """Whether to use the daemon. One missed lookup deadline ends that, until it answers."""
        return self._monitor.client.connected and not (self._overdue and not self._overdue.done())

    def start(
        self, request_id: str, groups: Sequence[Group], keys: list[list[bytes]], held: list[int]
    ) -> Lookup:
        """Starts a lookup, which also promotes what it finds past the engine's `held` chunks."""
        future: Future[LookupAnswer] = Future()
        if not any(keys):
            future.set_result(LookupAnswer())
        elif not self.available:
            future.set_result(_UNAVAILABLE)
        else:
            future = submit(self._threads, partial(self._ask, request_id, groups, keys, held))
        return Lookup(future, time.monotonic() + _FRESH_SECONDS)

    def poll(self, lookup: Lookup, waiting: bool) -> LookupAnswer | None:
        """Returns the answer, or None if it is not there yet. `waiting` starts the deadline."""
        now = time.monotonic()
        if lookup.answer is None and lookup.future.done():
            if error := lookup.future.exception():
                self._monitor.failed("lookup", error)
            lookup.answer = _UNAVAILABLE if error else lookup.future.result()
        elif lookup.answer is None and now > lookup.deadline:
            seconds = self._settings.lookup_timeout
            self._monitor.failed("lookup", Timeout(f"a lookup took over {seconds:g}s"))
            lookup.answer = _UNAVAILABLE
            if not lookup.future.cancel():
                self._overdue = lookup.future
        if lookup.answer is not None:
            lookup.fresh_until = min(lookup.fresh_until, now + _FRESH_SECONDS)
        elif waiting:
            lookup.deadline = min(lookup.deadline, now + self._settings.lookup_timeout)
            lookup.fresh_until = math.inf  # However long the step takes, the answer is used once.
        return lookup.answer

    def pin(self, group: Group, keys: list[bytes], seconds: float) -> None:
        """Pins the keys in the background, under a label for that length of time.

        With a single label, a short pin would replace a long one on a shared prefix. The daemon
        allows only so many labels, so times are rounded up to a power of two.
        """
        if len(self._pins) >= _MAX_PINS_WAITING:
            self._monitor.count("errors", "pin")
            return
        seconds = min(2 ** math.ceil(math.log2(max(seconds, 1))), self._settings.max_keep_seconds)
        first, *others = group.shards
        call = partial(first.pin, keys, seconds, label=f"keep-{seconds:.0f}s", also=others)
        self._pins.add(pinning := submit(self._pinner, partial(self._monitor.attempt, "pin", call)))
        pinning.add_done_callback(self._pins.discard)

    def close(self) -> None:
        for threads in (self._threads, self._pinner):
            threads.shutdown(wait=False, cancel_futures=True)

    def _ask(
        self, request_id: str, groups: Sequence[Group], keys: list[list[bytes]], held: list[int]
    ) -> LookupAnswer:
        found = [group.lookup(chain, request_id) for group, chain in zip(groups, keys)]
        tiers = [each.tiers for each in found]
        reach = min(
            group.needed(each).stop * shape.tokens
            for group, each, shape in zip(groups, tiers, self._shapes)
        )
        seconds, cold = 0.0, []
        for number, (group, shape, each) in enumerate(zip(groups, self._shapes, found)):
            needed = group.needed(each.tiers[: reach // shape.tokens])
            seconds += each.load_seconds * min(1, len(needed) / (each.prefix or 1))
            missing = [at for at in needed if at >= held[number]]
            if any(each.tiers[at] != "ram" for at in missing):
                cold.append((group, [keys[number][at] for at in missing]))
        if self._settings.recomputing_is_sooner(reach, seconds):
            return LookupAnswer(tiers, skip="slower")
        for group, chain in cold:
            self._monitor.attempt("promote", partial(group.promote, chain, False, request_id))
        return LookupAnswer(tiers)
