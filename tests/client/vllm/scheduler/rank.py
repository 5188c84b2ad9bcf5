"""A worker with the real connector and KV tensors, and a model that checks all that it reads."""

import copy
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from tests.client.vllm.scheduler.configs import BLOCK, WINDOW, heads_of


class Rank:
    def __init__(self, config, cache, rank, weight):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = self._rank = rank
        self._heads = np.array(heads_of(config, rank))
        self.model = torch.nn.Linear(1, 1, bias=False)
        self.model.weight.data.fill_(weight)
        self.model.register_buffer("layer_scalar", torch.ones(1))
        self.model.register_buffer("scratch", torch.rand(1), persistent=False)
        self.draft = torch.nn.Linear(1, 1, bias=False) if config.speculative_config else None
        if self.draft:
            self.draft.weight.data.fill_(0)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(cache, torch.device("cpu"), layout)
        self._layers = [
            (number, name, tensors[name].view(cache.num_blocks, -1).view(torch.int64).numpy())
            for number, group in enumerate(cache.kv_cache_groups)
            for name in group.layer_names
        ]
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        # A real worker has a process, and so this global, to itself.
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self.connector.register_kv_caches(tensors)
            self.notify_kv_cache_ready()

    def notify_kv_cache_ready(self):
        worker = SimpleNamespace(model_runner=self, synchronize_device=lambda: None)
        WorkerBase.notify_kv_cache_ready(worker)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return self.draft

    def discard_memory(self):
        self.model.weight.data.fill_(-1)
        for _, _, pages in self._layers:
            pages[:] = -1

    def update_requests(self, output):
        for _, _, pages in self._layers:
            pages[output.new_block_ids_to_zero or []] = 0
        for _, _, pages in self._layers:
            for move in output.kv_cache_block_copies or ():
                pages[move.dst_block_id] = pages[move.src_block_id]

    def begin(self, output):
        self.update_requests(output)
        self.connector.handle_preemptions(output.kv_connector_metadata)
        self.connector.bind_connector_metadata(output.kv_connector_metadata)

    def forward(self, tables, states, start, stop):
        """`states[i]` stands for the KV of token i. Those before `start` must be there already."""
        for number, (group, name, pages) in enumerate(self._layers):
            heads = np.array([0]) if name.endswith("mla") else self._heads
            values = states[:, None] + number + (heads << 8) + (int(self.model.weight.item()) << 16)
            if self.draft and number == len(self._layers) - 1:  # the draft model's layer
                values += int(self.draft.weight.item()) << 24
            table = np.array(tables[group])
            if name.endswith("mamba"):
                right = not start or (pages[table[(start - 1) // BLOCK]] == values[start - 1]).all()
                pages[table[(stop - 1) // BLOCK]] = values[stop - 1]
            else:
                slots = pages.reshape(len(pages), len(heads), BLOCK, -1)
                old = np.arange(max(0, start - WINDOW + 1) if name.endswith("window") else 0, start)
                right = (slots[table[old // BLOCK], :, old % BLOCK] == values[old, :, None]).all()
                new = np.arange(start, stop)
                slots[table[new // BLOCK], :, new % BLOCK] = values[new, :, None]
            assert right, f"rank {self._rank} read wrong KV in {name}, before token {start}"

    def end(self, output):
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(output.finished_req_ids)
        self.connector.clear_connector_metadata()
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )
