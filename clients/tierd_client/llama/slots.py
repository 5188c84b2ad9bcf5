"""Tracks what each of llama-server's slots holds, and decides which request gets which.

A *pinned* request is sent to a slot that it has reserved here. Any other request that needs a
slot is *unpinned*: the server chooses, so afterwards the adapter cannot tell what any slot holds.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import numpy as np

from tierd_client.llama.state import Tokens

Scales = tuple[float, ...]  # It has the scale of each LoRA adapter.
NO_TOKENS: Tokens = np.empty(0, np.int32)
SIMILAR = 0.1  # As in llama-server, a slot suits a prompt if it holds this share of it.


def common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


@dataclass
class Slot:
    """One of the server's slots.

    `tokens` and `known` affect only speed. `exact` decides what may be stored: it means that the
    slot's KV is what its tokens give under `scales`, with nothing shifted or mixed in.
    """

    id: int
    tokens: Tokens = field(default_factory=lambda: NO_TOKENS)
    known: bool = True  # If it is false, `tokens` is only the last that was seen there.
    scales: Scales = ()
    exact: bool = True
    reserved: bool = False
    saving: bool = False  # Its request is answered, and it will soon be free.
    last_use: float = 0.0

    def shared(self, tokens: Tokens, scales: Scales) -> int:
        return common_length(self.tokens, tokens) if scales == self.scales else 0


class Slots:
    """Lets in as many requests at once as there are slots, in the order in which they came.

    `shared_cells` is the number of tokens that fit in all slots together, if they have one cache.
    `sleep_seconds` is the idle time after which the server unloads the model, and empties them.
    """

    def __init__(self, count: int, has_tail: bool, shared_cells: float, sleep_seconds: float):
        self.all = [Slot(id) for id in range(count)]
        self.waiting = 0
        self.unpinned = 0
        self._has_tail, self._shared_cells = has_tail, shared_cells
        self._sleep_seconds = sleep_seconds if sleep_seconds > 0 else math.inf
        self._last_use = time.monotonic()
        self._turns = asyncio.Semaphore(count)
        self._released = asyncio.Event()
        self._suspect = False

    def held(self, slot: Slot, tokens: Tokens, scales: Scales) -> int:
        """Returns how many of the tokens the server is sure to reuse in this slot."""
        length = slot.shared(tokens, scales) * slot.known
        return length if not self._has_tail or len(slot.tokens) == length < len(tokens) else 0

    def renewing(self, slot: Slot, scales: Scales) -> None:
        """Call this before the slot's contents are replaced, so that no later doubt is lost."""
        slot.tokens, slot.scales = NO_TOKENS, scales
        slot.known, slot.exact = not self.unpinned, not (self._suspect and self.unpinned)

    def spoil(self, slot: Slot) -> None:
        slot.exact = False
        self.suspect()

    def suspect(self) -> None:
        """Notes that the server may hold KV that is not exact, also in its own --cache-ram.

        From now on, an unpinned request may bring that KV into any slot.
        """
        self._suspect = True
        if self.unpinned:
            self._doubt_all()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        with self._counted_as_waiting():
            await self._turns.acquire()
        try:
            yield
        finally:
            self._turns.release()

    @contextmanager
    def any_slot(self) -> Iterator[None]:
        """Surrounds an unpinned request."""
        self.unpinned += 1
        self._doubt_all()
        try:
            yield
        finally:
            self.unpinned -= 1
            self._last_use = time.monotonic()

    async def reserve_id(self, id: int) -> Slot:
        slot = self.all[id % len(self.all)]
        while slot.reserved:
            await self._next_release()
        return self._reserve(slot)

    async def reserve_for(
        self, tokens: Tokens, scales: Scales, stored: int, busy: Collection[int]
    ) -> Slot:
        """`stored` tokens can be restored into any slot. Unpinned requests are using the `busy`."""
        while True:
            idle = [slot for slot in self.all if slot.saving or not slot.reserved]
            idle = [slot for slot in idle if slot.id not in busy] or idle
            if idle and not (slot := self._choose(idle, tokens, scales, stored)).reserved:
                return self._reserve(slot)
            await self._next_release()

    def release(self, slot: Slot) -> None:
        slot.reserved = slot.saving = False
        slot.last_use = self._last_use = time.monotonic()
        self._released.set()
        self._released = asyncio.Event()

    async def finish_saves(self) -> None:
        while any(slot.saving for slot in self.all):
            await self._released.wait()

    def make_room(self, slot: Slot, tokens: int) -> list[Slot]:
        """Forgets and returns the idle slots that the server empties to fit `tokens` in `slot`."""
        total, emptied = tokens + sum(len(each.tokens) for each in self.all if each is not slot), []
        for other in self.all:
            if total > self._shared_cells and not other.reserved and len(other.tokens):
                total, other.tokens = total - len(other.tokens), NO_TOKENS
                emptied.append(other)
        return emptied

    def _choose(self, idle: list[Slot], tokens: Tokens, scales: Scales, stored: int) -> Slot:
        best = max(idle, key=lambda slot: slot.shared(tokens, scales))
        shared = best.shared(tokens, scales)
        # A restore would gain nothing from a similar slot, so it spares another conversation's.
        useful = self.held(best, tokens, scales) >= stored or 2 * shared >= len(best.tokens)
        if shared > SIMILAR * len(tokens) and useful:
            return best
        return min(idle, key=lambda slot: (len(slot.tokens) > 0, slot.last_use))

    def _reserve(self, slot: Slot) -> Slot:
        idle = not self.unpinned and not any(each.reserved for each in self.all)
        if idle and time.monotonic() - self._last_use > self._sleep_seconds:
            for each in self.all:
                each.known = False
        slot.reserved = True
        return slot

    def _doubt_all(self) -> None:
        for slot in self.all:
            slot.known, slot.exact = False, slot.exact and not self._suspect

    async def _next_release(self) -> None:
        with self._counted_as_waiting():
            await self._released.wait()

    @contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1
