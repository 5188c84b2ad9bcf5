"""Describes a block as equal, contiguous rows at known addresses.

One kernel can then gather a whole batch, from every layer. A kernel for each layer would cost more
in launches than the copy takes, and each would queue behind the engine's own kernels.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from tierd_client.torch.layout import Ids, Layout

_MIN_ROW_BYTES = 128  # below this, the rows' addresses would rival the rows


class Rows(NamedTuple):
    """Row r of block b is the `row_bytes` at `address + word * (starts[r] + b * steps[r])`."""

    address: int
    span: int  # bytes from there to the end of the last row, other allocations included
    word: int
    row_bytes: int
    starts: Ids
    steps: Ids


def find_rows(layout: Layout) -> Rows | None:
    """None if the layout is too finely interleaved."""
    tensors = [part.words for part in layout.parts]
    runs = [_contiguous_run(tensor) for tensor in tensors]
    row_bytes = math.gcd(*(size for size, _ in runs))
    if row_bytes < _MIN_ROW_BYTES:
        return None
    inner: dict[object, Ids] = {}  # most layers have one shape
    each_start, each_step = [], []
    for tensor, (size, outer) in zip(tensors, runs):
        if (key := (size, outer)) not in inner:
            offsets = np.arange(0, size, row_bytes)
            for length, stride in outer:
                offsets = np.add.outer(np.arange(length) * stride, offsets).ravel()
            inner[key] = offsets
        each_start.append(tensor.data_ptr() + inner[key])
        each_step.append(tensor.stride(0) * tensor.element_size())
    starts = np.concatenate(each_start)
    steps = np.repeat(each_step, list(map(len, each_start)))
    word = math.gcd(16, row_bytes, int(np.bitwise_or.reduce(starts | steps)))
    address = int(starts.min())
    span = int((starts + steps * (layout.blocks - 1)).max()) + row_bytes - address
    return Rows(address, span, word, row_bytes, (starts - address) // word, steps // word)


def _contiguous_run(tensor: torch.Tensor) -> tuple[int, tuple[tuple[int, int], ...]]:
    """A block's contiguous run, and the (length, stride) of the axes around it, inner first."""
    word = size = tensor.element_size()
    outer: list[tuple[int, int]] = []
    for length, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1]):
        if length == 1 or (not outer and stride * word == size):
            size *= length
        else:
            outer.append((length, stride * word))
    return size, tuple(outer)
