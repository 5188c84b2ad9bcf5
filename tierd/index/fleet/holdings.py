"""What the fleet index says about a list of blocks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Mask, Tier, leading
from tierd.index.fleet.layout import CROWDED_GPU, CROWDED_STORED, HOLDER

_MAX_RUNS = 128  # that are worked out, of the holders that list the most


class Run(NamedTuple):
    """The start of a chain, on one node or in one of its engines."""

    life: int
    pod: int
    tier: Tier  # the slowest in it
    prefix: int
    on_disk: list[int]  # how many blocks, in each namespace


class Holdings(NamedTuple):
    flags: NDArray[np.uint8]  # for each block
    holders: NDArray[Any]
    at: NDArray[np.intp]  # the block that each holder holds

    @classmethod
    def parse(
        cls,
        count: int,
        positions: Iterable[NDArray[np.intp]],
        replies: Iterable[Sequence[bytes | None]],
    ) -> Self:
        """A damaged value counts as none."""
        found = [
            (at, value)
            for some, values in zip(positions, replies)
            for at, value in zip(some.tolist(), values)
            if value and len(value) % HOLDER.itemsize == 1
        ]
        places, flags = np.array([at for at, _ in found], np.intp), np.zeros(count, np.uint8)
        flags[places] = [value[0] for _, value in found]
        holders = np.frombuffer(b"".join([value[1:] for _, value in found]), HOLDER)
        at = places.repeat([len(value) // HOLDER.itemsize for _, value in found])
        known = (holders["tier"] >= Tier.GPU) & (holders["tier"] <= Tier.DISK)
        return cls(flags, holders[known], at[known])

    @classmethod
    def joined(cls, parts: Sequence["Holdings"]) -> Self:
        """Of lists of blocks that follow one another."""
        flags, holders, at = zip(*parts)
        starts = accumulate(map(len, flags), initial=0)
        at = tuple(each + start for each, start in zip(at, starts))
        return cls(np.concatenate(flags), np.concatenate(holders), np.concatenate(at))

    def without(self, life: int) -> Self:
        others = self.holders["life"] != life
        return self._replace(holders=self.holders[others], at=self.at[others])

    def stores(self, wanted: Mask) -> list[int]:
        """The lives of the nodes that store any of the wanted blocks. Most first, then in RAM."""
        chosen = self.holders[wanted[self.at] & (self.holders["tier"] != Tier.GPU)]
        lives, which = np.unique(chosen["life"], return_inverse=True)
        score = np.bincount(which, 1 + (chosen["tier"] == Tier.RAM) / (len(wanted) + 1))
        luck = np.random.random(len(lives)) / (len(wanted) + 2)  # so that equals share the load
        return list(lives[np.argsort(-score - luck)].tolist())

    def runs(self, namespaces: int) -> list[Run]:
        """For blocks that are one chain in each of several namespaces, back to back."""
        holders = self.holders
        on_gpu = holders["tier"] == Tier.GPU
        engine = (holders["pod"] | np.uint32(1)) * on_gpu  # 0 for the node's own tiers
        who = holders["life"].astype(np.uint64) << np.uint64(32) | engine
        order = np.argsort(who)
        _, starts, counts = np.unique(who[order], return_index=True, return_counts=True)
        runs = (
            self._run(order[starts[each] : starts[each] + counts[each]], namespaces)
            for each in np.argsort(-counts)[:_MAX_RUNS]
        )
        return [run for run in runs if run]

    def _run(self, chosen: NDArray[np.intp], namespaces: int) -> Run | None:
        holders, at = self.holders[chosen], self.at[chosen]
        tiers = np.zeros((namespaces, len(self.flags) // namespaces), np.uint8)
        tiers.flat[at] = holders["tier"]
        # A crowded block lists only some holders. Leaves go before trunks, so a holder of a later
        # block is taken to have it too.
        flag = CROWDED_GPU if holders["tier"][0] == Tier.GPU else CROWDED_STORED
        crowded = (self.flags & flag != 0).reshape(tiers.shape)
        reach = leading(((tiers != Tier.NONE) | crowded).all(axis=0))
        if not len(listed := np.flatnonzero(tiers[:, :reach].any(axis=0))):
            return None
        tiers = tiers[:, : listed[-1] + 1]
        last = holders[at % crowded.shape[1] == listed[-1]][0]
        on_disk = (tiers == Tier.DISK).sum(axis=1).tolist()
        return Run(int(last["life"]), int(last["pod"]), Tier(tiers.max()), tiers.shape[1], on_disk)
