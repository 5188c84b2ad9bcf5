"""What the scheduler's half knows about a request: its hints, its keys and its progress."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from vllm.v1.request import Request

from tierd_client.adapter.metrics import as_label
from tierd_client.engine_keys import request_salt, with_lookahead
from tierd_client.keys import block_keys, namespace_name
from tierd_client.vllm.lookups import Lookup
from tierd_client.vllm.messages import GroupChunks, Job, LookupAnswer
from tierd_client.vllm.model import GroupShape, ModelNamespaces
from tierd_client.vllm.scheduler.handoff import PrefillWait
from tierd_client.vllm.scheduler.hints import Hints

Place = tuple[int, int]  # A place is a KV group's number, and a chunk's position in its chain.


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
        self._prompt_tokens = request.num_prompt_tokens

    @property
    def is_outdated(self) -> bool:
        """Whether the prompt has changed. NixlConnector cuts a prefiller's, after it arrives."""
        request = self._request  # Streamed input changes too, but its keys are never kept.
        return not request.resumable and bool(self._prompt_tokens != request.num_prompt_tokens)

    def all(self) -> list[list[bytes]]:
        return [list(self.of(group)) for group in range(len(self._shapes))]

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

    def in_tierd(self, answer: LookupAnswer | None) -> list[list[bool]]:
        """Says which of each group's chunks tierd had, or is getting from this request."""
        return [
            [
                bool(answer is None or answer.tier(group, at) or (group, at) in self.stored)
                for at in range(len(chain))
            ]
            for group, chain in enumerate(self.chains.all())
        ]

    def to_keep(self, answer: LookupAnswer | None) -> list[list[bytes]]:
        """Returns each group's keys to pin: those that the conversation's next turn will load."""
        return [
            [chain[at] for at in group.needed(stored)]
            for group, chain, stored in zip(
                self.model.groups, self.chains.all(), self.in_tierd(answer)
            )
        ]

    def weights_name(self, facts: str) -> str:
        """Returns a name that only engines with the same weights and model `facts` share."""
        names = [sorted(set(each.values())) for each in (self.model.weights, self.adapter)]
        return namespace_name("weights", names=names, facts=facts)


@dataclass
class TrackedRequest:
    """A request, from its arrival until it has finished and its stores have ended.

    It waits until the workers have answered `weights_report_epoch`. `keyed` is None while its
    weights are unknown. Its hit in the engine's own cache has `local_tokens` in whole blocks, and
    then `tail_tokens`. `stale` says that this hit comes from earlier weights, and `is_foreign` that
    some of its KV comes from another connector. `skipped` is why it loaded nothing, for the
    metrics. `wait` is set until a decoder has stopped waiting for its prefiller's blocks.
    """

    request: Request
    hints: Hints
    weights_report_epoch: int
    keyed: KeyedRequest | None = None
    local_tokens: int = 0
    tail_tokens: int = 0
    stale: bool = True  # That holds until its hit has been checked.
    is_foreign: bool = False
    skipped: str = ""
    stores: int = 0
    finished: bool = False
    wait: PrefillWait | None = None
    is_queued: bool = False  # vLLM has asked for its hit, and has yet to admit it.
    is_fetched: bool = False  # When vLLM last asked, another connector was to fetch it.

    @property
    def is_prefill(self) -> bool:
        """Whether another engine will decode it."""
        return bool((self.request.kv_transfer_params or {}).get("do_remote_decode"))

    @property
    def is_own(self) -> bool:
        """Whether all of its KV is known to come from the present weights."""
        return not (self.stale or self.is_foreign)
