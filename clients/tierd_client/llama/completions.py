"""Takes each request that uses or changes a slot through the server.

A cached request is admitted, looked up, given a slot, restored, sent, and then saved. Whatever
happens to the cache, the request itself is sent.
"""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from tierd_client.adapter.misses import log_miss
from tierd_client.llama.cache import Cache, Lookup
from tierd_client.llama.prompt import Defaults, Prompt, lora_field, read_fields, read_prompt
from tierd_client.llama.setup import Engine
from tierd_client.llama.slots import NO_TOKENS, Slot
from tierd_client.llama.state import BLOCK_TOKENS, BadState, saved_tokens
from tierd_client.llama.upstream import Exchange, Server, ServerError

_POLLS, _POLL_SECONDS = 5, 0.01


class Completions:
    """Runs requests, and keeps `slots` true to what each of them does to the server."""

    def __init__(self, server: Server, engine: Engine, cache: Cache) -> None:
        self.cache, self.slots = cache, cache.slots
        self._server, self._engine, flags = server, engine, engine.flags
        self.slots.had_inexact_kv = engine.may_leave_inexact_kv
        self._defaults = Defaults(
            tuple(each["scale"] for each in engine.adapters),
            flags.switch("cache-prompt", default=True),
            flags.number("cache-reuse"),
        )
        self._has_checkpoints = flags.text("ctx-checkpoints") != "0"
        self._scales_lock = asyncio.Lock()
        self._fallbacks = 0  # These requests are unpinned only because `_reserve` found no slot.

    async def complete(self, exchange: Exchange, is_chat: bool) -> None:
        async with self._scales_lock:
            defaults = self._defaults
        try:
            prompt = await read_prompt(self._server, exchange.body, is_chat, defaults)
        except ServerError:  # The request will fail in the same way, so it need not queue.
            await self.send_unpinned(exchange, is_invalid=True)
            return
        async with AsyncExitStack() as stack:
            slot = None
            if prompt and prompt.slot is not None:
                slot = await self.slots.reserve_id(prompt.slot)
                stack.callback(self.slots.release, slot)
            else:
                await stack.enter_async_context(self.slots.admission())
            lookup = await self.cache.look_up(prompt) if prompt else None
            if lookup and not slot and (slot := await self._reserve(lookup)):
                stack.callback(self.slots.release, slot)
            if lookup and slot:
                await self._send_pinned(exchange, slot, lookup)
                return
            self._fallbacks += bool(lookup)
            try:
                await self.send_unpinned(exchange)
            finally:
                self._fallbacks -= bool(lookup)

    async def pass_through(self, exchange: Exchange) -> None:
        """Runs a request of another route, which may use any slots."""
        async with self.slots.admission():
            await self.send_unpinned(exchange)

    async def send_unpinned(self, exchange: Exchange, is_invalid: bool = False) -> None:
        def was_refused() -> bool:
            return exchange.status == 404 or (is_invalid and exchange.status >= 400)

        async with self.slots.unpinned_request(was_refused):
            fields = read_fields(exchange.body)
            await exchange.send()
            # The server can read some bodies that this cannot, such as compressed ones.
            unread = fields is None and exchange.status < 400
            if unread or (fields and fields.get("n_cache_reuse")):
                self.slots.had_inexact_kv = True

    async def set_scales(self, exchange: Exchange) -> None:
        """Runs a POST /lora-adapters. New requests wait until its outcome is known."""
        async with self._scales_lock:
            await exchange.send()
            try:
                scales = tuple(each["scale"] for each in await self._server.call("/lora-adapters"))
            except ServerError as error:
                log_miss(error)
                scales = None
            self._defaults = self._defaults._replace(scales=scales)

    async def act_on_slot(self, exchange: Exchange, id: int, path: Path | None) -> None:
        """Runs a client's own save, restore or erase. `path` is the file that it names."""
        slot = await self.slots.reserve_id(id)
        try:
            await exchange.send()
            if b'"n_saved":' not in exchange.last_bytes:
                slot.replace(NO_TOKENS, self._defaults.scales or ())
                self.slots.mark_inexact(slot)  # Nothing says where the client's file came from.
            if path and b'"n_restored":' in exchange.last_bytes:
                with suppress(OSError, BadState):
                    slot.tokens = saved_tokens(path)
        finally:
            self.slots.release(slot)

    async def _reserve(self, lookup: Lookup) -> Slot | None:
        """Returns None if it cannot tell which slots the unpinned requests are using."""
        busy: list[int] = []
        for _ in range(_POLLS):  # One that was just sent may not have its slot yet.
            if len(busy) >= self.slots.unpinned:
                break
            try:
                states = zip(self.slots.all, await self._server.call("/slots"))
            except ServerError:  # The user has turned this route off.
                if self.slots.unpinned > self._fallbacks:
                    return None
                break  # Otherwise, under a steady load, each fallback would cause the next.
            busy = [x.id for x, state in states if state["is_processing"] and not x.reserved]
            await asyncio.sleep(_POLL_SECONDS * (len(busy) < self.slots.unpinned))
        prompt = lookup.prompt
        return await self.slots.reserve_for(prompt.tokens, prompt.scales, lookup.hit.tokens, busy)

    async def _send_pinned(self, exchange: Exchange, slot: Slot, lookup: Lookup) -> None:
        exchange.cancellable, prompt, slots = False, lookup.prompt, self.slots
        held = slots.held(slot, prompt.tokens, prompt.scales)
        if not (slot.exact or _would_shift(slot, prompt)):
            # A restore may be up to a block shorter, since what follows it can be stored again.
            held = max(0, held - BLOCK_TOKENS)
        await self.cache.restore(slot, lookup, held)
        if exchange.hung_up:
            return

        # With n_cache_reuse at 0, nothing is shifted, whatever the slot really holds.
        fields = {"id_slot": slot.id, "n_cache_reuse": 0, **lora_field(prompt.scales)}
        if afresh := self._must_start_afresh(slot, prompt):
            fields["cache_prompt"] = False
            slot.replace(NO_TOKENS, prompt.scales)
        elif _would_shift(slot, prompt):
            del fields["n_cache_reuse"]
            slots.mark_inexact(slot)
        slot.tokens, slot.known = prompt.tokens, True
        slot.checkpointed = len(prompt.tokens) * self._has_checkpoints
        slots.forget_evicted(slot, len(prompt.tokens))
        slots.last_pinned_send = time.monotonic()
        await exchange.send(**fields)

        slot.saving, timings = True, exchange.timings
        length = len(prompt.tokens) + timings.predicted_n if timings else None
        # A request that is cancelled before it reaches its slot gets an empty answer with 200.
        if afresh and not (exchange.status == 200 and exchange.last_bytes):
            slot.exact = False
        if not length or length >= self._engine.slot_tokens:
            slot.known = False
            slot.exact &= not self._engine.flags.switch("context-shift")
        if timings:
            self.cache.learn_speed(timings)
        # The last token of a reply has no KV yet. Less than a block is never stored.
        has_new_kv = not length or length - 1 > max(lookup.hit.tokens, BLOCK_TOKENS - 1)
        if prompt.use_cache and exchange.status < 400 and has_new_kv:
            await self.cache.save(slot, lookup)
        slots.forget_evicted(slot, length or len(slot.tokens))

    def _must_start_afresh(self, slot: Slot, prompt: Prompt) -> bool:
        shared = slot.shared(prompt.tokens, prompt.scales)
        if self._engine.layout.recurrent_bytes and shared == len(slot.tokens) == len(prompt.tokens):
            return True  # The server would abort as it tried to take the last token back.
        if slot.scales != prompt.scales or not prompt.use_cache:
            return True
        # A conversation keeps its KV even if that is not exact, as it does in the plain server.
        continues = 2 * shared > len(slot.tokens) or _would_shift(slot, prompt)
        return not (slot.exact or continues or self.slots.unpinned)


def _would_shift(slot: Slot, prompt: Prompt) -> bool:
    """Whether --cache-reuse finds the prompt's next tokens further on in the slot."""
    start, count = slot.shared(prompt.tokens, prompt.scales), prompt.shift_tokens
    wanted = prompt.tokens[start : start + max(0, count)]
    if not (slot.known and len(wanted) == count > 0):
        return False
    return wanted.tobytes() in slot.tokens[start:].tobytes()
