"""What the scheduler and the workers tell each other, inside vLLM's own messages."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.v1.kv_offload.base import LoadStoreSpec


@dataclass
class ShardInfo(KVConnectorHandshakeMetadata):
    """What one worker has loaded.

    `chunk_bytes` has a size for each KV group, or 0 where this pipeline stage has none of its
    layers. `weights` is their hash, and is empty while they cannot be read. `adapters` has each
    LoRA adapter's hash. `weights_report_epoch` is the latest one that this worker has answered.
    """

    rank: int
    layout: str
    blocks_per_chunk: int
    chunk_bytes: list[int]
    weights: str
    adapters: dict[int, str]
    weights_report_epoch: int = 0


class GroupChunks(NamedTuple):
    """One KV group's chunks in a job. `names` has each rank's namespace."""

    names: dict[int, str]
    key_scheme: str
    keys: list[bytes]
    parents: list[bytes | None]


@dataclass
class Job(LoadStoreSpec):
    """A load or a store, with the hashes of the weights that its keys stand for, by rank.

    A worker refuses the job unless it still has those weights.
    """

    request_id: str
    groups: list[GroupChunks]
    weights: dict[int, str]
    adapter: int | None
    adapter_weights: dict[int, str]


@dataclass
class StepMetadata(OffloadingConnectorMetadata):
    """What the scheduler sends to the workers with each step."""

    weights_report_epoch: int = 0  # The scheduler raises it to ask for each worker's ShardInfo.


@dataclass
class WorkerReport(OffloadingWorkerMetadata):
    """What the workers send back after a step: any ShardInfo that changed, and their counts."""

    shards: list[ShardInfo] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(
            **vars(super().aggregate(other)),
            shards=self.shards + other.shards,
            counts=self.counts + other.counts,
        )
