"""Runs a trace through a cache that starts empty, and estimates the time that its hits save.

A request hits the leading run of its blocks that is cached. Then all of its blocks are inserted,
and the cache is cut to its capacity.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, Mask, distinct, leading, runs, without_repeats
from tierd.policy import POLICIES
from tierd.policy.base import Above, Facts, Use
from tierd.replay.trace import Trace

Hits = NDArray[np.int64]  # It holds the number of blocks that each request hit.

NAMES = (*POLICIES, "belady")


class Cache:
    """One tier under one of the daemon's policies. Each block has a size of 1, and none is held."""

    def __init__(self, trace: Trace, policy: str, capacity: int) -> None:
        self._parent, size, holds = np.zeros((3, trace.unique + 1), np.int32)
        size[:] = 1
        self._facts = Facts(self._parent, size, holds)
        self._policy = POLICIES[policy](self._facts, 0)
        self.has = np.zeros(trace.unique + 1, bool)
        self._excess = -capacity

    def request(self, chain: Handles) -> list[Handles]:
        """Uses a chain of distinct blocks, and stores those that it lacks. Returns the victims."""
        self._policy.learn(Use(), chain)
        self._add(chain, ~self.has[chain], stranded=False)
        self._policy.use(chain)
        return self._evict()

    def _add(self, chain: Handles, missing: Mask, stranded: bool) -> None:
        new = chain[missing]
        self._parent[new] = np.concatenate(([0], chain))[:-1][missing]
        self._policy.add(new, stranded)
        self.has[new] = True
        self._excess += len(new)

    def _evict(self) -> list[Handles]:
        evicted = []
        while self._excess > 0:
            victims = self._policy.evict(self._excess, self._excess)
            assert victims is not None
            self.has[victims] = False
            self._excess -= len(victims)
            evicted.append(victims)
        return evicted


class Disk(Cache):
    """A tier below RAM. As in the daemon, a get fills only RAM, and a put goes to both tiers."""

    def __init__(self, trace: Trace, policy: str, capacity: int, ram: Cache) -> None:
        super().__init__(trace, policy, capacity)
        self._ram, self._facts.above = ram, Above(ram.has, ram._facts.holds)
        self._stranded = np.zeros(trace.unique + 1, bool)

    def request_both(self, chain: Handles, hits: int) -> None:
        """Gets the first `hits` of these distinct blocks, and puts the rest."""
        self._policy.learn(Use(), chain)
        for_ram = self._ram.has[chain] | ~self.has[chain]  # A put skips what only the disk has.
        for_ram[:hits] = True
        for victims in self._ram.request(chain[for_ram]):
            self._policy.released(victims)
        kept, missing = chain[self.has[chain]], ~self.has[chain]
        missing[:hits] = self._stranded[kept] = False
        # If it has evicted the block before the new ones, they are the next to go.
        stranded = bool(hits and self._stranded[chain[hits - 1]])
        self._stranded[chain[missing]] = stranded
        self._add(chain, missing, stranded)
        self._policy.use(kept if stranded else chain[self.has[chain]])
        for victims in self._evict():
            self._stranded[victims] = True


def simulate(trace: Trace, policy: str, capacity: int) -> Hits:
    if policy == "belady":
        return _belady(trace, capacity)
    cache, hits = Cache(trace, policy, capacity), []
    for chain in trace.chains:
        hits.append(leading(cache.has[chain]))
        cache.request(without_repeats(chain))
    return np.array(hits, np.int64)


def simulate_tiers(trace: Trace, ram: tuple[str, int], disk: tuple[str, int]) -> tuple[Hits, Hits]:
    """Takes each tier's policy and capacity. Returns the hits that each tier serves.

    A request hits the leading blocks that either tier has.
    """
    if ram[0] == "belady":  # It plans for one tier that stores every block, so each runs alone.
        from_ram = simulate(trace, *ram)
        return from_ram, np.maximum(0, simulate(trace, *disk) - from_ram)
    upper, served = Cache(trace, *ram), []
    lower = Disk(trace, *disk, upper)
    for chain in trace.chains:
        in_ram = upper.has[chain]
        hits = leading(in_ram | lower.has[chain])
        served.append((count := int(np.count_nonzero(in_ram[:hits])), hits - count))
        lower.request_both(without_repeats(chain), len(without_repeats(chain[:hits])))
    from_ram, from_disk = np.array(served, np.int64).reshape(-1, 2).T
    return from_ram, from_disk


def _belady(trace: Trace, capacity: int) -> Hits:
    """Belady's policy knows the future. It evicts what is needed last, tails of chains first."""
    cached, excess, hits = np.zeros(trace.unique + 1, bool), -capacity, []
    # The heap's top is the piece needed last. An entry goes stale once its next use has passed,
    # but it then sorts after every live entry, so it is never popped.
    pieces: list[tuple[int, int, int, Handles]] = []
    for now, (chain, next_use) in enumerate(zip(trace.chains, _next_uses(trace))):
        hits.append(leading(cached[chain]))
        if not len(chain):
            continue
        first = distinct(chain)
        chain, next_use = chain[first], next_use[first]
        excess += int((~cached[chain]).sum())
        cached[chain] = True
        for start, stop in runs(next_use[1:] == next_use[:-1]):
            heappush(pieces, (-int(next_use[start]), -start, now, chain[start:stop]))
        while excess > 0:
            when, depth, used, piece = heappop(pieces)
            if len(piece) > excess:
                heappush(pieces, (when, depth, used, piece[:-excess]))
                piece = piece[-excess:]
            cached[piece] = False
            excess -= len(piece)
    return np.array(hits, np.int64)


def _next_uses(trace: Trace) -> list[NDArray[np.int64]]:
    upcoming, found = np.full(trace.unique + 1, len(trace.chains)), []
    for now in reversed(range(len(trace.chains))):
        found.append(upcoming[trace.chains[now]])
        upcoming[trace.chains[now]] = now
    return found[::-1]


class Node(NamedTuple):
    """The node to size. Bandwidths are bytes a second, and the prefill rate is tokens a second."""

    bytes_per_token: int
    block_tokens: int  # If it is not 0, it overrides what the trace says.
    ram_size: int
    disk_size: int
    disk_policy: str
    ram_bandwidth: int
    disk_bandwidth: int
    prefill_rate: float


class Saving(NamedTuple):
    """Where a trace's blocks would come from, and how much time that would save."""

    ram_hits: int
    disk_hits: int
    misses: int
    prefill_seconds: float  # This is the time that prefill takes with no cache.
    saved_seconds: float  # The time to load the hits is already subtracted.


def saving(trace: Trace, ram: Hits, disk: Hits, node: Node) -> Saving:
    """Takes the hits that each tier serves. A load that is slower than prefill saves nothing."""
    lengths = np.array([len(chain) for chain in trace.chains]) * trace.block_tokens
    tokens = np.minimum(lengths, trace.input_lengths)
    both = ram + disk
    from_ram = np.minimum(ram * trace.block_tokens, tokens)
    from_disk = np.minimum(both * trace.block_tokens, tokens) - from_ram
    saved = sum(
        loaded.sum() * max(0, 1 / node.prefill_rate - node.bytes_per_token / bandwidth)
        for loaded, bandwidth in (
            (from_ram, node.ram_bandwidth),
            (from_disk, min(node.ram_bandwidth, node.disk_bandwidth)),
        )
    )
    return Saving(
        int(ram.sum()),
        int(disk.sum()),
        trace.requested - int(both.sum()),
        float(tokens.sum() / node.prefill_rate),
        float(saved),
    )
