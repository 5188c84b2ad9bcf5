"""Decides what is worth writing when the disk cannot, or should not, take everything.

As room runs out it asks for an ever higher chance of reuse, ranked among recent puts, so the blocks
that are least likely to return are skipped first.
"""

import math
import time
from collections import deque

from tierd.runtime import metrics

_DAY = 86_400
_BURST = 1 / 24  # of a day's budget may be saved up
_CALM = 0.5  # below this pressure nothing is skipped


class Wear:
    def __init__(self, budget: int | None) -> None:
        """`budget` is in bytes per day."""
        self._burst = budget * _BURST if budget else math.inf
        self._rate = budget * (1 - _BURST) / _DAY if budget else 0
        self._saved, self._since = self._burst, time.monotonic()
        self._recent: deque[tuple[float, int]] = deque(maxlen=256)

    @property
    def allowance(self) -> float:
        now = time.monotonic()
        self._saved = min(self._burst, self._saved + (now - self._since) * self._rate)
        self._since = now
        return self._saved

    def spend(self, size: int) -> None:
        """Demote spends without asking, but must not stop all other writes for days."""
        self._saved = max(self._saved - size, -self._burst)

    def admit(self, chance: float, count: int, stride: int, room: float, limit: float) -> int:
        """How many leading blocks of a run to write, with `room` of `limit` bytes left to queue."""
        self._recent.append((chance, count * stride))
        for reason, left, whole in (
            ("budget", self.allowance, self._burst),
            ("behind", room, limit),
        ):
            if whole < math.inf:
                fitting = (
                    max(0, int(left // stride)) if self._ranks(chance, 1 - left / whole) else 0
                )
                fitting = max(fitting, left >= whole)  # or a large block would never be written
                if fitting < count:
                    metrics.SKIPPED_WRITES.labels(reason).inc(count - fitting)
                    count = fitting
        return count

    def _ranks(self, chance: float, pressure: float) -> bool:
        no_better = sum(size for other, size in self._recent if other <= chance)
        return no_better >= (pressure - _CALM) / (1 - _CALM) * sum(size for _, size in self._recent)
