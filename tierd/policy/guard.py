"""Keeps the adaptive policy from getting fewer hits than LRU.

The guard follows which blocks LRU would have. A block that LRU has and the tier has not is *at
stake*: it can cost one hit, after which both have it again. Evicting a block that LRU has dropped
puts nothing at stake, and a full tier always has such a block to give. So a policy that never has
more at stake than it has already won over LRU can never fall behind, whatever the traffic does.

That rule alone could never start, and would start slowly. So the policy may also stake:
- 0.3% of LRU's hits. It then gets at least 0.997 times as many, still on any traffic.
- a loan, if a *trial* has beaten LRU by more than luck explains. The trial is the same policy with
  no guard, run on counts of blocks alone. A loan is the only way to fall below 0.997: the traffic
  must turn against the policy after the trial has won, and before the tier has won as much.

All amounts are in bytes, since a hit saves work in proportion to a block's size.
"""

import math
from heapq import heappop, heappush
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.core.columns import column
from tierd.policy.history import ROWS, History, Progress, Queue, Run

_SPARE_SHARE = 0.003  # This share of LRU's hits may be lost.
_MAX_WON = 4  # Winnings count up to this many times the tier's contents, so old ones excuse little.
_FADE = 1 - 1 / 5000  # Each use fades the trial's record by this factor.
# The trial's lead counts beyond this many standard deviations. It takes more where one use decides
# much of the tier, since a few lucky uses then make a lead, and one bad use loses a loan.
_DEVIATIONS, _DEVIATIONS_PER_TIER = 2, 4
_MAX_LOAN = 16  # A loan is at most this many times the part of the lead that counts.


class Shadow:
    """A cache that exists only as counts. It has the tier's size, and evicts runs from their ends.

    It stores how it differs from the tier, so it need not hear of blocks that come or are purged.
    """

    def __init__(self) -> None:
        self.extras = column(np.int32, ROWS)  # It has this many more blocks of each row's run.
        self.extra_of = self.extras.data
        self.excess = 0  # It has this many more bytes than the tier.
        self.only_here = 0  # It has this many bytes that the tier has not.

    def count(self, run: Run) -> int:
        return len(run.blocks) + self.extra_of[run.row]

    def shift(self, run: Run, count: int) -> None:
        old = self.extra_of[run.row]
        new = self.extra_of[run.row] = old + count
        self.excess += count * run.size
        self.only_here += ((new if new > 0 else 0) - (old if old > 0 else 0)) * run.size

    def take(self, run: Run, count: int, resident: int) -> int:
        """A use has taken the run's first blocks, `resident` from the tier. Returns the hits."""
        hits = max(0, min(count, len(run.blocks) + resident + self.extra_of[run.row]))
        if hits != resident:
            self.shift(run, resident - hits)
        return hits


class Guard:
    """Runs LRU and the trial beside one tenant's part of a tier, and says what may be staked."""

    def __init__(self, history: History) -> None:
        self.lru, self._trial = Shadow(), Shadow()
        self._history = history
        self._oldest: list[int] = []  # This is a heap of the numbers of the runs that LRU has.
        self._in_heap: set[int] = set()
        self._cheapest = Queue(history)  # This has the trial's runs.
        self._won = 0.0  # The tier's hits less LRU's, plus the spare share.
        # These sum what the trial won or lost against LRU in each use, its square and its size.
        self._lead = self._variance = self._swings = 0.0
        self._lru_hit = self._lru_dropped = 0.0  # These tell how the bodies in LRU have ended.

    def begin(self, tier_bytes: int) -> None:
        """Call this before each use."""
        if self.lru.excess > 0 or self._trial.excess > 0:
            self.make_room(0)
        self._won = min(self._won, _MAX_WON * tier_bytes)
        self._lead = max(self._lead * _FADE, -tier_bytes)
        self._variance *= _FADE * _FADE
        self._swings *= _FADE * _FADE
        self._lru_hit *= _FADE
        self._lru_dropped *= _FADE

    def arrived(self, run: Run) -> None:
        """Notes that the run has more blocks on the tier."""
        if run.number not in self._in_heap:
            self._in_heap.add(run.number)
            heappush(self._oldest, run.number)
        self._cheapest.add(run, len(run.blocks) + self._trial.extra_of[run.row])

    def reused(self, progress: Progress, run: Run, count: int, resident: int, above: int) -> None:
        """Notes that a use has taken `count` blocks from the run, of which the tier had some.

        A faster tier had `above` of them, so having those wins nothing. Lacking them still counts
        as a loss: the tier does not get them back, and may be asked for them later.
        """
        lru, trial = self.lru.take(run, count, resident), self._trial.take(run, count, resident)
        self._cheapest.update(run, self._trial.count(run))
        self._won += (_gain(resident, lru, above) + _SPARE_SHARE * lru) * run.size
        self._lru_hit += lru * run.size * (run.number % 2)
        if lead := _gain(0 if progress.trial_missed else trial, lru, above) * run.size:
            old, new = progress.trial_lead, progress.trial_lead + lead
            progress.trial_lead = new
            self._lead += lead
            self._variance += new * new - old * old
            self._swings += abs(new) - abs(old)
        progress.trial_missed |= trial < count and above < count

    def evicted(self, run: Run, count: int) -> None:
        self.lru.shift(run, count)
        self._trial.shift(run, count)

    def removed(self, run: Run) -> None:
        """Notes that blocks of the run have left for a reason that LRU would have obeyed too."""
        for shadow in (self.lru, self._trial):
            if (count := shadow.count(run)) < 0:
                shadow.shift(run, -count)

    def forget(self, run: Run) -> None:
        for shadow in (self.lru, self._trial):
            if extra := shadow.extra_of[run.row]:
                shadow.shift(run, -extra)
        self._cheapest.update(run, 0)
        while self._oldest and self._oldest[0] <= run.number:
            self._in_heap.remove(heappop(self._oldest))

    def make_room(self, size: int) -> None:
        """Cuts both shadows to what the tier will have once it has evicted `size` bytes."""
        lru, trial, runs = self.lru, self._trial, self._history.runs
        while (excess := lru.excess + size) > 0 and self._oldest:
            has = lru.count(run := runs[self._oldest[0]])
            if (count := min(has, -(-excess // run.size))) > 0:
                lru.shift(run, -count)
                self._lru_dropped += count * run.size
            if count == has:
                self._in_heap.remove(heappop(self._oldest))
        while (excess := trial.excess + size) > 0 and (cheapest := self._cheapest.cheapest()):
            run, is_tip = cheapest
            has = trial.count(run)
            trial.shift(run, -(count := min(has, 1 if is_tip else -(-excess // run.size))))
            self._cheapest.update(run, has - count)

    def most_at_stake(self, tier_bytes: int) -> float:
        if self._lead < 0:  # Then LRU's order is the better one.
            return 0
        if self._swings <= 0 or self._variance <= 0:
            return self._won
        swing = self._variance / self._swings / max(1, tier_bytes)
        luck = (_DEVIATIONS + _DEVIATIONS_PER_TIER * swing) * math.sqrt(self._variance)
        # The fewer of its blocks LRU hits, the less of a stake is lost. At half, the loan is 0.
        odds = (self._lru_dropped - self._lru_hit) / (2 * self._lru_hit + 1)
        return self._won + max(0, self._lead - luck) * min(max(0, odds), _MAX_LOAN)

    def save(self) -> NDArray[Any]:
        record = self._lead, self._variance, self._swings, self._lru_hit, self._lru_dropped
        return np.array([self._won, *record])

    def load(self, saved: NDArray[Any]) -> None:
        """The shadows start again from the blocks that the tier gets back."""
        self._won, *record = saved.tolist()
        self._lead, self._variance, self._swings, self._lru_hit, self._lru_dropped = record


def _gain(hits: int, lru: int, above: int) -> int:
    return hits - lru if hits <= lru or above <= lru else max(0, hits - above)
