"""A request's keys.

They follow from its tokens, not from vLLM's block hashes, which change with PYTHONHASHSEED, the
hash algorithm and Python's serialisation, and know a LoRA adapter only by its name and path.
"""

from collections.abc import Sequence
from hashlib import sha256

from vllm.v1.request import Request

from tierd_client.engine_keys import request_salt, with_lookahead
from tierd_client.keys import block_keys
from tierd_client.vllm.model import Shape


class Chains:
    def __init__(
        self, request: Request, shapes: Sequence[Shape], lookahead: int, lora_id: str | None
    ) -> None:
        self._request, self._shapes, self._lookahead = request, shapes, lookahead
        self._salt = request_salt(request.cache_salt, lora_id)
        self._keys: dict[int, list[bytes]] = {}  # by tokens in a chunk
        self._last: dict[int, bytes] = {}

    def of(self, group: int) -> list[bytes]:
        """A key for each chunk that the request has filled so far."""
        request, shape = self._request, self._shapes[group]
        hashes = request.block_hashes
        keys = self._keys.setdefault(shape.tokens, [])
        if request.resumable:  # its tokens can be taken back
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
