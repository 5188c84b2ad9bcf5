"""Which use each known block last belonged to, and what became of such uses.

A use is cut in two runs. Its body is what belongs to one conversation: the blocks that are new,
and those of the turn that it continues. The blocks before that are shared, like a system prompt.
Time is counted in uses, so that a replay and a live daemon agree.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from tierd.core.blocks import Handles, runs
from tierd.core.columns import column
from tierd.policy.adaptive.ghosts import MAX_GHOSTS, Ghosts, Numbers
from tierd.policy.adaptive.survival import SHARED, Survival, body_class, bucket

MAX_RUNS = 32_768
NO_BLOCKS: Handles = np.zeros(0, np.int64)
_KNOWN_PER_RESIDENT = 16
_FEWEST_RESIDENT = 16  # an emptied tier keeps some history
_FIT_EVERY = 64
_ROWS = MAX_RUNS + 2  # Runs are forgotten oldest first, so their rows are reused in a circle.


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
    row: int = 0  # in the history's table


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
        # Each run's class, time and owned share, as of the last fit. Reading all the runs again
        # would stall the loop for milliseconds.
        self._kinds, self._times = column(np.int64, _ROWS), column(np.int64, _ROWS)
        self._shares = column(np.float64, _ROWS)
        self._changed: set[Run] = set()

    def begin(self) -> Progress:
        self.now += 1
        if self.now >= self._next_fit:
            self._fit()
        row = 2 * self.now % _ROWS
        body = Run(next(self._numbers), self.now, row=row)
        shared = Run(next(self._numbers), self.now, row=row + 1)
        self.runs[body.number], self.runs[shared.number] = body, shared
        return Progress(body, shared)

    def owners(self, numbers: Numbers) -> list[tuple[Run, int, int]]:
        """The stretches of `numbers` that name a known run, with their starts and stops."""
        known = self.runs
        stretches = runs(numbers[1:] == numbers[:-1])
        return [(run, at, stop) for at, stop in stretches if (run := known.get(numbers.item(at)))]

    def reuse(self, run: Run, count: int) -> None:
        if count := min(count, run.owned):
            self.survival.reused[run.kind, bucket(self.now - run.time)] += count / run.length
            run.owned -= count
            self.known -= count
            self._changed.add(run)

    def grow(self, run: Run, count: int) -> None:
        count = max(count, -run.owned)
        run.length += count
        run.owned += count
        self.known += count
        self._changed.add(run)

    def classify(self, progress: Progress) -> None:
        body, last = progress.body, progress.last
        body.turn = last.turn + 1 if last and progress.continues else 0
        body.kind = body_class(body.turn, progress.new)
        self._changed.add(body)

    def forget_one(self, resident: int) -> Run | None:
        """The oldest run, if too much is known."""
        most = min(_KNOWN_PER_RESIDENT * max(resident, _FEWEST_RESIDENT), resident + MAX_GHOSTS)
        if len(self.runs) <= 2 or (self.known <= most and len(self.runs) <= MAX_RUNS):
            return None
        _, run = self.runs.popitem(last=False)
        if run.owned:
            self.survival.lost[run.kind, bucket(self.now - run.time)] += run.owned / run.length
        self.known -= run.owned
        self._changed.discard(run)
        self._shares[run.row] = 0
        return run

    def _fit(self) -> None:
        kinds, times, shares = self._kinds.data, self._times.data, self._shares.data
        for run in self._changed:
            row = run.row
            kinds[row], times[row] = run.kind, run.time
            shares[row] = run.owned / run.length if run.owned else 0.0  # type: ignore[call-overload]
        self._changed.clear()
        waiting = self._shares[: 2 * self.now].nonzero()[0]
        ages = self.now - self._times[waiting]
        self.survival.fit(self._kinds[waiting], ages, self._shares[waiting])
        self._next_fit = self.now + max(_FIT_EVERY, len(waiting) // _FIT_EVERY)
