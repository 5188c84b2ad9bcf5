"""Learns how likely each class of run is to be used again at each age.

This is a life table. A run that is forgotten, or still waiting, counts as having lasted to its
age. A class with little evidence leans on the hazard of all the classes of its kind.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHARED = 0
CLASSES = 33
_BUCKETS = 48  # of age, two to each doubling
_WIDTHS = np.diff(2 ** (np.arange(_BUCKETS + 1) / 2))
_PRIOR_REUSES = 8
_DECAY = 0.99  # at each fit, so that it follows a change in the traffic


def body_class(turn: int, new_blocks: int) -> int:
    return 1 + 8 * min(turn.bit_length(), 3) + min(new_blocks.bit_length(), 7)


@lru_cache(1 << 16)
def bucket(age: int) -> int:
    return min(_BUCKETS, ((1 + age) ** 2).bit_length()) - 1


class Survival:
    """Tables are by class and bucket of age. Evidence is counted in shares of a run."""

    def __init__(self) -> None:
        self.reused = np.zeros((CLASSES, _BUCKETS))
        self.lost = np.zeros((CLASSES, _BUCKETS))
        # Expected hits for each block and unit of time, if kept for the best length of time.
        self.worth: list[list[float]] = self.lost.tolist()
        self.chance = np.ones((CLASSES, _BUCKETS))

    def fit(self, classes: NDArray[Any], ages: NDArray[Any], shares: NDArray[Any]) -> None:
        """The arguments describe the runs that are still waiting."""
        buckets = np.minimum(2 * np.log2(1 + ages), _BUCKETS - 1).astype(np.int64)
        waiting = np.bincount(classes * _BUCKETS + buckets, shares, self.lost.size)
        hazard = self._hazard(self.lost + waiting.reshape(self.lost.shape))
        worth = np.empty_like(hazard)
        totals = np.zeros((_BUCKETS, 2, CLASSES))  # hits and time, until the end of each bucket
        gains = np.stack((hazard.T, (1 - hazard.T / 2) * _WIDTHS[:, None]), axis=1)
        stays = 1 - hazard.T
        for age in reversed(range(_BUCKETS)):
            later = totals[age:]
            later *= stays[age]
            later += gains[age]
            worth[:, age] = (later[:, 0] / later[:, 1]).max(axis=0)
            self.chance[:, age] = totals[-1, 0]
        self.worth = worth.tolist()
        self.reused *= _DECAY
        self.lost *= _DECAY

    def _hazard(self, censored: NDArray[Any]) -> NDArray[Any]:
        reused = self.reused
        at_risk = (reused + censored)[:, ::-1].cumsum(axis=1)[:, ::-1] - censored / 2
        base = np.empty_like(reused)
        for kind in (slice(SHARED, SHARED + 1), slice(SHARED + 1, CLASSES)):
            base[kind] = reused[kind].sum(axis=0) / (at_risk[kind].sum(axis=0) + 1)
        prior = base * ((reused.sum(axis=1) + 2) / ((base * at_risk).sum(axis=1) + 2))[:, None]
        hazard = prior * (reused + _PRIOR_REUSES) / (prior * at_risk + _PRIOR_REUSES)
        capped: NDArray[Any] = np.minimum(hazard, 0.99)
        return capped
