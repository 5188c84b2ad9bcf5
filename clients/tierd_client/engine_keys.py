"""Computes the keys under which vLLM or SGLang stores a prompt, without importing either."""

import re
import struct
from collections.abc import Sequence
from hashlib import sha256

from tierd_client.errors import InvalidArgument
from tierd_client.keys import block_keys, key_scheme

_SCHEME = re.compile(
    r"(tierd-sha256-v1|sglang-sha256)/([1-9]\d*)(?:x([1-9]\d*))?(?:\+(\d+))?(?:;.*)?"
)


def engine_keys(
    token_ids: Sequence[int],
    scheme: str,
    cache_salt: str | None = None,
    lora_id: str | None = None,
) -> list[bytes]:
    """Returns a text prompt's chain, for the `key_scheme` that Status gives with a namespace."""
    if not (match := _SCHEME.fullmatch(scheme)):
        raise InvalidArgument(f"the key scheme {scheme!r} is unknown: upgrade tierd_client")
    tokens, lookahead = int(match[2]), int(match[4] or 0)
    if match[1] == "sglang-sha256":
        pages = int(match[3] or 1)
        return _sglang_keys(token_ids, tokens, cache_salt, lora_id)[pages - 1 :: pages]
    known = token_ids[: max(0, len(token_ids) - lookahead)]
    chain = block_keys(known, tokens, request_salt(cache_salt, lora_id))
    return [
        with_lookahead(key, token_ids[count * tokens : count * tokens + lookahead])
        for count, key in enumerate(chain, 1)
    ]


def vllm_scheme(block_tokens: int, lookahead: int) -> str:
    return key_scheme(block_tokens) + (f"+{lookahead}" if lookahead else "")


def sglang_scheme(page_tokens: int, pages: int) -> str:
    return f"sglang-sha256/{page_tokens}" + (f"x{pages}" if pages > 1 else "")


def request_salt(cache_salt: str | None, lora_id: str | None) -> bytes:
    return _sized(cache_salt or "") + _sized(lora_id or "") if cache_salt or lora_id else b""


def with_lookahead(key: bytes, following: Sequence[int]) -> bytes:
    """Mixes in the tokens after a block, on which a draft model's state for it depends."""
    if not len(following):
        return key
    return sha256(b"+" + key + struct.pack(f"<{len(following)}q", *following)).digest()


def _sglang_keys(
    token_ids: Sequence[int], page: int, cache_salt: str | None, extra_key: str | None
) -> list[bytes]:
    key = b""
    if cache_salt is not None or extra_key is not None:
        parts = (
            b"\0" if part is None else b"\1" + _sized(part) for part in (extra_key, cache_salt)
        )
        key = sha256(b"sglang-cache-namespace-v1" + b"".join(parts)).digest()
    return [
        key := sha256(key + struct.pack(f"<{page}I", *token_ids[end - page : end])).digest()
        for end in range(page, len(token_ids) + 1, page)
    ]


def _sized(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data
