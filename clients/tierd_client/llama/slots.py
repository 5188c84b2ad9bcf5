"""Tracks what each of llama-server's slots holds, and decides which request gets which.

A *pinned* request is sent to a slot that it has reserved here. The server itself chooses the slots
of an *unpinned* one: a request to a route such as /v1/messages or /infill, one with several prompts
or choices, and any request while the daemon is away. Afterwards, any slot may hold anything.

The adapter never saves, restores or erases a slot while an unpinned request runs. That request
could enter the slot between two calls. And a call that had to wait for it might wait for good,
since a slot that becomes free wakes only one of the server's deferred tasks.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import numpy as np

from tierd_client.llama.state import Tokens

Scales = tuple[float, ...]  # It has the scale of each LoRA adapter.
NO_TOKENS: Tokens = np.empty(0, np.int32)
_SIMILAR = 0.1  # As in llama-server, a slot suits a prompt if it holds this share of it.
# For a model with a tail, the server keeps checkpoints this many tokens before a prompt's end,
# unless it already has one less than the spacing before that. 512 is the default --ubatch-size.
_CHECKPOINTS, _CHECKPOINT_SPACING = (4, 4 + 512), 64
_START_SECONDS = 0.05  # By this time, a pinned request has usually entered its slot.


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
    checkpointed: int = 0  # This is the length of its last prompt, if the server has checkpoints.
    scales: Scales = ()
    exact: bool = True
    reserved: bool = False
    saving: bool = False  # Its request is answered, and it will soon be free.
    last_use: float = 0.0

    def shared(self, tokens: Tokens, scales: Scales) -> int:
        return common_length(self.tokens, tokens) if scales == self.scales else 0

    def replace(self, tokens: Tokens, scales: Scales) -> None:
        self.tokens, self.scales, self.checkpointed = tokens, scales, 0
        self.known = self.exact = True


class Slots:
    """Admits as many requests at once as there are slots, in the order in which they came.

    `shared_cells` is the number of tokens that fit in all slots together, if they have one cache.
    `sleep_seconds` is the idle time after which the server unloads the model, and empties them.
    """

    def __init__(self, count: int, has_tail: bool, shared_cells: float, sleep_seconds: float):
        self.all = [Slot(id) for id in range(count)]
        self.waiting = 0
        self.unpinned = 0
        # Once the server has had KV that is not exact, its --cache-ram may keep a copy. An unpinned
        # request can then bring that into any slot.
        self.had_inexact_kv = False
        self._has_tail, self._shared_cells = has_tail, shared_cells
        self._sleep_seconds = sleep_seconds if sleep_seconds > 0 else math.inf
        self._last_use = time.monotonic()
        self._admissions = asyncio.Semaphore(count)
        self._own_calls = 0
        self.last_pinned_send = 0.0
        self._changed = asyncio.Event()

    def held(self, slot: Slot, tokens: Tokens, scales: Scales) -> int:
        """Returns how many of the tokens the server can be expected to reuse in this slot."""
        length = slot.shared(tokens, scales)
        if not slot.known:
            return length // 2  # It may or may not still have them.
        if not self._has_tail or len(slot.tokens) == length < len(tokens):
            return length
        points = [slot.checkpointed - back for back in _CHECKPOINTS]
        return max([0, *(point - _CHECKPOINT_SPACING for point in points if point <= length)])

    def mark_inexact(self, slot: Slot) -> None:
        slot.exact, self.had_inexact_kv = False, True

    @asynccontextmanager
    async def admission(self) -> AsyncIterator[None]:
        with self._counted_as_waiting():
            await self._admissions.acquire()
        try:
            yield
        finally:
            self._admissions.release()

    @asynccontextmanager
    async def unpinned_request(self, was_refused: Callable[[], bool]) -> AsyncIterator[None]:
        """`was_refused` says afterwards whether the request ended before it could reach a slot."""
        self.unpinned += 1
        try:
            await self._until(lambda: not self._own_calls)
            await asyncio.sleep(self.last_pinned_send + _START_SECONDS - time.monotonic())
            yield
        finally:
            self.unpinned -= 1
            self._last_use = time.monotonic()
            for slot in () if was_refused() else self.all:
                slot.known, slot.exact = False, slot.exact and not self.had_inexact_kv

    @contextmanager
    def own_calls(self) -> Iterator[None]:
        """Keeps unpinned requests waiting. Enter it only while there are none."""
        assert not self.unpinned
        self._own_calls += 1
        try:
            yield
        finally:
            self._own_calls -= 1
            self._notify()

    async def reserve_id(self, id: int) -> Slot:
        slot = self.all[id % len(self.all)]
        with self._counted_as_waiting():
            await self._until(lambda: not slot.reserved)
        return self._reserve(slot)

    async def reserve_for(
        self, tokens: Tokens, scales: Scales, stored: int, busy: Collection[int]
    ) -> Slot:
        """`stored` tokens can be restored into any slot. `busy` has the ids of those to avoid."""
        while True:
            idle = [slot for slot in self.all if slot.saving or not slot.reserved]
            idle = [slot for slot in idle if slot.id not in busy] or idle
            if idle and not (slot := self._choose(idle, tokens, scales, stored)).reserved:
                return self._reserve(slot)
            with self._counted_as_waiting():
                await self._changed.wait()

    def release(self, slot: Slot) -> None:
        slot.reserved = slot.saving = False
        slot.last_use = self._last_use = time.monotonic()
        self._notify()

    async def finish_saves(self) -> None:
        await self._until(lambda: not any(slot.saving for slot in self.all))

    def forget_evicted(self, slot: Slot, tokens: int) -> list[Slot]:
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
        # If a restore is coming anyway, it should not go over another conversation that is similar.
        useful = self.held(best, tokens, scales) >= stored or 2 * shared >= len(best.tokens)
        if shared > _SIMILAR * len(tokens) and useful:
            return best
        return min(idle, key=lambda slot: (slot.reserved, len(slot.tokens) > 0, slot.last_use))

    def _reserve(self, slot: Slot) -> Slot:
        idle = not self.unpinned and not any(each.reserved for each in self.all)
        if idle and time.monotonic() - self._last_use > self._sleep_seconds:
            for each in self.all:
                each.known = False
        slot.reserved = True
        return slot

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    @contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1
