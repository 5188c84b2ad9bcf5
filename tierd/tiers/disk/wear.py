"""Decides what is worth writing when the disk cannot, or should not, take everything.

The less room is left, the higher a chain's chance of reuse must rank among recent puts. The blocks
that are least likely to be reused are thus skipped first.
"""

import math
import time
from collections import deque

from tierd.runtime import metrics

_DAY = 86_400
_BURST = 1 / 24  # This share of a day's budget may be saved up.
_CALM = 0.5  # Nothing is skipped until this share of the room is used.


class WriteThrottle:
    """Admits writes within a daily budget, which is a token bucket, and within the queue's room."""

    def __init__(self, budget: int | None) -> None:
        """`budget` is in bytes per day."""
        self._saved = self._burst = math.inf
        self._rate, self._since = 0.0, time.monotonic()
        self._recent: deque[tuple[float, int]] = deque(maxlen=256)
        self.set_budget(budget)

    def set_budget(self, budget: int | None) -> None:
        """What has been spent counts against the new budget too, up to all that it can save."""
        spent = self._burst - self.allowance if self._rate else 0
        self.budget, self._burst = budget, budget * _BURST if budget else math.inf
        self._rate = budget * (1 - _BURST) / _DAY if budget else 0
        self._saved, self._since = max(0, self._burst - spent), time.monotonic()

    @property
    def allowance(self) -> float:
        now = time.monotonic()
        self._saved = min(self._burst, self._saved + (now - self._since) * self._rate)
        self._since = now
        return self._saved

    @property
    def is_calm(self) -> bool:
        """Whether so much of the budget is left that other writes would cost no put its own."""
        return self.allowance >= self._burst * (1 + _CALM) / 2

    def spend(self, size: int) -> None:
        """The debt is capped: Demote spends without asking, and must not stop writes for days."""
        self._saved = max(self._saved - size, -self._burst)

    def admit(self, chance: float, count: int, stride: int, room: float, limit: float) -> int:
        """Returns how many leading blocks to write, with `room` of `limit` bytes left to queue."""
        self._recent.append((chance, count * stride))
        bounds = ("budget", self.allowance, self._burst), ("behind", room, limit)
        for reason, left, whole in bounds:
            if whole < math.inf:
                fitting = int(left // stride) if self._is_worth(chance, 1 - left / whole) else 0
                fitting = max(fitting, int(left >= whole))  # A huge block must get its turn too.
                if fitting < count:
                    metrics.SKIPPED_WRITES.labels(reason).inc(count - fitting)
                    count = fitting
        return count

    def _is_worth(self, chance: float, pressure: float) -> bool:
        """Whether the chance ranks high enough among recent puts, with this share of room used."""
        no_better = sum(size for other, size in self._recent if other <= chance)
        return no_better >= (pressure - _CALM) / (1 - _CALM) * sum(size for _, size in self._recent)
