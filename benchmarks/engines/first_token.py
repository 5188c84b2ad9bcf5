"""The time to first token of one long prompt: recomputed, missed in tierd, and loaded from it.

python -m benchmarks.engines.first_token PLAIN_URL TIERD_URL

The engine with tierd needs VLLM_SERVER_DEV_MODE=1, so that its own cache can be emptied.
"""

import argparse
import json
import random
import time
from statistics import median

from benchmarks.engines.server import Server

SOONER, MISS_COST = 17, 0.03
_HITS = 5  # for each prompt


def first_token(server: Server, prompt: list[int]) -> float:
    return server.stream("/v1/completions", 1, prompt=prompt).arrivals[0]


def forget(server: Server) -> None:
    time.sleep(1)  # for the stores to end
    with server.open("/reset_prefix_cache", {}) as response:
        if not json.load(response)["success"]:
            raise SystemExit(f"{server.url} is busy, and kept its own cache")


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plain", type=Server)
    parser.add_argument("tierd", type=Server)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args(arguments)

    times: dict[str, list[float]] = {"recomputed": [], "miss": [], "hit": []}
    sides = [("recomputed", given.plain), ("miss", given.tierd)]
    for _, server in sides:
        first_token(server, random.choices(range(1000, 20_000), k=256))
    for _ in range(given.rounds):
        prompt = random.choices(range(1000, 20_000), k=given.tokens)
        for name, server in sides:
            times[name].append(first_token(server, prompt))
        sides.reverse()
        for _ in range(_HITS):
            forget(given.tierd)
            times["hit"].append(first_token(given.tierd, prompt))

    for name, each in times.items():
        print(f"{name:<11} median {median(each):8.3f} s   ({min(each):.3f} to {max(each):.3f})")
    recomputed, miss, hit = map(median, times.values())
    sooner, cost = recomputed / hit, miss / recomputed - 1
    print(f"a hit is {sooner:.0f} x sooner (target: {SOONER} x)")
    print(f"a miss costs {cost:+.1%} (target: at most {MISS_COST:+.0%})")
    return sooner >= SOONER and cost <= MISS_COST


if __name__ == "__main__":
    raise SystemExit(not main())
