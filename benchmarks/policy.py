"""The adaptive policy against LRU: in replay, in a live daemon, and what it costs.

Run it from the checkout's root, on the traces that docs/eviction.md names:
python -m benchmarks.policy --conversation FILE --synthetic FILE --agent FILE

With no trace, it runs the part that needs none: the sweep over generated workloads.
"""

import argparse
import math
import os
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np

from tests.support.workloads import SHAPES, trace_of, workload
from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import HEADER, Row, check
from tierd.core.blocks import Handles
from tierd.replay.simulate import Hits, simulate, simulate_tiers
from tierd.replay.trace import Trace, read
from tierd.tiers.disk.drive import data_bytes
from tierd_client import Blocks

POLICIES = ("lru", "adaptive")
PERCENTS = (1, 2, 5, 10, 20)
LRU_HITS = {  # from an independent simulation
    "conversation": (15136, 22865, 56479, 80466, 99632),
    "synthetic": (4644, 9480, 19087, 31973, 47907),
    "agent": (295222, 1165727, 2907814, 3389386, 3477217),
}
GAINS = {
    ("conversation", 1): 2.2,
    ("conversation", 2): 2.0,
    ("conversation", 5): 1.25,
    ("agent", 1): 3.2,
    ("agent", 2): 1.4,
}
LEAST_GAIN, MOST_MS = 0.995, 0.5
LIVE_BLOCKS, BLOCK, PUT_BLOCKS, LIVE_GAIN = 3655, 64 << 10, 16, 1.85
COST_REQUESTS = 2000
CAPACITIES, REQUESTS = (64, 100, 256, 1024), (150, 500, 1500)  # The sweep takes them in turn.
SLICES = 40
TIER_PERCENTS = ((1, 2), (1, 5), (1, 10), (2, 20))  # These are the sizes of RAM and the disk.
LIVE_DISK = 160 << 20  # With blocks of SMALL_BLOCK, that is about 5% of `conversation`.
LIVE_RAM_BLOCKS, SMALL_BLOCK = 1827, 16 << 10


def replayed(name: str, trace: Trace) -> Iterator[Row]:
    slowest = 0.0
    for percent, expected in zip(PERCENTS, LRU_HITS[name]):
        capacity = trace.unique * percent // 100
        lru = int(simulate(trace, "lru", capacity).sum())
        check(lru == expected, f"lru has {lru} hits on {name} at {percent}%, not {expected}")
        start = time.process_time()
        hits = int(simulate(trace, "adaptive", capacity).sum())
        slowest = max(slowest, (time.process_time() - start) * 1e3 / len(trace.chains))
        target = GAINS.get((name, percent), LEAST_GAIN)
        yield Row(f"{name} at {percent}%", hits, "lru", lru, "hits", hits / lru, target)
    what = f"{name}: a request, at the slowest size"
    yield Row(what, slowest, "the budget", MOST_MS, "ms", slowest / MOST_MS, at_most=1)


def on_disk(trace: Trace, policy: str, capacity: int) -> Hits:
    """The hits of both tiers, where the disk has this policy and RAM is a quarter of its size."""
    from_ram, from_disk = simulate_tiers(trace, ("adaptive", capacity // 4), (policy, capacity))
    return from_ram + from_disk


def worst_of(
    what: str,
    cases: Iterable[tuple[Trace, int]],
    replay: Callable[[Trace, str, int], Hits] = simulate,
) -> Iterator[Row]:
    """Replays each trace at its capacity, and reports the one that is worst against LRU."""
    results = [
        [int(replay(trace, policy, capacity).sum()) for policy in ("adaptive", "lru")]
        for trace, capacity in cases
    ]
    ratios = [hits / lru if lru else math.inf for hits, lru in results]
    hits, lru = results[ratios.index(worst := min(ratios))]
    below = sum(ratio < LEAST_GAIN for ratio in ratios)
    what = f"{what}: worst of {len(ratios)}, {below} below"
    yield Row(what, hits, "lru", lru, "hits", worst, LEAST_GAIN)


def sweep(seeds: range) -> Iterator[Row]:
    def cases(*shapes: str) -> Iterator[tuple[Trace, int]]:
        for shape in shapes:
            for seed, (count, size) in zip(seeds, cycle(product(REQUESTS, CAPACITIES))):
                yield workload(shape, size, count, seed), size

    for shape in SHAPES:
        yield from worst_of(shape, cases(shape))
    yield from worst_of("all, on the disk", cases(*SHAPES), on_disk)


def few_agents(trace: Trace, seed: int) -> Iterator[Row]:
    """A few real conversations take turns, in a cache that is about as long as one chain."""
    chance, by_head = random.Random(seed), defaultdict[int, list[Handles]](list)
    for chain in trace.chains:
        by_head[chain.item(0)].append(chain)

    def case() -> tuple[Trace, int]:
        waiting = [deque(each) for each in chance.sample([*by_head.values()], chance.randint(2, 8))]
        chains, stays = [], chance.choice((0, 0.5, 0.9))
        while waiting:
            if chance.random() >= stays:
                chance.shuffle(waiting)
            chains.append(waiting[0].popleft())
            waiting = [each for each in waiting if each]
        return trace_of(chains), max(64, int(chance.uniform(0.5, 2) * np.mean([*map(len, chains)])))

    return worst_of("a few of agent's chains", (case() for _ in range(2 * SLICES)))


def stretches(name: str, trace: Trace, seed: int) -> Iterator[Row]:
    """A short stretch of a real trace leaves the policy the least time to win back a loss."""
    chance = random.Random(seed)

    def case() -> tuple[Trace, int]:
        start = chance.randrange(len(trace.chains) - (count := chance.choice(REQUESTS)))
        return trace_of(trace.chains[start : start + count]), chance.choice((*CAPACITIES, 4096))

    return worst_of(f"stretches of {name}", (case() for _ in range(SLICES)))


def tiers(name: str, trace: Trace) -> Iterator[Row]:
    """Counts the hits of both tiers together, under each policy for the disk."""
    for ram, disk in TIER_PERCENTS:
        upper, size = ("adaptive", trace.unique * ram // 100), trace.unique * disk // 100
        lru, hits = (int(np.sum(simulate_tiers(trace, upper, (each, size)))) for each in POLICIES)
        what = f"{name}, RAM {ram}% and disk {disk}%"
        yield Row(what, hits, "disk with lru", lru, "hits", hits / lru, LEAST_GAIN)


def play(
    chains: list[Handles], daemons: Sequence[ChildDaemon], with_ids: bool, block: int = BLOCK
) -> list[tuple[int, float]]:
    """Gives each request to each daemon in turn, so that noise hits all alike.

    Returns each one's hits, and the processor seconds of its event loop.
    """
    with ExitStack() as stack:
        callers, hits = [], [0] * len(daemons)
        for daemon in daemons:
            client = stack.enter_context(stack.enter_context(daemon).client())
            buffer = client.window(max(map(len, chains)) * block).buffer
            callers.append(partial(request, client.namespace("trace", block), buffer))
        starts = [main_thread_seconds(each.process.pid) for each in daemons]
        for number, chain in enumerate(chains):
            keys = [block.to_bytes(16) for block in chain.tolist()]
            for at, call in enumerate(callers):
                hits[at] += call(keys, str(number) if with_ids else None)
        ends = [main_thread_seconds(each.process.pid) for each in daemons]
        return [(count, end - start) for count, start, end in zip(hits, starts, ends)]


def ram_only(policy: str) -> ChildDaemon:
    return ChildDaemon(LIVE_BLOCKS * BLOCK, 0, None, "--ram-policy", policy)


def request(blocks: Blocks, buffer: memoryview, keys: list[bytes], id: str | None) -> int:
    """A lookup, a get of what it found, and puts of the rest. Returns the hits."""
    size = blocks.block_bytes
    if found := blocks.lookup(keys, request_id=id).prefix:
        found = blocks.get(keys[:found], buffer[: found * size], request_id=id)
    for at in range(found, len(keys), PUT_BLOCKS):
        piece, parent = keys[at : at + PUT_BLOCKS], keys[at - 1] if at else None
        blocks.put(piece, buffer[: len(piece) * size], parent, request_id=id)
    return found


def main_thread_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def live(trace: Trace, with_ids: bool) -> Iterator[Row]:
    lru = int(simulate(trace, "lru", LIVE_BLOCKS).sum())
    ((hits, _),) = play(trace.chains, [ram_only("adaptive")], with_ids)
    what = f"live daemon, {'request ids' if with_ids else 'parent links'}"
    yield Row(what, hits, "lru, replayed", lru, "hits", hits / lru, LIVE_GAIN)


def live_disk(trace: Trace) -> Iterator[Row]:
    ram, disk = LIVE_RAM_BLOCKS, data_bytes(LIVE_DISK, 1 << 30) // SMALL_BLOCK
    flags = [("--disk-policy", policy) for policy in POLICIES]
    daemons = [ChildDaemon(ram * SMALL_BLOCK, LIVE_DISK, None, *each) for each in flags]
    results = play(trace.chains, daemons, True, SMALL_BLOCK)
    for policy, (hits, _) in zip(POLICIES, results):
        expected = int(np.sum(simulate_tiers(trace, ("adaptive", ram), (policy, disk))))
        what = f"live daemon, disk with {policy}"
        yield Row(what, hits, "the same, replayed", expected, "hits", hits / expected)
    lru, adaptive = (seconds * 1e3 / len(trace.chains) for _, seconds in results)
    yield Row("live daemon: a request", adaptive, "disk with lru", lru, "ms", adaptive / lru)


def live_cost(trace: Trace) -> Iterator[Row]:
    chains = trace.chains[:COST_REQUESTS]
    results = play(chains, [ram_only(policy) for policy in POLICIES], True)
    lru, adaptive = (seconds * 1e3 / len(chains) for _, seconds in results)
    yield Row("live daemon: a request", adaptive, "with lru", lru, "ms", adaptive / lru)
    extra = max(0.0, adaptive - lru)
    yield Row(
        "live daemon: over lru", extra, "the budget", MOST_MS, "ms", extra / MOST_MS, at_most=1
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="The adaptive policy against LRU.")
    for name in LRU_HITS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    parts = ("replay", "sweep", "slices", "tiers", "links", "ids", "disk", "cost")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seed", type=int, default=1000, help="the first of the sweep's seeds")
    parser.add_argument("--seeds", type=int, default=24, help="how many it takes for each shape")
    args = parser.parse_args()
    traces = {name: read(path) for name in LRU_HITS if (path := getattr(args, name))}
    known = [("replay", replayed(*each)) for each in traces.items()]
    known += [("sweep", sweep(range(args.seed, args.seed + args.seeds)))]
    known += [("slices", stretches(*each, args.seed)) for each in traces.items()]
    if agent := traces.get("agent"):
        known += [("slices", few_agents(agent, args.seed))]
    known += [("tiers", tiers(*each)) for each in traces.items()]
    if chat := traces.get("conversation"):
        known += [
            ("links", live(chat, False)),
            ("ids", live(chat, True)),
            ("disk", live_disk(chat)),
            ("cost", live_cost(chat)),
        ]
    if not (groups := [rows for name, rows in known if args.only in (None, name)]):
        parser.error("give a trace; the live daemon takes --conversation")
    print(HEADER)
    missed = 0
    for group in groups:
        for row in group:
            line = row.line().replace(".00 hits", " hits   ")
            print(line.replace(f" {row.ratio:.2f} ", f"{row.ratio:.3f} "), flush=True)
            missed += not row.met
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
