"""What the scheduler's half knows about a request: its hints, its keys and its progress."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from vllm.v1.request import Request

from tierd_client.adapter.metrics import as_label
from tierd_client.adapter.misses import log_miss
from tierd_client.engine_keys import request_salt, with_lookahead
from tierd_client.errors import InvalidArgument
from tierd_client.keys import block_keys
from tierd_client.vllm.messages import GroupChunks, Job
from tierd_client.vllm.model import GroupShape, ModelNamespaces
from tierd_client.vllm.scheduler.lookups import Lookup, LookupAnswer

Place = tuple[int, int]  # A place is a KV group's number, and a chunk's position in its chain.


class Hints(NamedTuple):
    """What a request asks of the cache, under "tierd" in its `kv_transfer_params`."""

    store: bool = True
    keep_seconds: float = 0


def read_hints(params: dict[str, Any] | None, max_keep_seconds: float) -> Hints:
    """Parses the hints. One that makes no sense may have meant "do not store", and is taken so."""
    given = (params or {}).get("tierd", {})
    if isinstance(given, dict) and given.keys() <= set(Hints._fields):
        store, seconds = Hints(**given)
        if type(store) is bool and type(seconds) in (int, float) and seconds >= 0:
            return Hints(store, min(seconds, max_keep_seconds))
    advice = 'a request\'s hints must be {"store": false} or {"keep_seconds": 600}'
    log_miss(InvalidArgument(advice, reason="hints"))
    return Hints(store=False)


class KeyChains:
    """Computes a request's keys for each KV group, as its tokens grow.

    They follow from its tokens, not from vLLM's block hashes, which change with PYTHONHASHSEED, the
    hash algorithm and Python's serialisation, and know a LoRA adapter only by its name and path.
    Only prompts with media or embeddings, and streamed input, use vLLM's hashes.
    """

    def __init__(
        self, request: Request, shapes: Sequence[GroupShape], lookahead: int, lora_id: str | None
    ) -> None:
        self._request, self._shapes, self._lookahead = request, shapes, lookahead
        self._salt = request_salt(request.cache_salt, lora_id)
        self._keys: dict[int, list[bytes]] = {}  # Groups with chunks of one size share a chain.
        self._last: dict[int, bytes] = {}

    def of(self, group: int) -> list[bytes]:
        """Returns a key for each chunk that the request has filled so far."""
        request, shape = self._request, self._shapes[group]
        hashes = request.block_hashes
        keys = self._keys.setdefault(shape.tokens, [])
        if request.resumable:  # Its tokens can be taken back.
            keys.clear()
        count = len(hashes) // shape.hashes
        if request.mm_features or request.prompt_embeds is not None or request.resumable:
            ends = hashes[(len(keys) + 1) * shape.hashes - 1 :: shape.hashes]
            keys += [sha256(b"engine" + self._salt + end).digest() for end in ends]
        elif count > len(keys):
            tokens, size = request.all_token_ids, shape.tokens
            new = tokens[len(keys) * size : count * size]
            for key in block_keys(new, size, self._salt, parent=self._last.get(size)):
                end, self._last[size] = (len(keys) + 1) * size, key
                keys.append(with_lookahead(key, tokens[end : end + self._lookahead]))
        return keys


@dataclass
class KeyedRequest:
    """A request's keys and lookup under one set of weights. It is replaced when they change."""

    model: ModelNamespaces
    adapter: dict[int, str]
    chains: KeyChains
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
            groups.append(GroupChunks(self.model.names[number], scheme, keys, parents))
        adapter = request.lora_request.lora_int_id if request.lora_request else None
        return Job(as_label(request.request_id), groups, self.model.weights, adapter, self.adapter)

    def to_keep(self, group: int, answer: LookupAnswer | None) -> list[bytes]:
        """Returns the keys to pin: those that the conversation's next turn will load."""
        chain = self.chains.of(group)
        stored = [
            answer is None or answer.tier(group, at) or (group, at) in self.stored
            for at in range(len(chain))
        ]
        return [chain[at] for at in self.model.groups[group].needed(stored)]


@dataclass
class TrackedRequest:
    """A request, from its arrival until it has finished and its stores have ended.

    It loads nothing until the workers have answered `weights_report_epoch`. `keyed` is None while
    its weights are unknown. `local_tokens` is its hit in the engine's own cache, and `stale` says
    that this hit comes from earlier weights. `skipped` is why it loaded nothing, for the metrics.
    """

    request: Request
    hints: Hints
    weights_report_epoch: int
    keyed: KeyedRequest | None = None
    local_tokens: int = 0
    stale: bool = False
    skipped: str = ""
    stores: int = 0
    finished: bool = False
