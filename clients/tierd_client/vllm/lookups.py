"""Makes a request's calls to one node's daemon, off the engine's thread.

The scheduler uses this for its own daemon. In an engine that spans nodes, a worker of each does.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tierd_client.adapter.groups import Group
from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.adapter.misses import submit
from tierd_client.blocks import Found
from tierd_client.errors import Timeout
from tierd_client.vllm.messages import LookupAnswer, Pin, Question, Use
from tierd_client.vllm.model import GroupShape, hit_tokens
from tierd_client.vllm.settings import Settings

_FRESH_SECONDS = 5.0
_THREADS = 4
_MAX_NOTICES_WAITING = 1024
_UNAVAILABLE = LookupAnswer(skip="unavailable")


@dataclass
class Lookup:
    """One request's lookup. It may take `timeout` seconds from when the engine first waits."""

    future: Future[LookupAnswer]
    timeout: float
    deadline: float = math.inf
    answer: LookupAnswer | None = None

    def __post_init__(self) -> None:
        self.fresh_until = time.monotonic() + _FRESH_SECONDS


class Lookups:
    """Runs lookups, promotions and pins on its own threads, so that the engine only polls."""

    def __init__(
        self, monitor: HealthMonitor, settings: Settings, shapes: Sequence[GroupShape]
    ) -> None:
        self._monitor, self._settings, self._shapes = monitor, settings, shapes
        self._threads = ThreadPoolExecutor(_THREADS, "tierd-lookup")
        # A pin may wait for the disk. With one thread, a release cannot overtake it.
        self._pinner = ThreadPoolExecutor(1, "tierd-pin")
        self._notices: set[Future[None]] = set()
        self._overdue: Future[LookupAnswer] | None = None

    @property
    def available(self) -> bool:
        """Whether to use the daemon. One missed lookup deadline ends that, until it answers."""
        return self._monitor.client.connected and not (self._overdue and not self._overdue.done())

    def start(self, groups: Sequence[Group], question: Question) -> Lookup:
        """Starts a lookup, which also promotes what it finds past the chunks that are `held`."""
        future: Future[LookupAnswer] = Future()
        if not any(question.keys):
            future.set_result(LookupAnswer())
        elif not self.available:
            future.set_result(_UNAVAILABLE)
        else:
            future = submit(self._threads, partial(self._ask, groups, question))
        return Lookup(future, self._settings.lookup_timeout)

    def poll(self, lookup: Lookup, waiting: bool) -> LookupAnswer | None:
        """Returns the answer, or None if it is not there yet. `waiting` starts the deadline."""
        now = time.monotonic()
        if lookup.answer is None and lookup.future.done():
            if error := lookup.future.exception():
                self._monitor.failed("lookup", error)
            lookup.answer = _UNAVAILABLE if error else lookup.future.result()
        elif lookup.answer is None and now > lookup.deadline:
            self._monitor.failed("lookup", Timeout(f"a lookup took over {lookup.timeout:g}s"))
            lookup.answer = _UNAVAILABLE
            if not lookup.future.cancel():
                self._overdue = lookup.future
        if lookup.answer is not None:
            lookup.fresh_until = min(lookup.fresh_until, now + _FRESH_SECONDS)
        elif waiting:
            lookup.deadline = min(lookup.deadline, now + lookup.timeout)
            lookup.fresh_until = math.inf  # However long the step takes, the answer is used once.
        return lookup.answer

    def tell(self, groups: Sequence[Group], notice: Pin | Use) -> None:
        """Makes a call in the background, whose answer nobody needs."""
        operation = "pin" if isinstance(notice, Pin) else "promote"
        if len(self._notices) >= _MAX_NOTICES_WAITING:
            self._monitor.count("errors", operation)
        elif isinstance(notice, Pin) or self.available:
            call = partial(self._monitor.attempt, operation, partial(_tell, groups, notice))
            self._notices.add(running := submit(self._pinner, call))
            running.add_done_callback(self._notices.discard)

    def close(self) -> None:
        for threads in (self._threads, self._pinner):
            threads.shutdown(wait=False, cancel_futures=True)

    def _ask(self, groups: Sequence[Group], question: Question) -> LookupAnswer:
        request_id, keys, held, _ = question
        found = [_look_up(group, chain, question) for group, chain in zip(groups, keys)]
        tiers = [each.tiers for each in found]
        reach = hit_tokens(self._shapes, tiers)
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


def _look_up(group: Group, keys: list[bytes], question: Question) -> Found:
    if not group.shards:  # This node's pipeline stages have none of the group's layers.
        return Found(len(keys), ["ram"] * len(keys), 0.0)
    return group.lookup(keys, question.request_id, question.nodes)


def _tell(groups: Sequence[Group], notice: Pin | Use) -> None:
    for group, keys in zip(groups, notice.keys):
        if not group.shards:
            continue
        first, *others = group.shards
        if isinstance(notice, Use):
            if keys and first.connection.options.socket_path:  # TCP clients cannot report.
                first.report("uses", keys, also=others)
        elif notice.seconds:
            first.pin(keys, notice.seconds, label=notice.label, also=others)
        else:
            first.unpin(keys, label=notice.label, also=others, whole_label=True)
