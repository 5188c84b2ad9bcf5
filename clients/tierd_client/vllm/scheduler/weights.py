"""Keeps the scheduler's view of the workers' weights up to date."""

import logging
from collections.abc import Iterable, Sequence

from vllm.v1.request import Request

from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.vllm.messages import ShardInfo
from tierd_client.vllm.model import GroupShape, ModelNamespaces, lora_id

log = logging.getLogger("vllm.tierd")  # vLLM shows INFO lines only from its own loggers.


class WeightsRegistry:
    """Knows which weights and LoRA adapters each worker has, and so which namespaces to use.

    The scheduler asks for a report by raising an epoch, which goes out with the next step. `model`
    is None while any worker cannot read its weights.
    """

    def __init__(
        self, monitor: HealthMonitor, shapes: Sequence[GroupShape], replicated: bool
    ) -> None:
        self.model: ModelNamespaces | None = None
        self._requested = self.sent_epoch = 0
        self._monitor, self._shapes, self._replicated = monitor, shapes, replicated
        self._shards: dict[int, ShardInfo] = {}
        self._logged: dict[int, str] = {}

    def request_report(self) -> int:
        """Asks the workers for a report, and returns the epoch to wait for."""
        self._requested += 1
        return self._requested

    def engine_is_awake(self) -> None:
        """Lets the epoch go out. A sleeping engine takes steps too, with its weights unmapped."""
        self.sent_epoch = self._requested

    @property
    def shards(self) -> list[ShardInfo]:
        return list(self._shards.values())

    def has_reported(self, epoch: int) -> bool:
        return all(shard.weights_report_epoch >= epoch for shard in self._shards.values())

    def adapter_of(self, request: Request) -> dict[int, str]:
        """Returns its LoRA adapter's hash by rank, or nothing unless all workers have that one."""
        return self._adapter(request.lora_request.lora_int_id) if request.lora_request else {}

    def update(self, shards: Iterable[ShardInfo]) -> bool:
        """Takes the workers' reports, and returns whether the model's own weights have changed."""
        before = self._weights()
        self._shards = dict(sorted({**self._shards, **{s.rank: s for s in shards}}.items()))
        self._log_adapters()
        if self._weights() == before:
            return False
        self.model = None
        if all(self._weights()):
            self.model = ModelNamespaces(self._monitor, self._shapes, self.shards, self._replicated)
            log.info("tierd stores %s as %s", self._monitor.model, self.model.id)
        return True

    def _adapter(self, number: int) -> dict[int, str]:
        weights = {rank: shard.adapters.get(number, "") for rank, shard in self._shards.items()}
        return weights if all(weights.values()) else {}

    def _weights(self) -> list[str]:
        return [shard.weights for shard in self._shards.values()]

    def _log_adapters(self) -> None:
        for number in {number for shard in self._shards.values() for number in shard.adapters}:
            weights = self._adapter(number)
            if weights and (id := lora_id(weights)) != self._logged.get(number):
                self._logged[number] = id
                log.info("tierd knows LoRA adapter %d by the lora_id %s", number, id)
