"""Estimates how likely each class of run is to be used again at each age, and so what it is worth.

The model is a life table, indexed by class and bucket of age. Evidence is counted in shares of a
run. A run that is forgotten, or still waiting, counts as having lasted to its age.

There are too many classes for each to learn alone. So a body's hazard rate, its chance of reuse
within one bucket, starts as that of all the bodies. Each of its traits then scales that rate by
what all bodies with that trait have shown.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd.policy.base import Learned

Table = NDArray[np.float64]

MAX_AGE = 16_384  # Ages are counted in uses.
BUCKETS = 29  # Ages fall into buckets, two for each doubling.
BUCKET_OF = (2 * np.log2(1 + np.arange(MAX_AGE + 1))).astype(np.int64)
_WIDTHS = np.diff(2 ** (np.arange(BUCKETS + 1) / 2))
_DISTANCES = np.arange(BUCKETS) - np.arange(BUCKETS)[:, None]
_NEAR, _WIDE = np.exp(-(_DISTANCES**2) / 2), np.exp(-(_DISTANCES**2) / 8)

SHARED = 0  # This is the class of all shared runs. The others are those of bodies.
ANY_BODY = 1  # This class has no runs. A new class takes its worth, until the next fit.
MAX_CLASSES = 1280  # The traits have fewer combinations than this.
_DECAY = 0.995  # Each fit fades the evidence, so that the model follows a change in the traffic.
# Each prior weighs as much as this many observed reuses.
_TRAIT_PRIOR, _TRAIT_AGE_PRIOR, _CLASS_PRIOR = 2, 12, 16


class ReuseModel:
    """One tenant's evidence, and the estimates from the last fit.

    A class is known by its row in the tables. A body's last block, its tip, is counted apart:
    where prompts end in a partial block, or in text that the next turn rewrites, it seldom returns.
    """

    def __init__(self) -> None:
        self.reused = np.zeros((MAX_CLASSES, BUCKETS))
        self.forgotten = np.zeros((MAX_CLASSES, BUCKETS))
        self.bodies_reused = self.tips_reused = 0.0
        self.chance = np.ones((2, BUCKETS))
        self.classes: dict[tuple[int, ...], int] = {}  # The keys are the traits of bodies.
        self._waiting: NDArray[Any] = np.zeros((2, BUCKETS))  # These awaited a reuse at the fit.

    def chance_of(self, kind: int, age: int) -> float:
        return float(self.chance[kind if kind < len(self.chance) else ANY_BODY, BUCKET_OF[age]])

    def fit(
        self, classes: NDArray[Any], ages: NDArray[Any], shares: NDArray[Any]
    ) -> NDArray[np.float32]:
        """Updates `chance`. The arguments describe the runs that await a reuse.

        Returns each class's worth at each age, for its tips and for its runs. Worth is the expected
        hits per block and unit of time, if the block is kept for the best duration.
        """
        count = len(self.classes) + 2
        waiting = np.bincount(classes * BUCKETS + BUCKET_OF[ages], shares, count * BUCKETS)
        self._waiting = waiting.reshape(count, BUCKETS)
        reused, forgotten = self.reused[:count], self.forgotten[:count]
        worth, self.chance = _worth_and_chance(self._hazard(reused, forgotten + self._waiting))
        tip_share = min(1, (self.tips_reused + 1) / (self.bodies_reused + 1))
        reused *= _DECAY
        forgotten *= _DECAY
        self.bodies_reused *= _DECAY
        self.tips_reused *= _DECAY
        return np.stack((worth * tip_share, worth), axis=1).astype(np.float32)

    def save(self) -> dict[str, NDArray[Any]]:
        count = len(self.classes) + 2
        waiting = np.pad(self._waiting, ((0, count - len(self._waiting)), (0, 0)))
        evidence = np.stack((self.reused[:count], self.forgotten[:count], waiting))
        return {
            "traits": np.array(list(self.classes), np.uint8).reshape(-1, 4),
            "evidence": evidence.astype(np.float32),
            "tips": np.array([self.bodies_reused, self.tips_reused]),
        }

    def load(self, learned: Learned, with_runs: bool) -> None:
        """Without their runs, the shares that were waiting count as forgotten."""
        self.classes = {tuple(each): at for at, each in enumerate(learned["traits"].tolist(), 2)}
        reused, forgotten, waiting = learned["evidence"]
        self.reused[: len(reused)] = reused
        self.forgotten[: len(reused)] = forgotten if with_runs else forgotten + waiting
        self.bodies_reused, self.tips_reused = learned["tips"].tolist()

    def _hazard(self, reused: Table, censored: Table) -> Table:
        at_risk = (reused + censored)[:, ::-1].cumsum(axis=1)[:, ::-1] - censored / 2
        hazard = np.empty_like(reused)
        for rows in (slice(SHARED, ANY_BODY), slice(ANY_BODY, None)):
            seen, exposed = reused[rows].sum(axis=0), at_risk[rows].sum(axis=0)
            hazard[rows] = _blurred(seen, _NEAR) / (_blurred(exposed, _NEAR) + 1)
        for levels in np.array(list(self.classes), np.int64).T:
            seen, expected = _by_level(levels, reused[2:], hazard[2:] * at_risk[2:])
            overall = _ratio(seen, expected, _TRAIT_PRIOR)
            seen, expected = _blurred(seen, _WIDE), _blurred(expected, _WIDE) * overall
            by_age = (seen + _TRAIT_AGE_PRIOR) / (expected + _TRAIT_AGE_PRIOR)
            hazard[2:] *= (overall * by_age)[levels]
        capped: Table = np.minimum(hazard * _ratio(reused, hazard * at_risk, _CLASS_PRIOR), 0.99)
        return capped


def _blurred(table: Table, weights: Table) -> Table:
    """Lets neighbouring ages share their evidence. Unlike `@`, `einsum` starts no threads."""
    blurred: Table = np.einsum("...a,ab->...b", table, weights)
    return blurred


def _by_level(levels: NDArray[np.int64], *tables: Table) -> list[Table]:
    """Adds up the rows of the classes that have the same level of a trait."""
    cells = (levels[:, None] * BUCKETS + np.arange(BUCKETS)).ravel()
    sums = (np.bincount(cells, table.ravel()) for table in tables)
    return [each.reshape(-1, BUCKETS).astype(np.float64, copy=False) for each in sums]


def _ratio(seen: Table, expected: Table, prior: float) -> Table:
    """By what factor each row was reused more than expected. Little evidence gives about 1."""
    ratio: Table = (seen.sum(axis=1) + prior) / (expected.sum(axis=1) + prior)
    return ratio[:, None]


def _worth_and_chance(hazard: Table) -> tuple[Table, Table]:
    hazard = np.ascontiguousarray(hazard.T)
    worth, chance = np.empty_like(hazard), np.empty_like(hazard)
    # These sum the hits and the time from the present age to each bucket's end.
    totals = np.zeros((BUCKETS, 2, hazard.shape[1]), np.float32)
    gains = np.stack((hazard, (1 - hazard / 2) * _WIDTHS[:, None]), axis=1).astype(np.float32)
    stays = (1 - hazard).astype(np.float32)
    for age in reversed(range(BUCKETS)):
        later = totals[age:]
        later *= stays[age]
        later += gains[age]
        worth[age], chance[age] = (later[:, 0] / later[:, 1]).max(axis=0), totals[-1, 0]
    return worth.T, chance.T
