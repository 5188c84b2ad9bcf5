"""Many multi-turn conversations at once, against each of some OpenAI-compatible servers in turn.

python -m benchmarks.engines.conversations PLAIN_URL TIERD_URL --metrics http://NODE:9470/metrics

Size them so that together they overflow the engine's own cache.
"""

import argparse
import math
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.engines.server import Reply, Server, counters

_WORDS = "time year people way day man thing woman life child world school state family group"
_ENGINE_HITS = {
    "prompt tokens from the engine's cache": "vllm:prefix_cache_hits_total",
    "prompt tokens from its connector": "vllm:external_prefix_cache_hits_total",
}
_TIER_HITS = {
    f"blocks from tierd's {tier}": f'tierd_served_blocks_total{{tier="{tier}"}}'
    for tier in ("ram", "disk", "peer", "shared")
}


def talk(server: Server, given: argparse.Namespace) -> list[Reply]:
    """A conversation goes to the back of the queue after each turn, as its user reads and types."""
    queue = deque((random.Random(f"{given.seed}/{at}"), []) for at in range(given.conversations))
    replies: list[Reply] = []

    def serve_queue(_: int) -> None:
        while True:
            try:
                chance, messages = queue.popleft()
            except IndexError:
                return
            count = given.turn_words if messages else given.first_words
            text = " ".join(chance.choices(_WORDS.split(), k=count))
            messages.append({"role": "user", "content": text})
            reply = server.stream("/v1/chat/completions", given.reply_tokens, messages=messages)
            messages.append({"role": "assistant", "content": reply.text})
            replies.append(reply)
            if len(messages) < 2 * given.turns:
                queue.append((chance, messages))

    with ThreadPoolExecutor(given.concurrency) as threads:
        list(threads.map(serve_queue, range(given.concurrency)))
    return replies


def measure(server: Server, given: argparse.Namespace) -> dict[str, str]:
    def read() -> dict[str, float]:
        return counters(f"{server.url}/metrics") | (
            counters(given.metrics) if given.metrics else {}
        )

    server.stream("/v1/completions", 2, prompt="Warm up.")
    before, started = read(), time.perf_counter()
    replies = talk(server, given)
    seconds, after = time.perf_counter() - started, read()

    column = {}
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)]
    for name, times in ("first token", [r.arrivals[0] for r in replies]), ("between tokens", gaps):
        for percent in (50, 95, 99) if times else ():
            value = sorted(times)[math.ceil(len(times) * percent / 100) - 1]
            column[f"{name}, p{percent} (ms)"] = f"{value * 1000:,.0f}"
    column["reply tokens per second"] = f"{sum(r.reply_tokens for r in replies) / seconds:,.1f}"
    column["prompt tokens"] = f"{sum(reply.prompt_tokens for reply in replies):,}"
    for name, prefix in (_ENGINE_HITS | _TIER_HITS).items():
        if rises := [after[s] - before.get(s, 0) for s in after if s.startswith(prefix)]:
            column[name] = f"{sum(rises):,.0f}"
    return column


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", metavar="URL", type=Server, nargs="+")
    parser.add_argument("--metrics", metavar="URL", help="the daemon's, for hits per tier")
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--first-words", type=int, default=6000)
    parser.add_argument("--turn-words", type=int, default=100)
    parser.add_argument("--reply-tokens", type=int, default=128)
    parser.add_argument("--seed", default=str(time.time()), help="by default, prompts never seen")
    given = parser.parse_args(arguments)

    columns = [measure(server, given) for server in given.servers]
    print(" " * 40, *(f"{server.url:>24}" for server in given.servers))
    for row in dict.fromkeys(row for column in columns for row in column):
        print(f"{row:<40}", *(f"{column.get(row, '-'):>24}" for column in columns))


if __name__ == "__main__":
    main()
