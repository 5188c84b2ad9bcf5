"""Runs the requests that use a slot: it restores state before them, and stores it afterwards.

Any failure here costs a recompute. The request itself is always sent on.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from tierd_client.adapter.misses import log, log_miss, submit
from tierd_client.adapter.options import EngineSettings
from tierd_client.errors import TierdError, Timeout, Unsupported
from tierd_client.llama.metrics import Metrics
from tierd_client.llama.process import Scratch
from tierd_client.llama.prompt import Defaults, Prompt, lora_field, read_fields, read_prompt
from tierd_client.llama.setup import Engine, Names, name_blocks
from tierd_client.llama.slots import NO_TOKENS, SIMILAR, Scales, Slot, Slots, common_length
from tierd_client.llama.state import BLOCK_TOKENS, Tokens, saved_tokens
from tierd_client.llama.storage import Chain, Hit, Storage
from tierd_client.llama.upstream import Exchange, Server, ServerError, Timings
from tierd_client.llama.weights import WeightFiles

_FAILURES = (TierdError, OSError, MemoryError)
_NOISE_SECONDS = 0.05  # The estimates of a load and of a prefill are no better than this.
_TIMED_TOKENS = 64  # A shorter prefill says little about the speed of a long one.

T = TypeVar("T")


class _Lookup(NamedTuple):
    """A prompt, and what tierd had of it when its turn came."""

    prompt: Prompt
    salt: str
    chain: Chain
    hit: Hit
    request_id: str


class Completions:
    """Owns the slots of one server. Until `start` has named its blocks, it caches nothing.

    Each slot has at most two scratch files: one that is being restored or saved, and one that is
    being stored in tierd.
    """

    def __init__(
        self,
        server: Server,
        engine: Engine,
        files: WeightFiles,
        scratch: Scratch,
        metrics: Metrics,
        settings: EngineSettings,
    ) -> None:
        self._server, self._engine, self._files, self._scratch = server, engine, files, scratch
        self._metrics, self._settings = metrics, settings
        flags, layout = engine.flags, engine.layout
        cells = engine.context_tokens if layout.streams == 1 else math.inf
        self.slots = Slots(engine.slots, layout.has_tail, cells, flags.number("sleep-idle-seconds"))
        if engine.may_mix:
            self.slots.suspect()
        self._defaults = Defaults(
            tuple(each["scale"] for each in engine.adapters),
            flags.switch("cache-prompt", default=True),
            flags.number("cache-reuse"),
        )
        self._scales_lock = asyncio.Lock()
        self._prefill_speed = settings.prefill_tokens_per_second
        self._names = Names("", ())
        self._storage: Storage | None = None
        self._stores: dict[int, tuple[Tokens, asyncio.Task[None]]] = {}
        self._threads = ThreadPoolExecutor(3 * engine.slots + 1, "tierd-llama")

    async def start(self) -> None:
        self._names = await self._in_thread(name_blocks, self._engine, self._files)
        client, model = self._metrics.monitor.client, self._metrics.monitor.model
        self._storage = Storage(client, self._names.namespace, model, self._engine.layout)
        log.info("tierd: caching %s in the namespace %s", model, self._names.namespace)

    async def finish_stores(self) -> None:
        await asyncio.gather(*(task for _, task in self._stores.values()))

    async def complete(self, exchange: Exchange, is_chat: bool) -> None:
        async with self._scales_lock:
            defaults = self._defaults
        try:
            prompt = await read_prompt(self._server, exchange.body, is_chat, defaults)
        except ServerError:  # The request will fail in the same way, so it need not queue.
            await self.send_unpinned(exchange)
            return
        async with AsyncExitStack() as stack:
            slot = None
            if prompt and prompt.slot is not None:
                slot = await self.slots.reserve_id(prompt.slot)
                stack.callback(self.slots.release, slot)
            else:
                await stack.enter_async_context(self.slots.turn())
            if not (prompt and (lookup := await self._look_up(prompt))):
                await self.send_unpinned(exchange)
                return
            if not slot:
                slot = await self._reserve(lookup)
                stack.callback(self.slots.release, slot)
            exchange.begun = True
            await self._run(exchange, slot, lookup)

    async def pass_through(self, exchange: Exchange) -> None:
        """Runs a request of another route, which may use any slots."""
        async with self.slots.turn():
            await self.send_unpinned(exchange)

    async def send_unpinned(self, exchange: Exchange) -> None:
        fields = read_fields(exchange.body)
        if fields is None or fields.get("n_cache_reuse") or "instances" in fields:
            self.slots.suspect()  # Vertex AI's route wraps other requests in "instances".
        with self.slots.any_slot():
            await exchange.send()

    async def set_scales(self, exchange: Exchange) -> None:
        """Runs a POST /lora-adapters. New requests wait until its outcome is known."""
        async with self._scales_lock:
            await exchange.send()
            try:
                scales = [each["scale"] for each in await self._server.call("/lora-adapters")]
                self._defaults = self._defaults._replace(scales=tuple(scales))
            except ServerError as error:
                log_miss(error)
                self._defaults = self._defaults._replace(scales=None)

    async def act_on_slot(self, exchange: Exchange, id: int, path: Path | None) -> None:
        """Runs a client's own save, restore or erase. `path` is the file that it names."""
        slot = await self.slots.reserve_id(id)
        try:
            await exchange.send()
            if b'"n_saved":' not in exchange.last_bytes:
                self.slots.spoil(slot)  # Nothing says where the client's file came from.
                slot.tokens, slot.known = NO_TOKENS, False
            if path and b'"n_restored":' in exchange.last_bytes:
                with suppress(*_FAILURES):
                    slot.tokens, slot.known = saved_tokens(path), True
                    slot.scales = self._defaults.scales or ()
        finally:
            self.slots.release(slot)

    async def _look_up(self, prompt: Prompt) -> _Lookup | None:
        """Returns None if tierd can do nothing for the prompt. The server's own cache may help."""
        active = [each for each, scale in zip(self._engine.adapters, prompt.scales) if scale]
        if any("alora_invocation_tokens" in each for each in active):
            return None  # The KV of a token then depends on the tokens after it.
        if not (self._storage and 0 < len(prompt.tokens) < self._engine.slot_tokens):
            return None
        await self._await_better_store(prompt)
        salt, request_id, hit = self._names.salt(prompt.scales), os.urandom(16).hex(), Hit()
        chain, monitor = Chain(prompt.tokens, salt), self._metrics.monitor
        try:
            async with asyncio.timeout(self._settings.lookup_timeout):
                hit = await self._use_storage(Storage.find, chain, request_id)
        except Unsupported as error:
            log_miss(error)
            monitor.count("skipped_loads", "weights")
            return None
        except _FAILURES as error:
            if isinstance(error, TimeoutError):
                error = Timeout(f"no answer to a lookup in {self._settings.lookup_timeout} s")
            monitor.failed("lookup", error)
            monitor.count("skipped_loads", "unavailable")
            if not monitor.client.connected:
                return None
        return _Lookup(prompt, salt, chain, hit, request_id)

    async def _await_better_store(self, prompt: Prompt) -> None:
        """A conversation can return after it has lost its slot, but before it is in tierd."""
        idle = [slot for slot in self.slots.all if slot.saving or not slot.reserved]
        held = max((slot.shared(prompt.tokens, prompt.scales) for slot in idle), default=0)
        better = [
            task
            for tokens, task in self._stores.values()
            if common_length(tokens, prompt.tokens) >= held + BLOCK_TOKENS
        ]
        if better:
            await asyncio.wait(better, timeout=self._settings.lookup_timeout)

    async def _reserve(self, lookup: _Lookup) -> Slot:
        busy = []
        if self.slots.unpinned:
            with suppress(ServerError):  # The user may have turned this route off.
                busy = [x["id"] for x in await self._server.call("/slots") if x["is_processing"]]
        prompt = lookup.prompt
        return await self.slots.reserve_for(prompt.tokens, prompt.scales, lookup.hit.tokens, busy)

    async def _run(self, exchange: Exchange, slot: Slot, lookup: _Lookup) -> None:
        prompt, slots = lookup.prompt, self.slots
        await self._prepare(slot, lookup)
        if exchange.hung_up:
            return
        fields = {"id_slot": slot.id, **lora_field(prompt.scales)}
        if _would_shift(slot, prompt):
            slots.spoil(slot)
        else:
            fields["n_cache_reuse"] = 0  # Then nothing is shifted, whatever the slot really holds.
        slot.tokens, slot.known = prompt.tokens, not slots.unpinned
        slots.make_room(slot, len(prompt.tokens))
        await exchange.send(**fields)

        slot.saving, timings = True, exchange.timings
        length = len(prompt.tokens) + timings.predicted_n if timings else None
        if not length or length >= self._engine.slot_tokens:
            slot.known = False
            if self._engine.flags.switch("context-shift"):
                slots.spoil(slot)
        if timings:
            self._learn_speed(timings)
        # The last token of a reply is never computed.
        has_news = not length or (length - 1) // BLOCK_TOKENS > lookup.hit.tokens // BLOCK_TOKENS
        if slot.exact and exchange.status < 400 and (has_news or self._engine.layout.has_tail):
            await self._save(slot, lookup)
        slots.make_room(slot, length or len(slot.tokens))

    async def _prepare(self, slot: Slot, lookup: _Lookup) -> None:
        prompt, hit, monitor = lookup.prompt, lookup.hit, self._metrics.monitor
        held = self.slots.held(slot, prompt.tokens, prompt.scales)
        if hit.tokens > held:
            if hit.seconds > self._prefill_seconds(hit.tokens - held) + _NOISE_SECONDS:
                monitor.count("skipped_loads", "slower")
            else:
                await self._restore(slot, lookup, held)
        # KV that is not exact stays while it saves much work, as it does in the plain server.
        useful = slot.known and slot.shared(prompt.tokens, prompt.scales) > SIMILAR * len(
            prompt.tokens
        )
        if slot.scales != prompt.scales or not (slot.exact or useful):
            try:
                await self._renew(slot, prompt.scales)
                await self._server.erase(slot.id)
            except ServerError as error:
                self.slots.spoil(slot)
                monitor.failed("load", error)

    async def _restore(self, slot: Slot, lookup: _Lookup, held: int) -> None:
        prompt, path = lookup.prompt, self._scratch.new_file()
        allowed = max(self._settings.timeout, self._prefill_seconds(lookup.hit.tokens - held))
        arguments = lookup.chain, lookup.hit.tokens, slot.id, path, time.monotonic() + allowed
        try:
            length = await self._use_storage(Storage.load, *arguments, lookup.request_id)
            if length > held:
                await self._renew(slot, prompt.scales)
                await self._restore_file(slot, path, length)
                slot.tokens = prompt.tokens[:length]
                self._metrics.restored_tokens += length
        except _FAILURES as error:
            slot.exact &= not isinstance(error, ServerError)
            self._metrics.monitor.failed("load", error)
        finally:
            self._remove(path)

    async def _restore_file(self, slot: Slot, path: Path, length: int) -> None:
        """If the slots share their cells, a restore fails where a prefill would empty idle ones."""
        await self._erase_idle(self.slots.make_room(slot, length))
        try:
            await self._server.restore(slot.id, path)
        except ServerError:
            if self._engine.layout.streams != 1:
                raise
            await self._erase_idle(self.slots.all)  # They may hold more than is known.
            await self._server.restore(slot.id, path)

    async def _renew(self, slot: Slot, scales: Scales) -> None:
        """Prepares a slot for an erase or a restore, neither of which resets all of it.

        The slot keeps its LoRA scales, so the next request with others would drop the restored
        tokens. It also keeps its checkpoints of a tail, which the server could later take for the
        new conversation's. A request of one token sets the former and drops the latter.
        """
        self.slots.renewing(slot, scales)
        if scales or self._engine.layout.has_tail:
            await self._server.compute(slot.id, [1], **lora_field(scales))

    async def _erase_idle(self, slots: list[Slot]) -> None:
        for slot in slots:
            if not slot.reserved:
                await self.slots.reserve_id(slot.id)
                try:
                    slot.tokens = NO_TOKENS
                    await self._server.erase(slot.id)
                finally:
                    self.slots.release(slot)

    async def _save(self, slot: Slot, lookup: _Lookup) -> None:
        """Holds the slot while the server writes its state. A task then stores that in tierd."""
        if slot.id in self._stores:
            await asyncio.wait([self._stores[slot.id][1]], timeout=self._settings.lookup_timeout)
        if slot.id in self._stores:
            self._metrics.monitor.failed("store", Timeout("the daemon is slow to take blocks"))
            return
        path, asked = self._scratch.new_file(), lookup.prompt.tokens
        slot.known = not self.slots.unpinned
        try:
            await self._server.save(slot.id, path)
            slot.tokens = tokens = saved_tokens(path)
        except _FAILURES as error:
            slot.known, tokens = False, NO_TOKENS
            self._metrics.monitor.failed("store", error)
        if common_length(tokens, asked) < min(len(tokens), len(asked)):
            self.slots.spoil(slot)  # Some builds shift the context without being asked to.
        if slot.exact and len(tokens) >= BLOCK_TOKENS:
            self._stores[slot.id] = tokens, asyncio.create_task(self._store(slot.id, path, lookup))
        else:
            self._remove(path)

    async def _store(self, slot_id: int, path: Path, lookup: _Lookup) -> None:
        try:
            added = await self._use_storage(Storage.store, path, lookup.salt, lookup.request_id)
            self._metrics.stored_tokens += added
        except _FAILURES as error:
            self._metrics.monitor.failed("store", error)
        finally:
            self._remove(path)
            del self._stores[slot_id]

    def _remove(self, path: Path) -> None:
        """Freeing a large file's pages would hold up every stream, so a thread does it."""
        submit(self._threads, partial(path.unlink, missing_ok=True))

    def _prefill_seconds(self, tokens: int) -> float:
        return tokens / self._prefill_speed if self._prefill_speed else math.inf

    def _learn_speed(self, timings: Timings) -> None:
        if timings.prompt_n >= _TIMED_TOKENS and not self._settings.prefill_tokens_per_second:
            speed = 1000 * timings.prompt_n / max(timings.prompt_ms, 1e-3)
            self._prefill_speed = (speed + (self._prefill_speed or speed)) / 2

    async def _use_storage(self, method: Callable[..., T], *arguments: object) -> T:
        """Calls a method of `Storage` on a thread, unless the server's files have changed."""

        def call() -> T:
            self._files.check()
            return method(self._storage, *arguments)

        return await self._in_thread(call)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(submit(self._threads, partial(work, *arguments)))


def _would_shift(slot: Slot, prompt: Prompt) -> bool:
    """Whether --cache-reuse finds the prompt's next tokens further on in the slot."""
    start, count = slot.shared(prompt.tokens, prompt.scales), prompt.shift_tokens
    wanted = prompt.tokens[start : start + max(0, count)]
    return (
        slot.known
        and len(wanted) == count > 0
        and wanted.tobytes() in slot.tokens[start:].tobytes()
    )
