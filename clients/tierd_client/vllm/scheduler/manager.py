"""Decides what each request loads from tierd and stores there."""

import time
from collections.abc import Collection, Sequence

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

from tierd_client.adapter.metrics import HealthMonitor, as_label
from tierd_client.vllm.compat import EngineCache
from tierd_client.vllm.events.announcer import Announcer
from tierd_client.vllm.events.metadata import ChunkDescriber
from tierd_client.vllm.messages import Job, ShardInfo
from tierd_client.vllm.model import GroupShape, lora_id
from tierd_client.vllm.scheduler.gpu_cache import GpuCacheTracker, StaleKvTracker
from tierd_client.vllm.scheduler.lookups import LookupAnswer, Lookups
from tierd_client.vllm.scheduler.requests import (
    KeyChains,
    KeyedRequest,
    Place,
    TrackedRequest,
    read_hints,
)
from tierd_client.vllm.scheduler.weights import WeightsRegistry
from tierd_client.vllm.settings import Settings

_SOURCES = {"ram": CacheHitSource.HOST, "disk": CacheHitSource.DISK, "peer": CacheHitSource.P2P}


class Manager(OffloadingManager):
    """Answers vLLM's offloading scheduler, and never waits for the daemon.

    The connector calls `arrived`, `considered` and `admitted` as a request goes through the queue.
    vLLM then asks about each chunk in `lookup`, and gets the workers' jobs from `prepare_load` and
    `prepare_store`.
    """

    def __init__(
        self,
        settings: Settings,
        monitor: HealthMonitor,
        shapes: Sequence[GroupShape],
        lookahead: int,
        replicated: bool,
    ) -> None:
        self.monitor, self.registry = monitor, WeightsRegistry(monitor, shapes, replicated)
        self._settings, self._shapes, self._lookahead = settings, shapes, lookahead
        self._groups = {shape.id: number for number, shape in enumerate(shapes)}
        self._lookups = Lookups(monitor, settings, shapes)
        self._requests: dict[str, TrackedRequest] = {}
        self._reset_epoch = 0
        self.announcer: Announcer | None = None

    def bind(self, cache: EngineCache, blocks_per_chunk: int, replayed: bool) -> None:
        """Starts to follow the engine's own cache. `replayed` says that events have a replay
        socket.
        """
        self.gpu_cache = GpuCacheTracker(cache)
        self._stale_kv = StaleKvTracker(
            cache, list(self._groups), lambda: (each.request for each in self._requests.values())
        )
        full = [group for group, shape in enumerate(self._shapes) if not shape.window]
        if cache.publishes_events and full:  # llm-d scores only groups with full attention.
            shape, settings = self._shapes[full[0]], self._settings
            describer = ChunkDescriber(cache, shape, blocks_per_chunk, settings.keep_tokens)
            self.announcer = Announcer(self.monitor, settings, describer, full[0], replayed)

    def workers_have(self, shards: Sequence[ShardInfo]) -> None:
        """Takes the workers' reports, and changes namespaces if their weights have changed."""
        if self.registry.update(shards):
            self._stale_kv.mark()
            self.gpu_cache.start_over(self.registry.model.groups if self.registry.model else ())
            if self.announcer:
                self.announcer.start_over(self.registry.model)

    def arrived(self, request: Request) -> None:
        """Starts a new request's lookup, and asks the workers whether their weights have changed.

        Weights mostly change in an idle engine, where an answer takes no time, so a request waits
        for it there. A busy engine goes on with what it knows: if that is wrong, the workers refuse
        the job.
        """
        self.gpu_cache.notice_reset()
        if self._settings.salted_only and not request.cache_salt:
            return
        hints = read_hints(request.kv_transfer_params, self._settings.max_keep_seconds)
        epoch = self.registry.request_report()
        waits = request.lora_request or not self._requests
        tracked = TrackedRequest(request, hints, epoch if waits else self._reset_epoch)
        self._requests[request.request_id] = tracked
        self._look_up(tracked)

    def considered(self, request: Request, local_tokens: int) -> None:
        """Repeats a lookup that is out of date, before vLLM asks what the request can load."""
        if tracked := self._requests.get(request.request_id):
            tracked.local_tokens, tracked.skipped = local_tokens, ""
            adapter = self.registry.adapter_of(request)
            tracked.stale = self._stale_kv.covers(request, adapter, local_tokens)
            keyed = self._current(tracked)
            if (
                not keyed
                or keyed.loaded  # That load failed, or the request would not be back.
                or keyed.preemptions != request.num_preemptions
                or keyed.lookup.fresh_until < time.monotonic()
            ):
                self._look_up(tracked)

    def admitted(self, request: Request) -> None:
        if not (tracked := self._requests.get(request.request_id)):
            return
        self._stale_kv.admitted(request, self.registry.adapter_of(request))
        if tracked.skipped:
            self.monitor.count("skipped_loads", tracked.skipped)
        if (keyed := self._current(tracked)) and not keyed.loaded:
            for group, shape in enumerate(self._shapes):
                if count := tracked.local_tokens // shape.tokens:
                    self.gpu_cache.used(group, keyed.chains.of(group)[:count])

    def on_new_request(self, context: ReqContext) -> RequestOffloadingContext:
        # Offer what the engine had cached too: the daemon may have lost it, or never had it.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, context: ReqContext) -> LookupResult:
        tracked, place = self._requests.get(context.req_id), self._place(key, context)
        if not tracked or not place:
            return LookupResult.MISS
        if not self.registry.has_reported(tracked.weights_report_epoch):
            return LookupResult.RETRY
        answer: LookupAnswer | None = LookupAnswer(skip="weights")
        if tracked.keyed:
            answer = self._lookups.poll(tracked.keyed.lookup, waiting=True)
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

    def prepare_load(self, keys: Collection[bytes], context: ReqContext) -> Job:
        tracked = self._requests[context.req_id]
        assert tracked.keyed
        tracked.keyed.loaded = True
        return tracked.keyed.job(tracked.request, self._places(keys, context).values())

    def prepare_store(
        self, keys: Collection[bytes], context: ReqContext, *, trigger: object
    ) -> PrepareStoreOutput:
        tracked = self._requests.get(context.req_id)
        keyed = self._current(tracked) if tracked else None
        if not (tracked and keyed) or tracked.stale or not tracked.hints.store:
            return PrepareStoreOutput([], None, [])
        answer, new = self._lookups.poll(keyed.lookup, waiting=False), {}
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
        if new and not self._lookups.available:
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

    def on_request_finished(self, context: ReqContext) -> None:
        if tracked := self._requests.get(context.req_id):
            tracked.finished = True
            self._end_if_done(tracked)

    def reset_cache(self) -> None:
        """Forgets the jobs, as vLLM has. Stored blocks stay: they are right for their weights."""
        self._reset_epoch = self.registry.request_report()
        self.gpu_cache.notice_reset()
        for tracked in list(self._requests.values()):
            tracked.stores, tracked.weights_report_epoch = 0, self._reset_epoch
            self._end_if_done(tracked)

    def shutdown(self) -> None:
        if self.announcer:
            self.announcer.close()
        self._lookups.close()
        self.gpu_cache.close()
        self.monitor.close()

    def _current(self, tracked: TrackedRequest) -> KeyedRequest | None:
        if (keyed := tracked.keyed) and keyed.model is self.registry.model:
            return keyed if keyed.adapter == self.registry.adapter_of(tracked.request) else None
        return None

    def _look_up(self, tracked: TrackedRequest) -> None:
        request, model = tracked.request, self.registry.model
        adapter, tracked.keyed = self.registry.adapter_of(request), None
        if model and (adapter or not request.lora_request):
            lora = lora_id(adapter) if adapter else None
            chains = KeyChains(request, self._shapes, self._lookahead, lora)
            keys = [list(chains.of(group)) for group in range(len(self._shapes))]
            held = [self.gpu_cache.leading_chunks(request, shape) for shape in self._shapes]
            lookup = self._lookups.start(as_label(request.request_id), model.groups, keys, held)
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
        if tracked.hints.keep_seconds and (keyed := tracked.keyed):
            answer = self._lookups.poll(keyed.lookup, waiting=False)
            for number, group in enumerate(keyed.model.groups):
                self._lookups.pin(group, keyed.to_keep(number, answer), tracked.hints.keep_seconds)
