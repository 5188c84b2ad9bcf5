"""What the scheduler's half of the connector remembers about a request."""

from collections.abc import Collection
from dataclasses import dataclass, field

from vllm.v1.request import Request

from tierd_client.link import as_label
from tierd_client.vllm.chains import Chains
from tierd_client.vllm.hints import Hints
from tierd_client.vllm.lookups import Answer, Lookup
from tierd_client.vllm.messages import Chunks, Job
from tierd_client.vllm.model import Model

Place = tuple[int, int]  # a group, and a chunk in it


@dataclass
class Keyed:
    """A request under one set of weights."""

    model: Model
    adapter: dict[int, str]
    chains: Chains
    lookup: Lookup
    preemptions: int
    loaded: bool = False
    stored: set[Place] = field(default_factory=set)

    def job(self, request: Request, places: Collection[Place]) -> Job:
        groups = []
        for number, group in enumerate(self.model.groups):
            chain, chunks = self.chains.of(number), [at for each, at in places if each == number]
            keys = [chain[at] for at in chunks]
            parents = [chain[at - 1] if at else None for at in chunks]
            scheme = group.shards[0].namespace.key_scheme
            groups.append(Chunks(self.model.names[number], scheme, keys, parents))
        adapter = request.lora_request.lora_int_id if request.lora_request else None
        return Job(as_label(request.request_id), groups, self.model.weights, adapter, self.adapter)

    def to_keep(self, group: int, answer: Answer | None) -> list[bytes]:
        """What the conversation's next turn will load."""
        chain = self.chains.of(group)
        stored = [
            answer is None or answer.tier(group, at) or (group, at) in self.stored
            for at in range(len(chain))
        ]
        return [chain[at] for at in self.model.groups[group].needed(stored)]


@dataclass
class Tracked:
    request: Request
    hints: Hints
    roll_call: int  # that it waits for
    keyed: Keyed | None = None  # None while its weights are unknown
    local_tokens: int = 0
    outdated: bool = False
    skipped: str = ""
    stores: int = 0
    finished: bool = False
