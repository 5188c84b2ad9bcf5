"""The adaptive policy against LRU: in replay, in a live daemon, and what it costs.

Run it from the checkout's root, on the traces that docs/eviction.md names:
python -m benchmarks.policy --conversation FILE --synthetic FILE --agent FILE
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import HEADER, Row, check
from tierd.core.blocks import Handles
from tierd.replay.simulate import simulate
from tierd.replay.trace import Trace, read
from tierd_client import Blocks, Client

PERCENTS = (1, 2, 5, 10, 20)
LRU_HITS = {  # from an independent simulation
    "conversation": (15136, 22865, 56479, 80466, 99632),
    "synthetic": (4644, 9480, 19087, 31973, 47907),
    "agent": (295222, 1165727, 2907814, 3389386, 3477217),
}
GAINS = {("conversation", 1): 1.95, ("conversation", 2): 1.8, ("agent", 1): 3.2, ("agent", 2): 1.4}
LEAST_GAIN, MOST_MS = 0.995, 0.5
LIVE_BLOCKS, BLOCK, PUT_BLOCKS, LIVE_GAIN = 3655, 64 << 10, 16, 1.7
COST_REQUESTS = 2000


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


def play(chains: list[Handles], policies: Sequence[str], with_ids: bool) -> list[tuple[int, float]]:
    """Gives each request to a daemon for each policy in turn, so that noise hits all alike.

    Returns each one's hits, and the processor seconds of its event loop.
    """
    with ExitStack() as stack:
        daemons, callers, hits = [], [], [0] * len(policies)
        for policy in policies:
            daemon = ChildDaemon(LIVE_BLOCKS * BLOCK, 0, None, "--ram-policy", policy)
            daemons.append(stack.enter_context(daemon))
            client = stack.enter_context(Client(daemon.address, timeout=60))
            buffer = client.window(max(map(len, chains)) * BLOCK).buffer
            callers.append(partial(request, client.namespace("trace", BLOCK), buffer))
        starts = [main_thread_seconds(each.process.pid) for each in daemons]
        for number, chain in enumerate(chains):
            keys = [block.to_bytes(16) for block in chain.tolist()]
            for at, call in enumerate(callers):
                hits[at] += call(keys, str(number) if with_ids else None)
        ends = [main_thread_seconds(each.process.pid) for each in daemons]
        return [(count, end - start) for count, start, end in zip(hits, starts, ends)]


def request(blocks: Blocks, buffer: memoryview, keys: list[bytes], id: str | None) -> int:
    """A lookup, a get of what it found, and puts of the rest. Returns the hits."""
    if found := blocks.lookup(keys, request_id=id).prefix:
        found = blocks.get(keys[:found], buffer[: found * BLOCK], request_id=id)
    for at in range(found, len(keys), PUT_BLOCKS):
        piece, parent = keys[at : at + PUT_BLOCKS], keys[at - 1] if at else None
        blocks.put(piece, buffer[: len(piece) * BLOCK], parent, request_id=id)
    return found


def main_thread_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def live(trace: Trace, with_ids: bool) -> Iterator[Row]:
    lru = int(simulate(trace, "lru", LIVE_BLOCKS).sum())
    ((hits, _),) = play(trace.chains, ["adaptive"], with_ids)
    what = f"live daemon, {'request ids' if with_ids else 'parent links'}"
    yield Row(what, hits, "lru, replayed", lru, "hits", hits / lru, LIVE_GAIN)


def live_cost(trace: Trace) -> Iterator[Row]:
    chains = trace.chains[:COST_REQUESTS]
    results = play(chains, ["lru", "adaptive"], True)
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
    parser.add_argument("--only", choices=("replay", "links", "ids", "cost"))
    args = parser.parse_args()
    traces = {name: read(path) for name in LRU_HITS if (path := getattr(args, name))}
    known = [("replay", replayed(*each)) for each in traces.items()]
    if chat := traces.get("conversation"):
        known += [
            ("links", live(chat, False)),
            ("ids", live(chat, True)),
            ("cost", live_cost(chat)),
        ]
    if not (groups := [rows for name, rows in known if args.only in (None, name)]):
        parser.error("give a trace; the live daemon takes --conversation")
    print(HEADER)
    missed = 0
    for group in groups:
        for row in group:
            print(row.line().replace(".00 hits", " hits   "), flush=True)
            missed += not row.met
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
