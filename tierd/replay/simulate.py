"""Runs a trace through a cache that starts empty.

A request hits the leading run of its blocks that is cached. Then all of its blocks are inserted,
and the cache is cut to its capacity.
"""

from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles, distinct, leading, runs
from tierd.policy import POLICIES
from tierd.policy.base import Facts, Use
from tierd.replay.trace import Trace

Hits = NDArray[np.int64]  # It holds the number of blocks that each request hit.

NAMES = (*POLICIES, "belady")


def simulate(trace: Trace, policy: str, capacity: int) -> Hits:
    return _belady(trace, capacity) if policy == "belady" else _online(trace, policy, capacity)


def _online(trace: Trace, name: str, capacity: int) -> Hits:
    parent, size, holds = np.zeros((3, trace.unique + 1), np.int32)
    size[:] = 1
    policy = POLICIES[name](Facts(parent, size, holds), 0)
    cached, excess, hits = np.zeros(trace.unique + 1, bool), -capacity, []
    for chain in trace.chains:
        hits.append(leading(cached[chain]))
        chain = chain[distinct(chain)]
        missing = ~cached[chain]
        new = chain[missing]
        parent[new] = np.concatenate(([0], chain))[:-1][missing]
        policy.learn(Use(), chain)
        policy.add(new, stranded=False)
        policy.use(chain)
        cached[new] = True
        excess += len(new)
        while excess > 0:
            victims = policy.evict(excess, excess)
            assert victims is not None  # A replay holds no blocks.
            cached[victims] = False
            excess -= len(victims)
    return np.array(hits, np.int64)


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
