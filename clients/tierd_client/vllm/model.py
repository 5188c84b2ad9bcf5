"""Names the namespaces of the weights that the workers have. This runs in the scheduler."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from tierd_client.adapter.groups import Group, shard_name
from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.errors import Unsupported
from tierd_client.keys import namespace_name
from tierd_client.vllm.messages import ShardInfo


class GroupShape(NamedTuple):
    """Describes one KV group.

    `id` is vLLM's number for it. A chunk has `tokens` tokens, which `hashes` of vLLM's block hashes
    cover. `window` is its sliding window in chunks, or 0 for full attention.
    """

    id: int
    tokens: int
    hashes: int
    window: int
    key_scheme: str


class ModelNamespaces:
    """The namespaces of one set of weights: one for each shard of each KV group.

    One rank's KV depends on every rank's weights, so each name covers them all.
    """

    def __init__(
        self,
        monitor: HealthMonitor,
        shapes: Sequence[GroupShape],
        shards: Sequence[ShardInfo],
        replicated: bool,
    ) -> None:
        if len({shard.blocks_per_chunk for shard in shards}) > 1:
            raise Unsupported(
                'the workers disagree on the size of a chunk: set "chunk_bytes" to 1 in '
                "kv_connector_extra_config, which stores each block alone"
            )
        self.weights = {shard.rank: shard.weights for shard in shards}
        self.id = namespace_name(
            "vllm",
            shards=[[shard.layout, shard.weights, shard.chunk_bytes] for shard in shards],
            replicated=replicated,
        )
        self.names: list[dict[int, str]] = []
        self.groups: list[Group] = []
        for number, shape in enumerate(shapes):
            holders = [shard for shard in shards if shard.chunk_bytes[number]]
            count = 1 if replicated else len(holders)
            names = {
                shard.rank: shard_name(self.id, str(shape.id), shape.window, at % count, count)
                for at, shard in enumerate(holders)
            }
            labels = {"model": monitor.model, "key_scheme": shape.key_scheme}
            blocks = [
                monitor.client.namespace(names[shard.rank], shard.chunk_bytes[number], **labels)
                for shard in holders[:count]
            ]
            self.names.append(names)
            self.groups.append(Group(blocks, shape.window))


def lora_id(weights: dict[int, str]) -> str:
    return sha256("+".join(weights.values()).encode()).hexdigest()[:32]
