"""Makes the scheduler's calls to this node's daemon, in an engine that may span nodes."""

from collections.abc import Iterable, Sequence

from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.vllm.lookups import Lookup, Lookups
from tierd_client.vllm.messages import Errand, LookupAnswer, Question
from tierd_client.vllm.model import GroupShape, open_groups
from tierd_client.vllm.settings import Settings


class Errands:
    """Starts the errands that are addressed to one rank, and never waits for them."""

    def __init__(
        self, monitor: HealthMonitor, settings: Settings, shapes: Sequence[GroupShape], rank: int
    ) -> None:
        self.monitor, self._shapes, self._rank = monitor, shapes, rank
        self._lookups = Lookups(monitor, settings, shapes)
        self._running: dict[int, Lookup] = {}

    @property
    def available(self) -> bool:
        return self._lookups.available

    def start(self, errands: Iterable[Errand]) -> None:
        for number, shards, call in errands:
            if self._rank in shards:
                groups = open_groups(self.monitor, self._shapes, shards[self._rank])
                if isinstance(call, Question):
                    self._running[number] = self._lookups.start(groups, call)
                else:
                    self._lookups.tell(groups, call)

    def take_answers(self) -> list[tuple[int, LookupAnswer]]:
        answers = []
        for number, lookup in list(self._running.items()):
            if (answer := self._lookups.poll(lookup, waiting=True)) is not None:
                answers.append((number, answer))
                del self._running[number]
        return answers

    def close(self) -> None:
        self._lookups.close()
        self.monitor.close()
