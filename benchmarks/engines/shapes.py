"""Measures vLLM's prefill/decode pair, and reuse across tensor-parallel sizes, on the CPU.

    scripts/on_loopback.sh .venv-vllm/bin/python -m benchmarks.engines.shapes pair|sizes

`pair` needs the programs of scripts/install_tools.sh. Both alternate the order of what they
compare, so that drift cancels.
"""

import argparse
import random
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from statistics import median

from benchmarks.engines.first_token import first_token
from benchmarks.engines.server import Server
from tests.client.vllm.serve.engine import Engine, transfer_config
from tests.client.vllm.shapes.cluster import Cluster, loaded
from tests.support.daemon import Daemon, free_port
from tests.support.valkey import Valkey

PAIR_TARGET, SIZES_TARGET = 1.2, 0.7
_TOKENS, _TOKEN_BYTES = 4096, 46_080
_ROOM = f"--max-model-len={_TOKENS + 64}", f"--kv-cache-memory-bytes={2 * _TOKENS * _TOKEN_BYTES}"


def new_prompt(tokens: int = _TOKENS) -> list[int]:
    return random.choices(range(1000, 20_000), k=tokens)


def start_daemon(cluster: Cluster, name: str, **settings: object) -> Daemon:
    (folder := cluster.folder / name).mkdir()
    daemon: Daemon = cluster.enter_context(closing(Daemon(folder, ram_size="2Gi", **settings)))
    daemon.start()
    return daemon


def pair(cluster: Cluster, rounds: int) -> bool:
    """The first token of a new prompt: from an engine with no connector, and through the proxy."""
    index, secret = Valkey(cluster.folder / "index"), cluster.folder / "secret"
    cluster.callback(index.kill)
    secret.write_text("the fleet's secret")
    engines = [cluster.engine(None, None, *_ROOM)]
    for name in "ab":
        fleet = {"cluster_index": index.url, "cluster_listen": f"127.0.0.1:{free_port()}"}
        daemon = start_daemon(cluster, name, cluster_secret_file=secret, **fleet)
        engines.append(cluster.engine(daemon, transfer_config(), *_ROOM))
    plain, prefiller, decoder = (engine.ready() for engine in engines)
    sides = [("one engine", Server(plain.url)), ("pair", Server(cluster.proxy(prefiller, decoder)))]
    for _, server in sides:
        first_token(server, new_prompt(256))
    times, tokens = defaultdict(list), loaded(decoder)
    decoding = partial(decoder.metric, "time_to_first_token_seconds_sum")
    before = decoding()
    for _ in range(rounds):
        prompt = new_prompt()
        for name, server in sides:
            times[name].append(first_token(server, prompt))
            time.sleep(1)
        sides.reverse()
    for name, each in times.items():
        print(f"{name:<11} median {median(each):7.2f} s   ({min(each):.2f} to {max(each):.2f})")
    print(f"the decoder's part, mean: {(decoding() - before) / rounds:.2f} s")
    print(f"tokens that it loaded, mean: {(loaded(decoder) - tokens) / rounds:.0f}")
    ratio = median(times["pair"]) / median(times["one engine"])
    print(f"the pair takes {ratio:.2f} x as long (target: at most {PAIR_TARGET} x)")
    return bool(ratio <= PAIR_TARGET)


def load_seconds(engine: Engine, ranks: int, prompt: list[int]) -> float:
    """Returns how long a rank's load of the whole prompt takes, by vLLM's own metric."""
    clock = partial(engine.metric, "kv_offload_load_time_total")
    seconds, tokens = clock(), loaded(engine)
    engine.generate(prompt, max_tokens=1)
    if loaded(engine) - tokens != _TOKENS:
        raise SystemExit("a stored prompt has missed")
    return float(clock() - seconds) / ranks


def sizes(cluster: Cluster, rounds: int) -> bool:
    """A load of what the other size stored, beside one at the same size without the option."""
    daemon, prompt = start_daemon(cluster, "node"), new_prompt()
    engines = {}
    for ranks in 1, 3:
        for across in False, True:
            config = transfer_config(weights_id="smol", across_tp_sizes=across)
            flags = *_ROOM, f"--tensor-parallel-size={ranks}"
            engines[ranks, across] = cluster.engine(daemon, config, *flags).ready()
    prompts = {(1, True): prompt, (3, True): new_prompt(), (1, False): prompt, (3, False): prompt}
    for (ranks, across), each in prompts.items():
        engines[4 - ranks if across else ranks, across].generate(each, max_tokens=1)
        time.sleep(2)  # for the stores to end
        engines[ranks, across].generate(each, max_tokens=1)
    order, times = list(engines), defaultdict(list)
    for _ in range(5 * rounds):
        for side in order:
            times[side].append(load_seconds(engines[side], side[0], prompts[side]))
        order.reverse()
    ratios = []
    for ranks in 1, 3:
        same, other = (median(times[ranks, across]) for across in (False, True))
        ratios.append(same / other)
        print(f"{ranks} rank(s): {same * 1e3:.0f} ms at the same size, {other * 1e3:.0f} ms across")
        print(f"  {ratios[-1]:.2f} x as fast (target: at least {SIZES_TARGET} x)")
    return bool(min(ratios) >= SIZES_TARGET)


if __name__ == "__main__":
    benchmarks = {"pair": pair, "sizes": sizes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    with Cluster() as started:
        has_met_target = benchmarks[given.benchmark](started, given.rounds)
    raise SystemExit(not has_met_target)
