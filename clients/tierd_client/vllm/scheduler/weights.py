"""Keeps the scheduler's view of the workers' weights up to date."""

import logging
from collections.abc import Iterable, Sequence

from tierd_client.adapter.metrics import Link
from tierd_client.vllm.messages import Shard
from tierd_client.vllm.model import Model, Shape, lora_id

log = logging.getLogger("vllm.tierd")  # vLLM shows only its own loggers' information


class Roll:
    def __init__(self, link: Link, shapes: Sequence[Shape], replicated: bool) -> None:
        self.model: Model | None = None
        self._called = self.sent = 0
        self._link, self._shapes, self._replicated = link, shapes, replicated
        self._shards: dict[int, Shard] = {}
        self._announced: dict[int, str] = {}

    def call(self) -> int:
        self._called += 1
        return self._called

    def engine_is_awake(self) -> None:
        """Calls wait for this: a sleeping engine takes empty steps, with its weights unmapped."""
        self.sent = self._called

    def answered(self, call: int) -> bool:
        return all(shard.roll_call >= call for shard in self._shards.values())

    def adapter(self, number: int) -> dict[int, str]:
        """Its weights by rank, or nothing unless every worker has it in memory."""
        weights = {rank: shard.adapters.get(number, "") for rank, shard in self._shards.items()}
        return weights if all(weights.values()) else {}

    def update(self, shards: Iterable[Shard]) -> bool:
        """Says whether the model's own weights have changed."""
        before = self._weights()
        self._shards = dict(sorted({**self._shards, **{s.rank: s for s in shards}}.items()))
        self._announce_adapters()
        if self._weights() == before:
            return False
        self.model = None
        if all(self._weights()):
            self.model = Model(self._link, self._shapes, [*self._shards.values()], self._replicated)
            log.info("tierd stores %s as %s", self._link.model, self.model.id)
        return True

    def _weights(self) -> list[str]:
        return [shard.weights for shard in self._shards.values()]

    def _announce_adapters(self) -> None:
        for number in {number for shard in self._shards.values() for number in shard.adapters}:
            weights = self.adapter(number)
            if weights and (id := lora_id(weights)) != self._announced.get(number):
                self._announced[number] = id
                log.info("tierd knows LoRA adapter %d by the lora_id %s", number, id)
