"""What the scheduler and the workers tell each other, inside vLLM's own messages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.v1.kv_offload.base import LoadStoreSpec

ShardSizes = list[dict[str, int]]  # For each KV group, this has its namespaces' block sizes.


class Heads(NamedTuple):
    """The KV heads that one rank holds, and how many the model has."""

    own: Sequence[int]
    total: int


@dataclass
class ShardInfo(KVConnectorHandshakeMetadata):
    """What one worker has loaded.

    `chunk_bytes` has a size for each KV group, or 0 where this pipeline stage has none of its
    layers. `weights` is their hash, and is empty while they cannot be read. `adapters` has each
    LoRA adapter's hash. `weights_report_epoch` is the latest one that this worker has answered.
    With `heads`, each head is a shard, and `chunk_bytes` is for one. The last three describe the
    worker's daemon, and are set only if the engine may span nodes.
    """

    rank: int
    layout: str
    blocks_per_chunk: int
    chunk_bytes: list[int]
    weights: str
    adapters: dict[int, str]
    weights_report_epoch: int = 0
    heads: Heads | None = None
    daemon: str = ""
    connected: bool = False
    fleet_id: str = ""


class Question(NamedTuple):
    """A lookup of each KV group's `keys`, of which the engine needs none of the first `held`.

    `nodes` are those on which a prefiller is storing them.
    """

    request_id: str
    keys: list[list[bytes]]
    held: list[int]
    nodes: Sequence[str]


class LookupAnswer(NamedTuple):
    """The tier of each chunk, by KV group. If `skip` is set, it says why none is to be loaded."""

    tiers: Sequence[Sequence[str | None]] = ()
    skip: str = ""

    def tier(self, group: int, chunk: int) -> str | None:
        return self.tiers[group][chunk] if self.tiers and chunk < len(self.tiers[group]) else None


class Pin(NamedTuple):
    """Pins each KV group's `keys` under a label. With 0 `seconds`, it ends the label's pins."""

    keys: list[list[bytes]]
    label: str
    seconds: float


class Use(NamedTuple):
    """Says that the engine has reused each KV group's `keys` from its own cache."""

    keys: list[list[bytes]]


class Errand(NamedTuple):
    """A call that some workers make for the scheduler. `shards` has their nodes' shards by rank."""

    number: int
    shards: dict[int, ShardSizes]
    call: Question | Pin | Use


class GroupChunks(NamedTuple):
    """One KV group's chunks in a job. `names` has each rank's namespaces."""

    names: dict[int, list[str]]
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
    errands: Sequence[Errand] = ()


@dataclass
class WorkerReport(OffloadingWorkerMetadata):
    """What the workers send back after a step: any ShardInfo that changed, counts and answers."""

    shards: list[ShardInfo] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    answers: list[tuple[int, LookupAnswer]] = field(default_factory=list)  # By errand's number.

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(
            **vars(super().aggregate(other)),
            shards=self.shards + other.shards,
            counts=self.counts + other.counts,
            answers=self.answers + other.answers,
        )
