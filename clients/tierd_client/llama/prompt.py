"""Reads a request's body, and has llama-server turn its prompt into tokens."""

import json
from typing import Any, NamedTuple

import numpy as np

from tierd_client.llama.slots import Scales
from tierd_client.llama.state import Tokens
from tierd_client.llama.upstream import Server, ServerError

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class Prompt(NamedTuple):
    """A request that computes one run of tokens in one slot."""

    tokens: Tokens
    scales: Scales
    slot: int | None  # The client may name one.
    shift_tokens: int  # The server may move a run of this many cached tokens (--cache-reuse).
    use_cache: bool


class Defaults(NamedTuple):
    """What the server takes for the fields that a request leaves out."""

    scales: Scales | None  # They are unknown if the server failed to report a change.
    cache_prompt: bool
    shift_tokens: int


def read_fields(body: bytes) -> dict[str, Any] | None:
    """Returns the fields that are not null, or None if the body is not a JSON object."""
    try:
        fields = json.loads(body.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else None


async def read_prompt(
    server: Server, body: bytes, is_chat: bool, defaults: Defaults
) -> Prompt | None:
    """Returns None for a request that uses several slots, or has fields of odd types.

    Raises ServerError if the server is going to refuse the request.
    """
    if not (fields := read_fields(body)):
        raise ServerError("the request's body is not a JSON object with a prompt")
    slot = fields.get("id_slot", -1)
    shift_tokens = fields.get("n_cache_reuse", defaults.shift_tokens)
    use_cache = fields.get("cache_prompt", defaults.cache_prompt)
    scales = _scales(fields.get("lora", []), defaults.scales)
    if (
        scales is None
        or not (type(slot) is type(shift_tokens) is int and -1 <= slot < 1 << 31)
        or fields.get("n_cmpl", fields.get("n", 1)) != 1
        or not isinstance(use_cache, bool)
    ):
        return None
    content = (await server.call("/apply-template", body) if is_chat else fields).get("prompt")
    if isinstance(content, list) and not any(type(each) is int for each in content):
        content = content[0] if len(content) == 1 else None  # It is a list of prompts.
    if isinstance(content, dict) and "multimodal_data" not in content:
        content = content.get("prompt_string")
    if not content or not isinstance(content, str | list):
        return None
    answer = await server.call("/tokenize", {"content": content, "add_special": True})
    tokens = np.array(answer["tokens"], np.int32)
    return Prompt(tokens, scales, None if slot == -1 else slot, shift_tokens, use_cache)


def lora_field(scales: Scales) -> dict[str, Any]:
    """Naming every scale keeps a request safe from a POST /lora-adapters that overtakes it."""
    return {"lora": [{"id": id, "scale": x} for id, x in enumerate(scales)]} if scales else {}


def _scales(entries: Any, default: Scales | None) -> Scales | None:
    """A request that names any adapter turns off those that it does not name."""
    if default is None or not isinstance(entries, list):
        return None
    given = {}
    for entry in entries:
        if not isinstance(entry, dict):
            return None
        id, scale = entry.get("id"), entry.get("scale", 0)
        if type(id) is not int or type(scale) not in (int, float):
            return None
        if not (abs(id) < 1 << 31 and abs(scale) < _MAX_FLOAT32):
            return None
        given[id] = float(np.float32(scale))
    return tuple(given.get(id, 0.0) for id in range(len(default))) if given else default
