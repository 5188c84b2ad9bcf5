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
    """What one worker has loaded."""

    rank: int
    layout: str
    blocks_per_chunk: int
    chunk_bytes: list[int]  # for each KV group; 0 where this pipeline stage has none of its layers
    weights: str  # empty while they cannot be read
    adapters: dict[int, str]
    weights_report_epoch: int = 0  # the latest that it has answered


class GroupChunks(NamedTuple):
    """One KV group's part in a job."""

    names: dict[int, str]  # of the namespaces, by rank
    key_scheme: str
    keys: list[bytes]
    parents: list[bytes | None]


@dataclass
class Job(LoadStoreSpec):
    """A worker refuses it unless it still has the weights that the keys stand for."""

    request_id: str
    groups: list[GroupChunks]
    weights: dict[int, str]  # by rank
    adapter: int | None
    adapter_weights: dict[int, str]


@dataclass
class StepMetadata(OffloadingConnectorMetadata):
    weights_report_epoch: int = 0  # when it rises, each worker says what it has loaded


@dataclass
class WorkerReport(OffloadingWorkerMetadata):
    shards: list[ShardInfo] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(
            **vars(super().aggregate(other)),
            shards=self.shards + other.shards,
            counts=self.counts + other.counts,
        )
