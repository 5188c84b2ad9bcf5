"""vLLM's own scheduler, stepped as its engine core would, over ranks that check their KV."""

import os
import random
import time
from collections import Counter, deque
from contextlib import suppress
from hashlib import sha256
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256 as engine_hash
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.client.vllm.scheduler.configs import cache_configs
from tests.client.vllm.scheduler.rank import Rank


def tokens(seed, count):
    return random.Random(seed).choices(range(1000), k=count)


def continued(prompt, count):
    """The prompt and what the model says after it, with a digest of each of their prefixes."""
    text, states, state = list(prompt), [], b""
    for at in range(len(prompt) + count):
        if at == len(text):
            text.append(states[-1] % 1000)
        state = sha256(state + text[at].to_bytes(4)).digest()
        states.append(int.from_bytes(state[:7]))
    return text, np.array(states)


def tierds(message):
    """Returns tierd's part of a step or a report, which MultiConnector wraps."""
    parts = getattr(message, "metadata", [message])
    return next((each for each in parts if type(each).__module__.startswith("tierd_client")), None)


class Driver:
    def __init__(self, config, kinds, blocks, weight, addresses=()):
        """`addresses` has each rank's TIERD_ADDRESS, if they are on several nodes."""
        workers, cache, (block, hashed) = cache_configs(config, kinds, blocks)
        self._lookahead = config.num_hash_lookahead_tokens
        self._drafts = (
            config.speculative_config and config.speculative_config.num_speculative_tokens
        )
        self._depth = 2 if config.scheduler_config.async_scheduling else 1
        init_none_hash(engine_hash)
        self._hasher = get_request_block_hasher(hashed, engine_hash, self._lookahead)
        self.ranks = []
        for rank, each in enumerate(workers):
            with mock.patch.dict(
                os.environ, {"TIERD_ADDRESS": addresses[rank]} if addresses else {}
            ):
                self.ranks.append(Rank(config, each, rank, weight))
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block,
            hash_block_size=hashed,
            collect_stats=True,
        )
        self.connector = self.scheduler.connector
        shards = [
            {(0, at): r.connector.get_handshake_metadata()} for at, r in enumerate(self.ranks)
        ]
        executor = SimpleNamespace(get_kv_connector_handshake_metadata=lambda: shards)
        core = SimpleNamespace(scheduler=self.scheduler, model_executor=executor)
        EngineCore._set_kv_connector_handshake_metadata(core)
        self._aggregator = KVOutputAggregator(len(self.ranks))
        self.truth, self._in_flight = {}, deque()
        self.reused, self.metrics = {}, Counter()
        self.started, self.ended = Counter(), Counter()  # jobs
        self.loads = 0
        self.reply_params = None  # the latest reply's kv_transfer_params

    def add(self, prompt, reply=1, hints=None, params=None, **fields):
        id = str(len(self.truth))
        params = {"tierd": hints} if hints else params
        extra = params and {"kv_transfer_params": dict(params)}
        sampling = SamplingParams(max_tokens=reply, ignore_eos=True, extra_args=extra)
        self.truth[id] = continued(prompt, reply + 8)
        request = Request(id, prompt, sampling, None, block_hasher=self._hasher, **fields)
        self.scheduler.add_request(request)
        return request

    def run(self, prompt, reply=1, forget=True, **fields):
        """How many of the prompt's tokens were not computed."""
        if forget:
            assert self.scheduler.reset_prefix_cache()
        request = self.add(prompt, reply, **fields)
        self.drain()
        assert list(request.all_token_ids) == continued(prompt, reply)[0]
        return self.reused[request.request_id]

    def reload(self, weight):
        for rank in self.ranks:
            rank.model.weight.data.fill_(weight)

    def drain(self):
        self.step_until(lambda: not (self.scheduler.has_requests() or self._in_flight))

    def step_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.step()

    def step(self):
        scheduled = self.scheduler.has_requests()
        if scheduled:
            output = self.scheduler.schedule()
            self._in_flight.append((output, self._execute(output)))
            if not output.num_scheduled_tokens:
                time.sleep(0.001)
        if len(self._in_flight) >= (self._depth if scheduled else 1):
            self._finish(*self._in_flight.popleft())

    def preempt_all(self, reset_connector):
        """As a pause does, once the steps in flight have ended."""
        while self._in_flight:
            self._finish(*self._in_flight.popleft())
        with suppress(RuntimeError):  # an aborted request's load still holds blocks
            self.scheduler.reset_prefix_cache(True, reset_connector)

    def close(self):
        for each in (self.connector, *(rank.connector for rank in self.ranks)):
            each.shutdown()
        if publisher := vars(self.scheduler).pop("kv_event_publisher", None):
            publisher.shutdown()

    def _execute(self, output):
        jobs = tierds(output.kv_connector_metadata)
        self.started.update([*jobs.load_jobs, *jobs.store_jobs])
        self.loads += len(jobs.load_jobs)
        stores = dict(jobs.store_jobs)
        for rank in self.ranks:
            jobs.store_jobs = dict(stores)  # each real worker has its own copy to take from
            rank.begin(output)
        ids = list(output.num_scheduled_tokens)
        sampled = [self._forward(id, output) for id in ids]
        results = [
            ModelRunnerOutput(ids, sampled, kv_connector_output=rank.end(output))
            for rank in self.ranks
        ]
        return self._aggregator.aggregate(results)

    def _forward(self, id, output):
        request, (text, states) = self.scheduler.requests[id], self.truth[id]
        stop = request.num_computed_tokens
        start = stop - output.num_scheduled_tokens[id]
        self.reused.setdefault(id, start)
        drafts = output.scheduled_spec_decode_tokens.get(id, [])
        first = right = stop - len(drafts)
        while right < stop and drafts[right - first] == text[right]:
            right += 1
        states = states[self._lookahead :].copy()
        states[right:] = -1  # what rejected drafts leave behind
        for rank in self.ranks:
            rank.forward(self.scheduler.kv_cache_manager.get_block_ids(id), states, start, stop)
        return text[first : right + 1] if first >= request.num_tokens else []

    def _finish(self, output, result):
        if outcome := tierds(result.kv_connector_output.kv_connector_worker_meta):
            self.ended.update(outcome.completed_jobs)
        for each in self.scheduler.update_from_output(output, result).values():
            stats = each.scheduler_stats and each.scheduler_stats.kv_connector_stats
            stats = stats and stats.get("TierdConnector", stats)
            for reply in each.outputs:
                if reply.finished:
                    self.reply_params = reply.kv_transfer_params
            for name, series in stats["data"].items() if stats else ():
                for labels, value in series.items() if "tierd" in name else ():
                    key = name.removeprefix("vllm:tierd_"), *labels
                    self.metrics[key] = value + (self.metrics[key] if labels else 0)
        for request in self.scheduler.running if self._drafts else ():
            drafts = self.truth[request.request_id][0][request.num_tokens :][: self._drafts]
            drafts[request.num_tokens % self._drafts] += request.num_tokens % 2
            self.scheduler.update_draft_token_ids(DraftTokenIds([request.request_id], [drafts]))
