"""Runs a trace through a cache that starts empty, and estimates the time that its hits save.

A request hits the leading run of its blocks that is cached. Then all of its blocks are inserted,
and the cache is cut to its capacity.
"""

from heapq import heappop, heappush
from typing import NamedTuple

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


class Node(NamedTuple):
    """The node to size. Bandwidths are bytes a second, and the prefill rate is tokens a second."""

    bytes_per_token: int
    block_tokens: int  # If it is not 0, it overrides what the trace says.
    ram_size: int
    disk_size: int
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
    """The disk gets every block, and serves what RAM lacks. A load slower than prefill saves 0."""
    lengths = np.array([len(chain) for chain in trace.chains]) * trace.block_tokens
    tokens = np.minimum(lengths, trace.input_lengths)
    both = np.maximum(ram, disk)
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
        int((both - ram).sum()),
        trace.requested - int(both.sum()),
        float(tokens.sum() / node.prefill_rate),
        float(saved),
    )
