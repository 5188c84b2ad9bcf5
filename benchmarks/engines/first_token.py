"""The time to first token of one long prompt: recomputed, missed in tierd, and loaded from it.

python -m benchmarks.engines.first_token PLAIN_URL TIERD_URL

The engine with tierd needs VLLM_SERVER_DEV_MODE=1, so that its own cache can be emptied.
Each prompt goes to both engines, first to one and next time to the other, so that drift cancels.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from statistics import mean, median, stdev

from benchmarks.engines.server import Server

SOONER, MISS_COST = 17, 0.03
IN_MODEL = "in the model"
_HITS = 2  # for each prompt

Clocks = Callable[[Server], dict[str, float]]  # more running totals of seconds, by name


def first_token(server: Server, prompt: list[int]) -> float:
    return server.stream("/v1/completions", 1, prompt=prompt).arrivals[0]


def with_error(values: Sequence[float]) -> str:
    error = f" ± {stdev(values) / len(values) ** 0.5:.2%}" if len(values) > 1 else ""
    return f"{mean(values):+.2%}{error}"


def forget(server: Server) -> None:
    time.sleep(0.2)  # for the request to give up its blocks
    with server.open("/reset_prefix_cache", {}) as response:
        if not json.load(response)["success"]:
            raise SystemExit(f"{server.url} is busy, and kept its own cache")


def main(arguments: list[str] | None = None, clocks: Clocks = lambda _: {}) -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plain", type=Server)
    parser.add_argument("tierd", type=Server)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args(arguments)

    times: dict[str, list[float]] = {"recomputed": [], "miss": [], "hit": []}
    spent: dict[str, dict[str, list[float]]] = {"recomputed": {}, "miss": {}}
    sides = [("recomputed", given.plain), ("miss", given.tierd)]
    for _, server in sides:
        first_token(server, random.choices(range(1000, 20_000), k=256))
    for _ in range(given.rounds):
        prompt = random.choices(range(1000, 20_000), k=given.tokens)
        for name, server in sides:
            before = clocks(server)
            times[name].append(first_token(server, prompt))
            time.sleep(1)  # for the stores to end
            for clock, seconds in clocks(server).items():
                spent[name].setdefault(clock, []).append(seconds - before[clock])
        sides.reverse()
        for _ in range(_HITS):
            forget(given.tierd)
            times["hit"].append(first_token(given.tierd, prompt))

    for name, each in times.items():
        print(f"{name:<11} median {median(each):8.3f} s   ({min(each):.3f} to {max(each):.3f})")
    sooner = median(times["recomputed"]) / median(times["hit"])
    print(f"a hit is {sooner:.0f} x sooner (target: {SOONER} x)")

    def costs(plain: list[float], miss: list[float]) -> list[float]:
        return [(b - a) / whole for a, b, whole in zip(plain, miss, times["recomputed"])]

    pairs = costs(times["recomputed"], times["miss"])
    print(f"a miss costs {with_error(pairs)}, mean ± standard error (target: {MISS_COST:.0%})")
    print("  by prompt:", *(f"{each:+.2%}" for each in pairs))
    for name, each in spent.items():
        if IN_MODEL in each:
            each["outside the model"] = [a - b for a, b in zip(times[name], each[IN_MODEL])]
    for clock, plain in spent["recomputed"].items():
        miss = spent["miss"][clock]
        more = with_error(costs(plain, miss))
        print(f"  {clock}: {mean(plain):.3f} s, and {mean(miss):.3f} s on a miss: {more}")
    return sooner >= SOONER and mean(pairs) <= MISS_COST


if __name__ == "__main__":
    raise SystemExit(not main())
