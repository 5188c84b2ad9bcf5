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

BLOCK_TOKENS = 512  # Mooncake's
_MIN_SHARE = 0.9  # A block size is believed if it explains this share of the input lengths.


class Trace(NamedTuple):
    chains: list[Handles]  # blocks are numbered from 1
    input_lengths: list[float]  # infinite where the trace does not say
    unique: int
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
    """The size that explains the most input lengths. Of equals, the first in `sizes` wins."""
    ids, tokens = _ids_and_tokens(trace)
    if not len(ids):
        return BLOCK_TOKENS
    ratios = tokens / ids
    exact = [int(ratios[0])] if (ratios == int(ratios[0])).all() else []
    # One ratio at several lengths is no accident, even where 512 would fit as well.
    sizes = [*exact, BLOCK_TOKENS] if np.ptp(ids) else [BLOCK_TOKENS, *exact]
    sizes += [1 << power for power in range(21)]
    # A partial block puts the ratios on one side of the size, so it lies near one of their ends.
    ends = np.percentile(ratios, [0, 1, 5, 95, 99, 100])
    sizes += [whole(end) for end in ends for whole in (math.floor, math.ceil)]
    shares = {size: _share_explained(ids, tokens, size) for size in sizes if size}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= _MIN_SHARE else BLOCK_TOKENS


def _ids_and_tokens(trace: Trace) -> tuple[NDArray[Any], NDArray[Any]]:
    """How many of each there are, in the requests that have both."""
    ids, tokens = np.array(list(map(len, trace.chains))), np.array(trace.input_lengths, float)
    known = (ids > 0) & (tokens > 0) & np.isfinite(tokens)
    return ids[known], tokens[known]


def _share_explained(ids: NDArray[Any], tokens: NDArray[Any], size: int) -> float:
    """Some traces give a last, partial block an id. Others do not, or leave out the last token."""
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
