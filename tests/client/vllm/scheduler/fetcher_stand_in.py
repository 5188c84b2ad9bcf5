"""A stand-in for a connector that fetches a prefiller's KV. It claims to, and writes nothing.

A request's params may say that it has the prompt `cached`, that it loads `at_once`, in the step, or
that it is `undecided`.
"""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

FETCHER = {"kv_connector": "Fetcher", "kv_connector_module_path": __name__, "kv_role": "kv_both"}


@dataclass
class Fetches(KVConnectorMetadata):
    requests: set


class Fetcher(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.fetched, self._new = [], set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        params = request.kv_transfer_params or {}
        if params.get("undecided"):
            return None, False
        if not (params.get("do_remote_prefill") or params.get("cached")):
            return 0, False
        return request.num_tokens - 1 - num_computed_tokens, not params.get("at_once")

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.kv_transfer_params.update(do_remote_prefill=False, cached=False)
            self.fetched.append(num_external_tokens)
            if not request.kv_transfer_params.get("at_once"):
                self._new.add(request.request_id)

    def build_connector_meta(self, scheduler_output):
        new, self._new = self._new, set()
        return Fetches(new)

    def get_finished(self, finished_req_ids):
        return set(), self._connector_metadata.requests

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
