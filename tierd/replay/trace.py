"""Reads a request trace in Mooncake's form: a JSON object on each line, plain or gzipped."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tierd.blocks import Handles
from tierd.errors import StartError

BLOCK_TOKENS = 512  # Mooncake's


class Trace(NamedTuple):
    chains: list[Handles]  # blocks are numbered from 1
    input_lengths: list[float]  # infinite where the trace does not say
    unique: int
    block_tokens: int

    @property
    def requested(self) -> int:
        return sum(map(len, self.chains))


def read(path: Path) -> Trace:
    handles: dict[int, int] = {}
    chains, lengths, block_tokens = [], [], BLOCK_TOKENS
    for number, line in _lines(path):
        try:
            request = _request(line)
        except ValueError as error:
            raise StartError(f"{path}, line {number}: {error}") from None
        chain = [handles.setdefault(id, len(handles) + 1) for id in request["hash_ids"]]
        chains.append(np.array(chain, np.int64))
        lengths.append(request.get("input_length", np.inf))
        block_tokens = request.get("block_tokens") or block_tokens
    if not handles:
        raise StartError(f"{path} holds no request with blocks")
    return Trace(chains, lengths, len(handles), block_tokens)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    number = 0
    with path.open("rb") as file:
        try:
            lines = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            for number, line in enumerate(lines, start=1):
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise StartError(f"{path}, line {number + 1}: damaged gzip data: {error}") from None


def _request(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line.decode())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"each line must be one JSON object: {error.msg} at column {error.colno}"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(request, dict) or "hash_ids" not in request:
        raise ValueError('it must be an object with "hash_ids"')
    ids = request["hash_ids"]
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise ValueError('"hash_ids" must be a list of whole numbers')
    given = {name: value for name, value in request.items() if value is not None}
    for name in ("input_length", "block_tokens"):
        value = given.get(name, 0)
        if type(value) not in (int, float) or not 0 <= value < 1 << 53:
            raise ValueError(f'"{name}" must be a number of tokens')
    return given
