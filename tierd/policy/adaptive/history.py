"""Which use each known block last belonged to, and what became of such uses.

A use is cut in two runs. Its body is what belongs to one conversation: the blocks that are new,
and those of the turn that it continues. The blocks before that are shared, like a system prompt.
Time is counted in uses, so that a replay and a live daemon agree.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from tierd.blocks import Handles
from tierd.policy.adaptive.ghosts import MAX_GHOSTS, Ghosts, Numbers
from tierd.policy.adaptive.survival import SHARED, Survival, body_class, bucket

MAX_RUNS = 32_768
NO_BLOCKS: Handles = np.zeros(0, np.int64)
_KNOWN_PER_RESIDENT = 16
_FEWEST_RESIDENT = 16  # an emptied tier keeps some history
_FIT_EVERY = 64


@dataclass(slots=True, eq=False)
class Run:
    number: int  # rises with time
    time: int
    kind: int = SHARED  # its class
    turn: int = 0
    length: int = 0
    owned: int = 0  # of its length, the blocks and ghosts that no later use has taken
    blocks: Handles = field(default_factory=lambda: NO_BLOCKS)  # the resident ones
    queued_as: int | None = None


@dataclass(slots=True)
class Progress:
    """How far a use has got. Until its first new block, its cut between the runs may move."""

    body: Run
    shared: Run
    new: int = 0
    last: Run | None = None  # where its last known block came from
    last_owned: int = 0
    covered: int = 0  # how many blocks it took from there
    taken: list[Handles] = field(default_factory=list)  # and which

    @property
    def continues(self) -> bool:
        """Whether it is the next turn of `last`."""
        last = self.last
        return last is not None and last.kind != SHARED and 2 * self.covered >= self.last_owned


class History:
    def __init__(self, ghosts: Ghosts) -> None:
        self.now = 0
        self.known = 0
        self.runs: OrderedDict[int, Run] = OrderedDict()  # oldest first
        self.survival = Survival()
        self._numbers = ghosts.run_numbers
        self._next_fit = _FIT_EVERY

    def begin(self) -> Progress:
        self.now += 1
        if self.now >= self._next_fit:
            self._fit()
        body, shared = Run(next(self._numbers), self.now), Run(next(self._numbers), self.now)
        self.runs[body.number], self.runs[shared.number] = body, shared
        return Progress(body, shared)

    def owners(self, numbers: Numbers) -> list[tuple[Run, int, int]]:
        """The stretches of `numbers` that name a known run, with their starts and stops."""
        number_at, known = numbers.data, self.runs
        cuts = [at + 1 for at in (numbers[1:] != numbers[:-1]).nonzero()[0].tolist()]
        stretches = zip([0, *cuts], [*cuts, len(numbers)])
        return [(run, at, stop) for at, stop in stretches if (run := known.get(number_at[at]))]

    def reuse(self, run: Run, count: int) -> None:
        if count := min(count, run.owned):
            self.survival.reused[run.kind, bucket(self.now - run.time)] += count / run.length
            run.owned -= count
            self.known -= count

    def grow(self, run: Run, count: int) -> None:
        count = max(count, -run.owned)
        run.length += count
        run.owned += count
        self.known += count

    def classify(self, progress: Progress) -> None:
        body, last = progress.body, progress.last
        body.turn = last.turn + 1 if last and progress.continues else 0
        body.kind = body_class(body.turn, progress.new)

    def forget_one(self, resident: int) -> Run | None:
        """The oldest run, if too much is known."""
        most = min(_KNOWN_PER_RESIDENT * max(resident, _FEWEST_RESIDENT), resident + MAX_GHOSTS)
        if len(self.runs) <= 2 or (self.known <= most and len(self.runs) <= MAX_RUNS):
            return None
        _, run = self.runs.popitem(last=False)
        if run.owned:
            self.survival.lost[run.kind, bucket(self.now - run.time)] += run.owned / run.length
        self.known -= run.owned
        return run

    def _fit(self) -> None:
        waiting = [run for run in self.runs.values() if run.owned]
        kind, time, owned, length = (
            np.fromiter(map(attrgetter(name), waiting), np.int64, len(waiting))
            for name in ("kind", "time", "owned", "length")
        )
        self.survival.fit(kind, self.now - time, owned / length)
        self._next_fit = self.now + max(_FIT_EVERY, len(waiting) // _FIT_EVERY)
