"""A block manager with prefix caching, for an engine that has none of its own."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from tierd_client.adapter.gpu_reports import GpuReporter
from tierd_client.adapter.misses import log_miss
from tierd_client.errors import InvalidArgument, TierdError
from tierd_client.keys import block_keys
from tierd_client.torch.paged import PagedCache


class PoolFull(TierdError):
    """Running requests hold too much of the pool. Release one, then try again."""

    reason = "pool_full"


@dataclass(eq=False)
class Allocation:
    """A running request's blocks. Those of the first `cached_tokens` are filled, and shared.

    `loaded_tokens` says how many of the cached tokens came from the daemon.
    """

    block_ids: list[int]
    salt: bytes | str | None
    cached_tokens: int = 0
    loaded_tokens: int = 0


class _Content(NamedTuple):
    """What a full block holds: its key, and the key before it in its chain."""

    key: bytes
    parent: bytes | None


class BlockPool:
    """Hands out a PagedCache's blocks to requests, and keeps finished prefixes for reuse.

    Above `high_water`, the idle blocks that were used longest ago move down to the daemon in the
    background, tails first. A running request's blocks never do. Use it from one thread.
    """

    def __init__(self, cache: PagedCache, block_tokens: int = 16, high_water: float = 0.9) -> None:
        if block_tokens < 1 or not 0 <= high_water <= 1:
            raise InvalidArgument("block_tokens must be at least 1, and high_water from 0 to 1")
        self.cache = cache
        self.block_tokens = block_tokens
        self._limit = int(len(cache) * high_water)
        self._free = list(reversed(range(len(cache))))
        self._users = [0] * len(cache)
        self._content: dict[int, _Content] = {}
        self._by_key: dict[bytes, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Oldest first, and tails before heads.
        self._leaving: dict[int, Future[int]] = {}  # They are in the order of their stores.
        self._running: set[Allocation] = set()
        self._reporter = GpuReporter(cache.blocks)

    @property
    def used_blocks(self) -> int:
        self._reap()
        return len(self.cache) - len(self._free)

    def acquire(self, token_ids: Sequence[int], salt: bytes | str | None = None) -> Allocation:
        """Takes blocks for a prompt, and fills its longest known prefix but the last token."""
        keys = block_keys(token_ids[:-1], self.block_tokens, salt)
        allocation = Allocation([], salt)
        self._running.add(allocation)
        self._reap()
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            self._take(allocation, block)
        here = len(allocation.block_ids)
        try:
            self.extend(allocation, len(token_ids))
            loaded = self._load(keys[here:], allocation.block_ids[here:])
        except BaseException:
            self.release(allocation)
            raise
        self._remember(keys[: here + loaded], allocation.block_ids)
        if here:
            self._reporter.uses(keys[:here])
        allocation.cached_tokens = (here + loaded) * self.block_tokens
        allocation.loaded_tokens = loaded * self.block_tokens
        return allocation

    def extend(self, allocation: Allocation, tokens: int) -> None:
        """Grows a running request's blocks to hold `tokens` in all."""
        self._check_running(allocation)
        needed = -(-tokens // self.block_tokens) - len(allocation.block_ids)
        spare = len(self._free) + len(self._idle) + sum(not self._users[b] for b in self._leaving)
        if needed > spare:
            raise PoolFull(f"{needed} more blocks are needed, and running requests leave {spare}")
        self._demote(needed)
        while len(self._free) < needed:
            next(iter(self._leaving.values())).result()  # The client's timeout bounds this wait.
            self._reap()
            self._demote(needed)
        for _ in range(needed):
            self._take(allocation, self._free.pop())

    def release(self, allocation: Allocation, token_ids: Sequence[int] = ()) -> None:
        """Ends a request. `token_ids` are those whose KV its blocks now hold, from the start."""
        self._check_running(allocation)
        if len(token_ids) > len(allocation.block_ids) * self.block_tokens:
            raise InvalidArgument(f"{len(token_ids)} tokens do not fit the request's blocks")
        self._remember(
            block_keys(token_ids, self.block_tokens, allocation.salt), allocation.block_ids
        )
        self._running.remove(allocation)
        for block in reversed(allocation.block_ids):
            self._users[block] -= 1
            if not self._users[block] and block not in self._leaving:
                if block in self._content:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        self._reap()
        self._demote(0)

    def flush(self) -> None:
        """Waits for the demotions in flight, and tells the daemon what the pool holds."""
        for store in self._leaving.values():
            store.result()
        self._reap()
        self._reporter.flush()

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        self._reap()
        return [key in self._by_key for key in keys]

    def _check_running(self, allocation: Allocation) -> None:
        if allocation not in self._running:
            raise InvalidArgument("this allocation was released, or belongs to another pool")

    def _take(self, allocation: Allocation, block: int) -> None:
        self._users[block] += 1
        self._idle.pop(block, None)
        allocation.block_ids.append(block)

    def _load(self, keys: Sequence[bytes], blocks: Sequence[int]) -> int:
        try:
            hits = self.cache.blocks.lookup(keys).prefix if keys else 0
        except TierdError as error:
            log_miss(error)
            return 0
        load = self.cache.load(keys[:hits], blocks[:hits])
        try:
            return load.result()
        except BaseException:  # An interrupt may have come just before `result` began.
            load.stop()
            raise

    def _remember(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        new = []
        for key, parent, block in zip(keys, [None, *keys], blocks):
            if key not in self._by_key and block not in self._content:
                self._by_key[key], self._content[block] = block, _Content(key, parent)
                new.append(key)
        self._reporter.holds(new)

    def _demote(self, incoming: int) -> None:
        """Starts stores until the pool would be at its mark with `incoming` more blocks."""
        going = sum(not self._users[block] for block in self._leaving)
        excess = len(self.cache) - len(self._free) - going + incoming - self._limit
        victims = [self._idle.popitem(last=False)[0] for _ in range(min(excess, len(self._idle)))]
        chain: list[int] = []
        for block in reversed(victims):
            if chain and self._content[block].parent != self._content[chain[-1]].key:
                self._store(chain)
                chain = []
            chain.append(block)
        if chain:
            self._store(chain)

    def _store(self, chain: list[int]) -> None:
        keys = [self._content[block].key for block in chain]
        store = self.cache.store(keys, chain, self._content[chain[0]].parent)
        self._leaving.update(dict.fromkeys(chain, store))

    def _reap(self) -> None:
        """Frees blocks whose store has ended, unless a request took them back meanwhile."""
        dropped = []
        for block in [block for block, store in self._leaving.items() if store.done()]:
            del self._leaving[block]
            if not self._users[block]:
                dropped.append(self._content.pop(block).key)
                del self._by_key[dropped[-1]]
                self._free.append(block)
        if dropped:
            self._reporter.dropped(dropped)
