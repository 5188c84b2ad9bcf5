"""Decides what each request loads from tierd and stores there."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadingManager,
    OffloadPolicy,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    get_offload_group_idx,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from tierd.v1 import wire
from tierd_client.adapter.metrics import HealthMonitor, as_label
from tierd_client.errors import Refused
from tierd_client.vllm.compat import EngineCache
from tierd_client.vllm.events.announcer import Announcer
from tierd_client.vllm.events.metadata import ChunkDescriber
from tierd_client.vllm.messages import Job, LookupAnswer, Pin, Question, ShardInfo, Use
from tierd_client.vllm.model import GroupShape, hit_tokens, lora_id
from tierd_client.vllm.scheduler.daemons import Daemons
from tierd_client.vllm.scheduler.gpu_cache import GpuCacheTracker, StaleKvTracker
from tierd_client.vllm.scheduler.handoff import Handoff, PrefillWait
from tierd_client.vllm.scheduler.hints import Hints, PinLabels, read_hints
from tierd_client.vllm.scheduler.requests import KeyChains, KeyedRequest, Place, TrackedRequest
from tierd_client.vllm.scheduler.siblings import FOREIGN, Siblings
from tierd_client.vllm.scheduler.weights import WeightsRegistry
from tierd_client.vllm.settings import Settings

_SOURCES = {"ram": CacheHitSource.HOST, "disk": CacheHitSource.DISK, "peer": CacheHitSource.P2P}
_OUTDATED = Refused(
    "vLLM reuses KV from before a weight update: reset its prefix cache", reason="outdated"
)


class Manager(OffloadingManager):
    """Answers vLLM's offloading scheduler, and never waits for the daemon.

    As a request goes through the queue, it passes `arrived`, `_hits_engine_cache`, `considered` and
    `admitted`. vLLM asks about each chunk in `lookup`, and gets the workers' jobs from
    `prepare_load` and `prepare_store`.
    """

    def __init__(
        self,
        settings: Settings,
        monitor: HealthMonitor,
        shapes: Sequence[GroupShape],
        lookahead: int,
        replicated: bool,
        model_facts: str,
    ) -> None:
        self.monitor, self.registry = monitor, WeightsRegistry(monitor, shapes, replicated)
        self._settings, self._shapes, self._lookahead = settings, shapes, lookahead
        self._groups = {shape.id: number for number, shape in enumerate(shapes)}
        self.daemons = Daemons(monitor, settings, shapes)
        self._model_facts = model_facts
        self._pin_labels = PinLabels(settings.max_keep_seconds)
        monitor.count("skipped_loads", "prefiller", 0)
        self._requests: dict[str, TrackedRequest] = {}
        self._handoffs: list[tuple[TrackedRequest, dict[str, Any]]] = []
        self._awaited_epoch = 0  # No request starts before the workers have answered this one.
        self.announcer: Announcer | None = None

    def bind(self, cache: EngineCache, blocks_per_chunk: int, replayed: bool) -> None:
        """Starts to follow the engine's own cache. `replayed` says that events have a replay
        socket.
        """
        self._tokens_per_block, self.gpu_cache = cache.tokens_per_block, GpuCacheTracker(cache)
        cache.on_hit(self._hits_engine_cache)
        cache.on_reset(self._engine_cache_was_reset)
        self._stale_kv = StaleKvTracker(cache, list(self._groups), self._all_requests, _OUTDATED)
        foreign = StaleKvTracker(cache, list(self._groups), self._all_requests, FOREIGN)
        self.siblings = Siblings(foreign, self._model_facts, self._settings.trust_other_connectors)
        full = [group for group, shape in enumerate(self._shapes) if not shape.window]
        if cache.publishes_events and full:  # llm-d scores only groups with full attention.
            shape, settings = self._shapes[full[0]], self._settings
            describer = ChunkDescriber(cache, shape, blocks_per_chunk, settings.keep_tokens)
            self.announcer = Announcer(self.monitor, settings, describer, full[0], replayed)

    def workers_have(self, shards: Sequence[ShardInfo]) -> None:
        """Takes the workers' reports, and changes namespaces if their weights have changed."""
        has_changed = self.registry.update(shards)
        self.daemons.workers_are(self.registry.shards)
        if has_changed:
            model = self.registry.model
            self._stale_kv.mark()
            self.gpu_cache.start_over(model.groups if model else ())
            if announcer := self.announcer:
                watched = self.daemons.own_shards(model, announcer.group) if model else ()
                announcer.start_over(model.id if model else "", watched)

    def arrived(self, request: Request) -> None:
        """Starts a new request's lookup, and asks the workers whether their weights have changed.

        Weights mostly change in an idle engine, where an answer takes no time, so requests wait for
        it there. A busy engine goes on with what it knows: if that is wrong, the workers refuse the
        job.
        """
        if self.announcer:
            self.announcer.begin()
        hints = read_hints(request)
        if self._settings.salted_only and not request.cache_salt:
            self._release(hints, None)
            return
        epoch = self.registry.request_report()
        if not self._requests:
            self._awaited_epoch = epoch
        awaited = epoch if request.lora_request else self._awaited_epoch
        tracked = TrackedRequest(request, hints, awaited)
        if hints.prefilled:
            tracked.wait = PrefillWait(self._settings.prefill_wait, self._settings.timeout)
        self._requests[request.request_id] = tracked
        self._look_up(tracked)
        self._release(hints, tracked.keyed)

    def considered(self, request: Request) -> None:
        """Repeats a lookup that is out of date, before vLLM asks what the request can load."""
        if tracked := self._requests.get(request.request_id):
            keyed = self._current(tracked)
            if (
                not keyed
                or keyed.loaded  # That load failed, or the request would not be back.
                or keyed.preemptions != request.num_preemptions
                or keyed.lookup.fresh_until < time.monotonic()
            ):
                self._look_up(tracked)

    def awaits_weights(self, request: Request) -> bool:
        """Whether a request should wait for the report that `arrived` or a reset has asked for."""
        tracked = self._requests.get(request.request_id)
        if not tracked or request.skip_reading_external_kv:  # vLLM lets no connector delay these.
            return False
        return not self.registry.has_reported(tracked.weights_report_epoch)

    def awaits_prefiller(self, request: Request) -> bool:
        """Whether a decoder's request should wait for chunks that its prefiller is storing."""
        tracked = self._requests.get(request.request_id)
        if not (tracked and (wait := tracked.wait)) or self.siblings.will_fetch(request):
            return False
        if not self._keeps_waiting(tracked, wait):
            tracked.wait = None
        return tracked.wait is not None

    def will_compute(self, request_ids: Collection[str]) -> None:
        """Hears of a step's requests. Each step of a prefill for a decoder checks the weights."""
        if any(each.is_prefill for each in map(self._requests.get, request_ids) if each):
            self.registry.request_report()
        if request_ids:
            self.registry.engine_is_awake()

    def handoff(self, request: Request) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for a prefiller's reply, which its decoder will get.

        vLLM asks for them before it passes on the workers' report of the last step, which may show
        other weights. So `complete_handoffs` adds the weights' name, before the reply is sent.
        """
        tracked = self._requests.get(request.request_id)
        if not (tracked and tracked.is_prefill):
            return None
        hints: dict[str, Any] = {} if tracked.hints.store else {"store": False}
        self._handoffs.append((tracked, hints))
        return {"tierd": hints}

    def complete_handoffs(self) -> None:
        while self._handoffs:
            tracked, hints = self._handoffs.pop()
            if (keyed := self._current(tracked)) and tracked.is_own:
                answer = self.daemons.poll(keyed.lookup, waiting=False)
                tokens = hit_tokens(self._shapes, keyed.in_tierd(answer))
                nodes = self.daemons.fleet_ids[: wire.MAX_NAMED_NODES]
                weights = keyed.weights_name(self._model_facts)
                hints["prefilled"] = Handoff(keyed.model.id, weights, nodes, tokens)._asdict()

    def admitted(self, request: Request, loaded_tokens: int) -> None:
        if not (tracked := self._requests.get(request.request_id)):
            return
        self.siblings.admitted(tracked, loaded_tokens)
        self._stale_kv.admitted(request, self.registry.adapter_of(request))
        if tracked.stale:  # What it computes is stale too, also once its hit has been evicted.
            self._stale_kv.mark_request(request, tracked.local_tokens)
        if tracked.skipped:
            self.monitor.count("skipped_loads", tracked.skipped)
        if (keyed := self._current(tracked)) and not keyed.loaded:
            held = [
                keyed.chains.of(group)[: tracked.local_tokens // shape.tokens]
                for group, shape in enumerate(self._shapes)
            ]
            self.gpu_cache.used(held)
            self.daemons.used(keyed.model, Use(held))

    def on_new_request(self, context: ReqContext) -> RequestOffloadingContext:
        # Offer what the engine had cached too: the daemon may have lost it, or never had it.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, context: ReqContext) -> LookupResult:
        tracked, place = self._requests.get(context.req_id), self._place(key, context)
        if not tracked or not place or self.siblings.will_fetch(tracked.request):
            return LookupResult.MISS
        answer: LookupAnswer | None = LookupAnswer(skip="weights")
        if tracked.keyed:
            answer = self.daemons.poll(tracked.keyed.lookup, waiting=True)
        if answer is None:
            return LookupResult.RETRY
        if answer.skip and (answer.tier(*place) or not answer.tiers):
            tracked.skipped = answer.skip
        return LookupResult.HIT if answer.tier(*place) and not answer.skip else LookupResult.MISS

    def get_load_source(self, key: bytes, context: ReqContext) -> CacheHitSource:
        tracked, place = self._requests.get(context.req_id), self._place(key, context)
        answer = tracked.keyed.lookup.answer if tracked and tracked.keyed else None
        tier = answer.tier(*place) if answer and place else None
        return _SOURCES.get(tier or "", CacheHitSource.EXTERNAL_UNSPECIFIED)

    def commit_hits(
        self, keys: Collection[bytes], context: ReqContext
    ) -> dict[bytes, CacheHitSource] | None:
        """vLLM 0.36 calls this instead of `get_load_source`."""
        return {key: self.get_load_source(key, context) for key in keys} or None

    def prepare_load(self, keys: Collection[bytes], context: ReqContext) -> Job:
        tracked = self._requests[context.req_id]
        assert tracked.keyed
        tracked.keyed.loaded = True
        return tracked.keyed.job(tracked.request, self._places(keys, context).values())

    def prepare_store(
        self, keys: Collection[bytes], context: ReqContext, *, trigger: object, drain: bool = False
    ) -> PrepareStoreOutput:
        tracked = self._requests.get(context.req_id)
        keyed = self._current(tracked) if tracked else None
        if not (tracked and keyed) or not tracked.is_own or not tracked.hints.store:
            return PrepareStoreOutput([], None, [])
        answer, new = self.daemons.poll(keyed.lookup, waiting=False), {}
        places = self._places(keys, context)
        if announcer := self.announcer:
            chunks = [chunk for group, chunk in places.values() if group == announcer.group]
            chain = keyed.chains.of(announcer.group)
            announcer.used(tracked.request, chain, chunks, tracked.local_tokens)
        for key, (group, chunk) in places.items():
            self.gpu_cache.add(group, keyed.chains.of(group)[chunk], key)
            if answer is None:  # Guess that whoever computed the engine's own hit stored it.
                known = (chunk + 1) * self._shapes[group].tokens <= tracked.local_tokens
            else:
                known = bool(answer.tier(group, chunk))
            if not known:
                new[key] = group, chunk
        if new and not self.daemons.available:
            self.monitor.count("errors", "store")
            new.clear()
        keyed.stored.update(new.values())
        tracked.stores += bool(new)
        return PrepareStoreOutput(list(new), keyed.job(tracked.request, new.values()), [])

    def complete_store(
        self, keys: Collection[bytes], context: ReqContext, *, trigger: object, success: bool = True
    ) -> None:
        tracked = self._requests[context.req_id]
        tracked.stores -= 1
        self._end_if_done(tracked)

    def on_step_end(self, context: Any) -> Any:
        """vLLM 0.36 calls this instead of `complete_store`. A load has no trigger."""
        for each in context.transfers:
            if each.trigger is not None:
                self.complete_store(each.keys, each.req_context, trigger=each.trigger)
        return base.StepResult()

    def on_request_finished(self, context: ReqContext) -> None:
        if tracked := self._requests.get(context.req_id):
            tracked.finished = True
            self._end_if_done(tracked)

    def reset_cache(self) -> None:
        """Forgets the jobs, as vLLM has. Stored blocks stay: they are right for their weights."""
        self._await_report()
        for tracked in list(self._requests.values()):
            tracked.stores = 0
            self._end_if_done(tracked)

    def shutdown(self) -> None:
        if self.announcer:
            self.announcer.close()
        self.daemons.close()
        self.gpu_cache.close()
        self.monitor.close()

    def _all_requests(self) -> Iterator[Request]:
        return (each.request for each in self._requests.values())

    def _hits_engine_cache(self, request: Request, tokens: int) -> None:
        """Checks where the KV comes from that a request will reuse, if vLLM now admits it."""
        if tracked := self._requests.get(request.request_id):
            tracked.tail_tokens, tracked.skipped = tokens % self._tokens_per_block, ""
            tracked.local_tokens = tokens - tracked.tail_tokens
            self.siblings.considered(tracked)
            tracked.stale = self._stale_kv.covers(tracked, self.registry.adapter_of(request))

    def _engine_cache_was_reset(self) -> None:
        for each in self.gpu_cache, self._stale_kv, self.siblings.foreign_kv:
            each.clear()
        self._await_report()

    def _await_report(self) -> None:
        """A reset often comes with new weights, so no request starts before they are known."""
        self._awaited_epoch = self.registry.request_report()
        for tracked in self._requests.values():
            tracked.weights_report_epoch = self._awaited_epoch

    def _keeps_waiting(self, tracked: TrackedRequest, wait: PrefillWait) -> bool:
        """Whether more of the prefiller's chunks may come. If so, it repeats the lookup in time."""
        keyed, handoff = self._current(tracked), tracked.hints.prefilled
        if not (keyed and handoff and handoff.model == keyed.model.id):
            return False
        wanted = min(handoff.tokens, hit_tokens(self._shapes, keyed.chains.all()))
        if wanted <= tracked.local_tokens or tracked.request.skip_reading_external_kv:
            return False
        if (answer := self.daemons.poll(keyed.lookup, waiting=True)) is None:
            return True
        if answer.skip or (found := hit_tokens(self._shapes, answer.tiers)) >= wanted:
            return False
        if not wait.goes_on(found):
            self.monitor.count("skipped_loads", "prefiller")
            return False
        if wait.asks_again():
            self._look_up(tracked)
        return True

    def _release(self, hints: Hints, keyed: KeyedRequest | None) -> None:
        """Ends the leases that a new request releases, and those that requests have yet to get."""
        for lease in hints.releases:
            for other in self._requests.values():
                if other.hints.message_id != hints.message_id:
                    other.hints.retains.pop(lease, None)
            label = self._pin_labels.release(lease)
            if model := self.registry.model:
                # A daemon that does not know `whole_label` unpins only the keys that it is given.
                keys = keyed.chains.all() if keyed else [[] for _ in self._shapes]
                self.daemons.pin(model, Pin(keys, label, 0))

    def _current(self, tracked: TrackedRequest) -> KeyedRequest | None:
        keyed = tracked.keyed
        if keyed and keyed.model is self.registry.model and not keyed.chains.is_outdated:
            return keyed if keyed.adapter == self.registry.adapter_of(tracked.request) else None
        return None

    def _look_up(self, tracked: TrackedRequest) -> None:
        request, model = tracked.request, self.registry.model
        adapter, before = self.registry.adapter_of(request), self._current(tracked)
        tracked.keyed = None
        if model and (adapter or not request.lora_request):
            if before:
                chains = before.chains
            else:
                lora = lora_id(adapter) if adapter else None
                chains = KeyChains(request, self._shapes, self._lookahead, lora)
            # What another connector fetches, or an earlier lookup has found, needs no promotion.
            promoted = tracked.wait.tokens if tracked.wait else 0
            promoted = request.num_tokens if self.siblings.will_fetch(request) else promoted
            held = [
                max(self.gpu_cache.leading_chunks(request, shape), promoted // shape.tokens)
                for shape in self._shapes
            ]
            nodes = tracked.hints.prefilled.nodes if tracked.hints.prefilled else []
            question = Question(as_label(request.request_id), chains.all(), held, nodes)
            lookup = self.daemons.start(model, question)
            tracked.keyed = KeyedRequest(model, adapter, chains, lookup, request.num_preemptions)

    def _place(self, key: bytes, context: ReqContext) -> Place | None:
        """Returns a key's group and chunk, or None for a recurrent prompt's part-filled end."""
        group = self._groups[get_offload_group_idx(key)]
        count, rest = divmod(context.get_offload_key_position(key), self._shapes[group].tokens)
        return None if rest else (group, count - 1)

    def _places(self, keys: Collection[bytes], context: ReqContext) -> dict[bytes, Place]:
        return {key: place for key in keys if (place := self._place(key, context))}

    def _end_if_done(self, tracked: TrackedRequest) -> None:
        if not tracked.finished or tracked.stores:
            return
        del self._requests[tracked.request.request_id]
        if (keyed := tracked.keyed) and (pins := list(self._pin_labels.grant(tracked.hints))):
            keys = keyed.to_keep(self.daemons.poll(keyed.lookup, waiting=False))
            for label, seconds in pins:
                self.daemons.pin(keyed.model, Pin(keys, label, seconds))
