"""Follows what the other connectors in a MultiConnector load, which may come from other weights."""

from vllm.v1.request import Request, RequestStatus

from tierd_client.adapter.misses import log_miss
from tierd_client.errors import Refused
from tierd_client.vllm.scheduler.gpu_cache import StaleKvTracker
from tierd_client.vllm.scheduler.requests import TrackedRequest

FOREIGN = Refused(
    "KV that another connector loaded may come from other weights, so it is not stored: see "
    '"trust_other_connectors" in the docs',
    reason="foreign",
)


class Siblings:
    """Sets `is_foreign` on each request whose KV rests on a load that tierd cannot trust.

    `count` is the number of other connectors, and `foreign_kv` remembers the blocks of such loads.
    """

    def __init__(self, foreign_kv: StaleKvTracker, model_facts: str, trusts_all: bool) -> None:
        self.count = 0
        self.foreign_kv, self._model_facts, self._trusts_all = foreign_kv, model_facts, trusts_all
        self._just_admitted: tuple[TrackedRequest, int] | None = None

    def will_fetch(self, request: Request) -> bool:
        """Whether another connector will fetch it from a prefiller, which waits for that."""
        return bool(self.count and (request.kv_transfer_params or {}).get("do_remote_prefill"))

    def considered(self, tracked: TrackedRequest) -> None:
        if not self.count:
            return
        self.notice_load()
        tracked.is_queued, tracked.is_fetched = True, self.will_fetch(tracked.request)
        tracked.is_foreign = self.foreign_kv.covers(tracked, {})

    def admitted(self, tracked: TrackedRequest, loaded_tokens: int) -> None:
        """`loaded_tokens` are those that tierd itself loads."""
        self.notice_load()
        if tracked.is_queued:
            own_tokens = tracked.local_tokens + max(tracked.tail_tokens, loaded_tokens)
            self._just_admitted = tracked, own_tokens
        tracked.is_queued = False
        if tracked.is_foreign:
            self.foreign_kv.mark_request(tracked.request, tracked.local_tokens)

    def notice_load(self) -> None:
        """Checks whether another connector is loading the request that was admitted last.

        vLLM tells no connector that. It shows in the request's computed tokens, once vLLM has gone
        on to the next request or to the end of the step.
        """
        admitted, self._just_admitted = self._just_admitted, None
        if admitted:
            tracked, own_tokens = admitted
            if tracked.request.num_computed_tokens > own_tokens and not self._trusts(tracked):
                tracked.is_foreign = True
                self.foreign_kv.mark_request(tracked.request, tracked.local_tokens)
                log_miss(FOREIGN)

    def _trusts(self, tracked: TrackedRequest) -> bool:
        if tracked.request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            return False  # A load within the step is known to have failed only after the store.
        keyed, handoff = tracked.keyed, tracked.hints.prefilled
        # With two siblings, a cache may have been quicker than the connector that fetches.
        is_prefillers = tracked.is_fetched and self.count == 1
        is_same = keyed and handoff and handoff.weights == keyed.weights_name(self._model_facts)
        return self._trusts_all or bool(is_prefillers and is_same)
