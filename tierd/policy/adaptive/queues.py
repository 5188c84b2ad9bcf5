"""The runs that may have a block to evict, by class and in order of age."""

from bisect import bisect_left, insort
from operator import attrgetter

from tierd.policy.adaptive.history import History, Run
from tierd.policy.adaptive.survival import CLASSES, bucket

_NUMBER = attrgetter("number")


class Queues:
    def __init__(self, history: History) -> None:
        self._history = history
        self._queues: list[list[Run]] = [[] for _ in range(CLASSES)]
        self._offers: dict[int, tuple[float, int, Run]] = {}  # each class's cheapest
        self._changed: set[int] = set()

    def update(self, run: Run) -> None:
        """After a change to the run's class or blocks, or to what keeps them."""
        if not len(run.blocks):
            self.discard(run)
        elif run.queued_as != run.kind:
            self.discard(run)
            insort(self._queues[run.kind], run, key=_NUMBER)
            run.queued_as = run.kind
            self._changed.add(run.kind)

    def discard(self, run: Run) -> None:
        if run.queued_as is not None:
            self._changed.add(run.queued_as)
            queue, run.queued_as = self._queues[run.queued_as], None
            del queue[bisect_left(queue, run.number, key=_NUMBER)]

    def cheapest(self) -> Run | None:
        """Worth rises and then falls with age, so the cheapest of a class is at one of its ends."""
        while self._changed:
            kind = self._changed.pop()
            if queue := self._queues[kind]:
                self._offers[kind] = self._offer(queue)
            else:
                self._offers.pop(kind, None)
        return min(self._offers.values())[2] if self._offers else None

    def age(self) -> None:
        """Time has passed."""
        self._changed.update(self._offers)

    def _offer(self, queue: list[Run]) -> tuple[float, int, Run]:
        oldest, newest, now = queue[0], queue[-1], self._history.now
        worth = self._history.survival.worth[oldest.kind]
        old, new = worth[bucket(now - oldest.time)], worth[bucket(now - newest.time)]
        return (old, oldest.number, oldest) if old <= new else (new, newest.number, newest)
