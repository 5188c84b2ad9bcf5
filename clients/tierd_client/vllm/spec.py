"""Builds the two halves that vLLM's offloading code drives, and declares their metrics."""

from typing import Any

from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    OffloadingCounterMetadata,
    OffloadingGaugeMetadata,
    OffloadingSpec,
)
from vllm.v1.kv_offload.config import OffloadingConfig

from tierd_client.engine_keys import vllm_scheme
from tierd_client.link import COUNTERS, GAUGES, Link, as_label
from tierd_client.vllm.manager import Manager
from tierd_client.vllm.model import Shape
from tierd_client.vllm.settings import Settings, caller_with
from tierd_client.vllm.worker import Worker

METRIC_PREFIX = "vllm:tierd_"


class TierdSpec(OffloadingSpec):
    layout: str  # known once the KV tensors are

    def __init__(self, config: OffloadingConfig, engine: VllmConfig, settings: Settings) -> None:
        super().__init__(config)
        self.replicated_layout = config.replicated_layout
        self._engine, self._settings = engine, settings
        self._model = as_label(engine.model_config.served_model_name)

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        gauges = {name: OffloadingGaugeMetadata(text) for name, text in GAUGES.items()}
        counters = {
            name: OffloadingCounterMetadata(text, (label,))
            for name, (text, label, _) in COUNTERS.items()
        }
        return {METRIC_PREFIX + name: each for name, each in (gauges | counters).items()}

    def get_manager(self) -> Manager:
        lookahead, media, shapes = self._engine.num_hash_lookahead_tokens, self._media_scheme(), []
        for group in self.config.groups:
            tokens = group.tokens_per_block * self.blocks_per_chunk
            window = group.sliding_window_size_in_chunks or 0
            scheme = vllm_scheme(tokens, lookahead) + media
            shapes.append(
                Shape(group.group_id, tokens, tokens // self.tokens_per_hash, window, scheme)
            )
        link = Link(self._settings.client(), self._model, [shape.key_scheme for shape in shapes])
        return Manager(self._settings, link, shapes, lookahead, self.replicated_layout)

    def get_worker(self, caches: CanonicalKVCaches) -> Worker:
        runner, rank = caller_with("get_model"), self.config.parallel.rank
        return Worker(
            self._settings, self._model, caches, runner, rank, self.layout, self.blocks_per_chunk
        )

    def _media_scheme(self) -> str:
        """Prompts with media are keyed by vLLM's own hashes, so engines must agree on those."""
        model = self._engine.model_config
        if not (model.is_multimodal_model or model.enable_prompt_embeds):
            return ""
        function = get_hash_fn_by_name(self._engine.cache_config.prefix_caching_hash_algo)
        return f";media={function(resolve_none_hash_seed(function)).hex()[:8]}"
