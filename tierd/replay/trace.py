"""Reads a request trace in Mooncake's form: a JSON object on each line, plain or gzipped."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles
from tierd.core.errors import StartError

BLOCK_TOKENS = 512  # Mooncake's traces use this size.
_MIN_SHARE = 0.9  # A block size is believed if it explains this share of the input lengths.


class Trace(NamedTuple):
    """The requests of a trace, in order. Each one is a chain of blocks."""

    chains: list[Handles]  # Blocks are numbered from 1.
    input_lengths: list[float]  # A length is in tokens, and infinite if the trace omits it.
    unique: int  # The trace has this many distinct blocks.
    block_tokens: int

    @property
    def requested(self) -> int:
        return sum(map(len, self.chains))

    @property
    def lengths_agree(self) -> bool:
        """Whether the input lengths, if there are any, bear out `block_tokens`."""
        return _share_explained(*_ids_and_tokens(self), self.block_tokens) >= _MIN_SHARE


def read(path: Path) -> Trace:
    handles: dict[int, int] = {}
    chains, lengths, block_tokens = [], [], 0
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
    trace = Trace(chains, lengths, len(handles), block_tokens)
    return trace._replace(block_tokens=block_tokens or _likely_block_tokens(trace))


def _likely_block_tokens(trace: Trace) -> int:
    """Guesses the block size that fits the most input lengths. A tie goes to the first tried."""
    ids, tokens = _ids_and_tokens(trace)
    if not len(ids):
        return BLOCK_TOKENS
    ratios = tokens / ids
    exact = [int(ratios[0])] if (ratios == int(ratios[0])).all() else []
    # If requests of different lengths have one exact ratio, prefer it even where 512 fits too.
    sizes = [*exact, BLOCK_TOKENS] if np.ptp(ids) else [BLOCK_TOKENS, *exact]
    sizes += [1 << power for power in range(21)]
    # Partial blocks push all ratios to one side of the true size, so try the extreme ratios.
    ends = np.percentile(ratios, [0, 1, 5, 95, 99, 100])
    sizes += [whole(end) for end in ends for whole in (math.floor, math.ceil)]
    shares = {size: _share_explained(ids, tokens, size) for size in sizes if size}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= _MIN_SHARE else BLOCK_TOKENS


def _ids_and_tokens(trace: Trace) -> tuple[NDArray[Any], NDArray[Any]]:
    """Counts the ids and the tokens of each request that has both."""
    ids, tokens = np.array(list(map(len, trace.chains))), np.array(trace.input_lengths, float)
    known = (ids > 0) & (tokens > 0) & np.isfinite(tokens)
    return ids[known], tokens[known]


def _share_explained(ids: NDArray[Any], tokens: NDArray[Any], size: int) -> float:
    """The share of requests whose number of ids fits blocks of `size` tokens.

    Some traces give a last, partial block an id. Others do not, or leave out the last token.
    """
    if not len(ids):
        return 1
    counts = np.ceil(tokens / size), tokens // size, (tokens - 1) // size
    return max(float(np.mean(count == ids)) for count in counts)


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
