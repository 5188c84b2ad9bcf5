"""One round on one system: put fresh blocks, look them up, get them, and check the bytes."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.peers.base import Store, check
from benchmarks.peers.rows import Operation, Shape

_MIN_LOOKUPS = 32  # Fewer would end too soon to time, so a round with few chains repeats them.


class Rounds:
    """Runs rounds of one shape. The seed is fixed, so all systems get the same bytes and ids."""

    def __init__(self, store: Store, shape: Shape) -> None:
        self.shape, self._store = shape, store
        self._random = np.random.default_rng(0)
        self._source, self._target = (memory.view(np.uint64) for memory in store.open(shape))
        self._source[:] = self._random.bit_generator.random_raw(self._source.shape)

    def run(self) -> dict[Operation, float]:
        """Returns each operation's seconds for one call."""
        self._store.clear()
        self._source += 1  # Bytes left over from the last round must fail the check.
        self._target.fill(0)
        source_ids = np.arange(self.shape.blocks)
        target_ids = self._random.permutation(source_ids) if self.shape.paged else source_ids
        by_call = (ids.reshape(self.shape.calls, -1).tolist() for ids in (source_ids, target_ids))
        chains = list(map(self._store.chain, *by_call))
        repeats = max(1, _MIN_LOOKUPS // len(chains))
        seconds: dict[Operation, float] = {
            "put": _mean_seconds([chain.put for chain in chains], "put"),
            "lookup": _mean_seconds([chain.lookup for chain in chains] * repeats, "lookup"),
            "get": _mean_seconds([chain.get for chain in chains], "get"),
        }
        for source, target in zip(self._source, self._target):
            got = target[target_ids] if self.shape.paged else target
            check(np.array_equal(got, source), "a get returns the bytes that were put")
        return seconds


def _mean_seconds(calls: list[Callable[[], bool]], operation: Operation) -> float:
    start = time.perf_counter()
    results = [call() for call in calls]
    seconds = time.perf_counter() - start
    check(all(results), f"a {operation} succeeds for every key")
    return seconds / len(calls)
