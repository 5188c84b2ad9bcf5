"""Seeded traces on which a policy that learns can go wrong: agents, loops, scans and changes.

Each shape is a function of a `Maker`, which knows the cache's capacity. It yields chains without
end. The seed also picks the shape's proportions, so a new seed is a new workload.
"""

import random
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count, cycle, islice

import numpy as np

from tierd.replay.trace import BLOCK_TOKENS, Trace

Chain = list[int]
Chains = Iterator[Chain]


class Maker:
    """Gives out random numbers, and blocks that no chain has had."""

    def __init__(self, capacity: int, seed: str) -> None:
        self.capacity, self.chance, self._ids = capacity, random.Random(seed), count(1)

    def blocks(self, number: float) -> Chain:
        return list(islice(self._ids, max(1, round(number))))

    def share(self, least: float, most: float) -> Chain:
        """New blocks that fill between these shares of the cache."""
        return self.blocks(self.capacity * self.chance.uniform(least, most))


def agents(maker: Maker) -> Chains:
    """A few agents work in bursts. Each extends a chain that is about as long as the cache."""
    chance, system = maker.chance, maker.share(0, 0.15)
    chains = [system + maker.share(0.1, 0.7) for _ in range(chance.randint(2, 6))]
    stays, longest = chance.choice((0, 0.5, 0.8, 0.95)), chance.uniform(0.8, 1.6) * maker.capacity
    partial, at = chance.random() < 0.5, 0
    while True:
        if chance.random() >= stays:
            at = chance.randrange(len(chains))
        if len(chains[at]) > longest:  # The agent replaces its history with a summary.
            chains[at] = system + maker.share(0.1, 0.4)
        elif chance.random() < 0.05:  # It takes back its last steps.
            chains[at] = chains[at][: -chance.randint(1, 1 + len(chains[at]) // 8)]
        chains[at] = chains[at] + maker.blocks(chance.expovariate(100 / maker.capacity))
        yield chains[at] + (maker.blocks(1) if partial else [])
        if chance.random() < 0.1:  # It asks a small question on the side.
            yield system + maker.share(0, 0.05)


def chats(maker: Maker) -> Chains:
    """Many short conversations come back after a pause, among long prompts that mostly do not."""
    chance, system = maker.chance, maker.blocks(1)
    length, pause = maker.capacity / chance.uniform(8, 60), chance.uniform(10, 120)
    waiting: list[tuple[float, Chain]] = []
    for now in count():
        if waiting and waiting[0][0] <= now:
            chain, returns = heappop(waiting)[1] + maker.blocks(chance.uniform(0, 3)), 0.7
        else:
            chain = system + maker.blocks(chance.expovariate(1 / length))
            returns = 0.5 if len(chain) < length else 0.1
        if chance.random() < returns:
            heappush(waiting, (now + pause * chance.lognormvariate(0, 0.8), chain))
        yield chain


def loop(maker: Maker) -> Chains:
    """The same chains come in the same order. Together they nearly fit, or do not."""
    number, total = maker.chance.randint(2, 40), maker.chance.choice((0.7, 0.95, 1.05, 1.5, 3))
    return cycle([maker.share(0.5 * total / number, 1.5 * total / number) for _ in range(number)])


def scans(maker: Maker) -> Chains:
    """A set of chains that fits is in steady use, between scans of chains that come only once."""
    chance = maker.chance
    hot = [maker.share(0.01, 0.07) for _ in range(chance.randint(4, 20))]
    while True:
        for _ in range(chance.randint(10, 80)):
            yield chance.choice(hot)
        for _ in range(chance.randint(5, 60)):
            yield maker.share(0.01, 0.1)


def recent(maker: Maker) -> Chains:
    """The more recent a chain is, the likelier it is to return. No policy beats LRU here."""
    chance, depth = maker.chance, maker.chance.uniform(3, 30)
    stack: list[Chain] = []
    while True:
        at = int(chance.expovariate(1 / depth))
        is_new = at >= len(stack) or chance.random() < 0.2
        stack.insert(0, maker.share(0.2 / depth, 1.2 / depth) if is_new else stack.pop(at))
        yield stack[0]


def documents(maker: Maker) -> Chains:
    """Questions about documents of very unequal popularity, which drifts."""
    chance, number = maker.chance, maker.chance.randint(20, 200)
    texts = [maker.share(0.02, 0.2) for _ in range(number)]
    weights = [1 / rank for rank in range(1, number + 1)]
    while True:
        if chance.random() < 0.03:
            texts = [maker.share(0.02, 0.2), *texts[:-1]]
        yield chance.choices(texts, weights)[0] + maker.share(0, 0.02)


def twice(maker: Maker) -> Chains:
    """Each chain comes back once, soon. So a chain that has been used again is finished."""
    lag = maker.chance.randint(2, 12)
    waiting = [maker.share(0.1 / lag, 0.6 / lag) for _ in range(lag)]
    while True:
        waiting.append(maker.share(0.1 / lag, 0.6 / lag))
        yield waiting[-1]
        yield waiting.pop(0)


STEADY = (agents, chats, loop, scans, recent, documents, twice)


def changes(maker: Maker) -> Chains:
    """One workload gives way to another without warning, again and again."""
    while True:
        yield from islice(maker.chance.choice(STEADY)(maker), maker.chance.randint(60, 500))


def betrayal(maker: Maker) -> Chains:
    """Traffic that rewards leaving LRU's order alternates with traffic that punishes it."""
    chance = maker.chance
    while True:
        for shapes in ((chats, loop, scans), (recent, twice, agents)):
            yield from islice(chance.choice(shapes)(maker), chance.randint(100, 400))


def mixture(maker: Maker) -> Chains:
    """Two workloads share the cache."""
    both = [shape(maker) for shape in maker.chance.sample(STEADY, 2)]
    while True:
        yield next(maker.chance.choice(both))


SHAPES: dict[str, Callable[[Maker], Chains]] = {
    shape.__name__: shape for shape in (*STEADY, changes, betrayal, mixture)
}


def workload(shape: str, capacity: int, requests: int, seed: int) -> Trace:
    chains = islice(SHAPES[shape](Maker(capacity, f"{shape} {seed}")), requests)
    return trace_of([np.array(chain, np.int64) for chain in chains])


def trace_of(chains: list[np.ndarray]) -> Trace:
    """Blocks must be numbered from 1."""
    highest = max(int(chain.max(initial=0)) for chain in chains)
    return Trace(chains, [np.inf] * len(chains), highest, BLOCK_TOKENS)
