"""Reaches the daemons that hold an engine's shards: the scheduler's own, or one on each node.

Only a node's own processes can reach its daemon. So where the workers are not all beside the
scheduler, it sends each call with the next step, as an `Errand` for the first worker of each node.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import NamedTuple

from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.blocks import Blocks
from tierd_client.vllm.lookups import Lookup, Lookups
from tierd_client.vllm.messages import Errand, LookupAnswer, Pin, Question, ShardInfo, Use
from tierd_client.vllm.model import GroupShape, ModelNamespaces
from tierd_client.vllm.settings import Settings, daemon_name

# Each worker keeps `lookup_timeout` itself, and answers with a step. This is for a lost answer.
_ANSWER_SECONDS = 60.0
_FASTEST_FIRST = ("ram", "disk", "peer", "shared", None)


class _Asked(NamedTuple):
    """A lookup that the workers have, and the answers so far."""

    future: Future[LookupAnswer]
    answers: list[LookupAnswer]


class Daemons:
    """Makes each call to all of the engine's daemons. A chunk is a hit only if all have it."""

    def __init__(
        self, monitor: HealthMonitor, settings: Settings, shapes: Sequence[GroupShape]
    ) -> None:
        self._own_name = daemon_name(monitor.client)
        self._monitor, self._own = monitor, Lookups(monitor, settings, shapes)
        self._first_workers: dict[str, ShardInfo] = {}  # It is empty if `_own` is the only daemon.
        self._errands: list[Errand] = []
        self._asked: dict[int, _Asked] = {}
        self._numbers = count()

    def workers_are(self, shards: Sequence[ShardInfo]) -> None:
        """Takes every worker's latest report, in the order of their ranks."""
        first = {shard.daemon: shard for shard in reversed(shards)}
        self._first_workers = {} if first.keys() <= {"", self._own_name} else first

    @property
    def available(self) -> bool:
        return self.connected if self._first_workers else self._own.available

    @property
    def connected(self) -> bool:
        workers = [shard.connected for shard in self._first_workers.values()]
        return all(workers or [self._monitor.client.connected])

    @property
    def fleet_ids(self) -> list[str]:
        workers = [shard.fleet_id for shard in self._first_workers.values()]
        return sorted(filter(None, workers or [self._monitor.fleet_id]))

    @property
    def has_errands(self) -> bool:
        return bool(self._errands)

    def own_shards(self, model: ModelNamespaces, group: int) -> list[Blocks]:
        """Returns those of a KV group's shards that the scheduler's own daemon stores."""
        sizes = model.by_daemon.get("") or model.by_daemon.get(self._own_name)
        return [each for each in model.groups[group].shards if sizes and each.name in sizes[group]]

    def start(self, model: ModelNamespaces, question: Question) -> Lookup:
        if not (self._first_workers and any(question.keys)):
            return self._own.start(model.groups, question)
        number, future = self._send(model, question), Future[LookupAnswer]()
        self._asked[number] = _Asked(future, [])
        future.add_done_callback(lambda _: self._asked.pop(number))
        return Lookup(future, _ANSWER_SECONDS)

    def poll(self, lookup: Lookup, waiting: bool) -> LookupAnswer | None:
        return self._own.poll(lookup, waiting)

    def pin(self, model: ModelNamespaces, pin: Pin) -> None:
        if self._first_workers:
            self._send(model, pin)
        else:
            self._own.tell(model.groups, pin)

    def used(self, model: ModelNamespaces, use: Use) -> None:
        """Tells the workers' daemons of a use. The scheduler's hears from `GpuCacheTracker`."""
        if self._first_workers and any(use.keys):
            self._send(model, use)

    def take_errands(self) -> list[Errand]:
        errands, self._errands = self._errands, []
        return errands

    def answered(self, answers: Iterable[tuple[int, LookupAnswer]]) -> None:
        for number, answer in answers:
            if asked := self._asked.get(number):
                asked.answers.append(answer)
                # One daemon that has no answer makes it a miss, whatever the others will say.
                if not answer.tiers:
                    asked.future.set_result(answer)
                elif len(asked.answers) == len(self._first_workers):
                    asked.future.set_result(_slowest(asked.answers))

    def close(self) -> None:
        self._own.close()

    def _send(self, model: ModelNamespaces, call: Question | Pin | Use) -> int:
        shards = {each.rank: model.by_daemon[name] for name, each in self._first_workers.items()}
        self._errands.append(Errand(number := next(self._numbers), shards, call))
        return number


def _slowest(answers: Sequence[LookupAnswer]) -> LookupAnswer:
    tiers = [
        [max(chunk, key=_FASTEST_FIRST.index) for chunk in zip(*group)]
        for group in zip(*(answer.tiers for answer in answers))
    ]
    return LookupAnswer(tiers, max(answer.skip for answer in answers))
