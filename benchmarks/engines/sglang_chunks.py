"""How many of a trace's hit tokens SGLang's backend keeps in chunks, against single pages.

.venv-sglang/bin/python -m benchmarks.engines.sglang_chunks TRACE [--page-tokens 16]

It makes the calls of SGLang's cache controller on the real backend, against a real daemon with room
for everything, and checks each page that it loads. The pages are tiny, and no model runs.
"""

import argparse
import random
import re
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageExtraInfo
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.utils import get_hash_str

from tests.client.sglang.pools import backend, blocks_in_ram, indices, tiny_pool
from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import HEADER, Row, check
from tierd.core.blocks import PAGE
from tierd.core.errors import StartError
from tierd.replay.trace import Trace, read

CHUNK_TOKENS = 256  # The backend makes no longer ones, so this is its worst case.
LEAST_SHARE = 0.95


def prompts(trace: Trace) -> Iterator[array]:
    """Makes up tokens for the trace's blocks.

    A trace says only in which block two prompts differ. So all the blocks that follow one block
    start with the same tokens, and part at a random place.
    """
    size = trace.block_tokens
    for chain, length in zip(trace.chains, trace.input_lengths):
        tokens, parent = array("q"), 0
        for block in chain.tolist():
            shared = random.Random(parent).randrange(size)
            tokens += array("q", [0]) * shared + array("q", [block]) * (size - shared)
            parent = block
        yield tokens[: int(min(length, len(tokens)))]


class Server:
    """Stands in for one run of a server. It holds every page that it has loaded or computed."""

    def __init__(self, daemon: ChildDaemon, pool: HostKVCache, chunk_pages: int) -> None:
        self._rows = pool.kv_buffer.view(torch.uint8).numpy().reshape(2, pool.page_num, -1)
        options = {"chunk_bytes": chunk_pages * self._rows[:, 0].size if chunk_pages > 1 else 1}
        self._storage = backend(daemon, pool, options, model_name="trace")
        self._indices = indices(pool, range(STORAGE_BATCH_SIZE))
        self._page_tokens, self._held = pool.page_size, set[str]()

    def serve(self, prompt: array) -> range:
        """Loads what it can of the pages that it lacks, and stores the rest. Returns the loaded."""
        keys = get_hash_str(prompt, None, self._page_tokens)[: len(prompt) // self._page_tokens]
        start = sum(1 for _ in takewhile(self._held.__contains__, keys))
        usable = max(start, (len(prompt) - 1) // self._page_tokens)  # One token is always computed.
        found = self._in_calls(self._storage.batch_exists, keys[:usable], start, complete=False)
        loaded = self._in_calls(self._load, keys[:found], start, complete=False)
        stored = self._in_calls(self._store, keys, loaded, complete=True)
        check(stored == len(keys), "a store failed")
        self._held.update(keys)
        return range(start, loaded)

    def close(self) -> None:
        self._storage.close()

    def _in_calls(
        self, call: Callable[..., int], keys: list[str], start: int, complete: bool
    ) -> int:
        """Returns where the first short call ended. Only a store is told `complete` prefix keys."""
        for at in range(start, len(keys), STORAGE_BATCH_SIZE):
            batch = keys[at : at + STORAGE_BATCH_SIZE]
            extra = HiCacheStorageExtraInfo(keys[0 if complete else start : at])
            if (count := call(batch, extra)) < len(batch):
                return at + count
        return len(keys)

    def _load(self, keys: list[str], extra: HiCacheStorageExtraInfo) -> int:
        self._rows[:] = 0
        count = sum(self._storage.batch_get_v1(keys, self._places(keys), extra))
        check((self._rows[:, :count] == self._pages(keys)[:count]).all(), "a page came back wrong")
        return count

    def _store(self, keys: list[str], extra: HiCacheStorageExtraInfo) -> int:
        self._rows[:, : len(keys)] = self._pages(keys)
        return sum(self._storage.batch_set_v1(keys, self._places(keys), extra))

    def _places(self, keys: list[str]) -> torch.Tensor:
        return self._indices[: len(keys) * self._page_tokens]

    def _pages(self, keys: list[str]) -> np.ndarray:
        """A page's bytes are its key, repeated."""
        rows = np.frombuffer(bytes.fromhex("".join(keys)), np.uint8).reshape(len(keys), -1)
        return np.tile(rows, self._rows.shape[2] // rows.shape[1])


class Outcome(NamedTuple):
    """The pages that each prompt loaded, and the blocks in the daemon's index at the end."""

    hits: list[range]
    blocks: int


def play(trace: Trace, pool: HostKVCache, chunk_pages: int, life: int) -> Outcome:
    """Gives the requests to a new daemon's server, which restarts after each `life` of them."""
    distinct = len(np.unique(np.concatenate(trace.chains))) + len(trace.chains)
    pages, requests = distinct * trace.block_tokens // pool.page_size, prompts(trace)
    hits: list[range] = []
    with ChildDaemon((32 << 20) + pages * PAGE * 11 // 10) as daemon, daemon.client() as client:
        while some := list(islice(requests, life)):
            with closing(Server(daemon, pool, chunk_pages)) as server:
                hits += map(server.serve, some)
        return Outcome(hits, sum(map(blocks_in_ram, client.status().namespaces)))


def compare(trace: Trace, page_tokens: int, life: int) -> Iterator[Row]:
    size, pool = CHUNK_TOKENS // page_tokens, tiny_pool(page_tokens, STORAGE_BATCH_SIZE)
    chunked, single = (play(trace, pool, pages, life) for pages in (size, 1))

    def row(what: str, chosen: Sequence[int]) -> Row:
        ours, best = (
            sum(len(each.hits[at]) for at in chosen) * page_tokens for each in (chunked, single)
        )
        return Row(what, ours, "single pages", best, "tokens", ours / (best or 1), LEAST_SHARE)

    hitting = [at for at, hit in enumerate(single.hits) if hit]
    inside = [at for at in hitting if single.hits[at].stop % size]
    check(bool(inside), "no prompt of this trace has a hit that ends inside a chunk")
    shares = {at: len(chunked.hits[at]) / len(single.hits[at]) for at in hitting}
    losers = sum(share < LEAST_SHARE for share in shares.values())
    yield row(f"all {len(single.hits)} prompts", range(len(single.hits)))
    yield row(f"the {len(inside)} whose hit ends inside a chunk", inside)
    yield row(f"the worst one ({losers} lose over 5%)", [min(shares, key=shares.__getitem__)])
    ratio = chunked.blocks / single.blocks
    yield Row("index entries", chunked.blocks, "single pages", single.blocks, "blocks", ratio)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's JSONL format")
    parser.add_argument("--page-tokens", type=int, choices=(8, 16, 32, 64, 128), default=64)
    parser.add_argument("--requests", type=int, help="play only this many")
    parser.add_argument("--restart-every", type=int, default=50, metavar="REQUESTS")
    args = parser.parse_args()
    if args.restart_every < 1 or (args.requests is not None and args.requests < 1):
        parser.error("--requests and --restart-every must be above 0")
    try:
        trace = read(args.trace)
    except (OSError, StartError) as error:
        parser.error(str(error))
    trace = trace._replace(chains=trace.chains[: args.requests])
    rows = list(compare(trace, args.page_tokens, args.restart_every))
    print(HEADER, *(re.sub(r"\.00( [tb]\w+)", r"\1   ", row.line()) for row in rows), sep="\n")
    return not all(row.met for row in rows)


if __name__ == "__main__":
    sys.exit(main())
