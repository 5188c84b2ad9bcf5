"""Works out where a block's bytes lie in an engine's per-layer tensors.

A block is each tensor's slice at the block's id, in order, with every slice in its logical
(row-major) order. So the bytes do not depend on strides or padding.

Where it can, `find_rows` describes a block as equal, contiguous rows at known addresses. One kernel
can then gather a whole batch, from every layer. A kernel for each layer would cost more in launches
than the copy takes, and each would queue behind the engine's own kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tierd_client.errors import InvalidArgument, Unsupported

Ids = NDArray[np.int64]

# Bytes move as integers, so that no NaN is normalised and every dtype works.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

_MIN_ROW_BYTES = 128  # Smaller rows would hardly be larger than their own addresses.


class Part(NamedTuple):
    """One tensor, viewed as integers, and the bytes [start, stop) that it fills in each block."""

    words: torch.Tensor
    start: int
    stop: int


class Layout:
    """A checked list of tensors that all have the same number of blocks on axis 0."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        if isinstance(tensors, torch.Tensor):
            raise Unsupported("unknown layout: give a list of tensors, each with blocks on axis 0")
        if not len(tensors):
            raise Unsupported("unknown layout: there are no tensors")
        self.parts: list[Part] = []
        self.block_bytes = 0
        for number, tensor in enumerate(tensors):
            if problem := _problem(tensor, tensors[0]):
                raise Unsupported(f"unknown layout: tensor {number} {problem}")
            start = self.block_bytes
            self.block_bytes += tensor.nbytes // len(tensor)
            words = tensor.detach().view(WORDS[tensor.element_size()])
            self.parts.append(Part(words, start, self.block_bytes))
        self.device = tensors[0].device
        self.blocks = len(tensors[0])

    def checked(self, block_ids: Sequence[int] | torch.Tensor, count: int, unique: bool) -> Ids:
        ids = np.array(
            block_ids.cpu().numpy() if isinstance(block_ids, torch.Tensor) else block_ids
        )
        if ids.shape != (count,) or (count and ids.dtype.kind not in "iu"):
            raise InvalidArgument(f"block_ids must be {count} integers, one for each key")
        if count and not 0 <= ids.min() <= ids.max() < self.blocks:
            raise InvalidArgument(f"block_ids must be from 0 to {self.blocks - 1}")
        if unique and not np.diff(np.sort(ids)).all():
            raise InvalidArgument("block_ids repeat: two blocks cannot load into one place")
        return ids.astype(np.int64)


def _problem(tensor: torch.Tensor, first: torch.Tensor) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return f"is {tensor.layout}, nested or quantized, not plainly strided"
    if tensor.device != first.device or tensor.device.type not in ("cpu", "cuda"):
        return f"is on {tensor.device}; all must be on the CPU or on one GPU"
    if not tensor.dim() or not tensor.numel():
        return f"has the shape {tuple(tensor.shape)}, which holds no blocks"
    if len(tensor) != len(first):
        return f"has {len(tensor)} blocks on axis 0, but tensor 0 has {len(first)}"
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < reach:
            return f"overlaps itself, with the strides {tensor.stride()}"
        reach += stride * (size - 1)
    return ""


class Rows(NamedTuple):
    """Row r of block b is the `row_bytes` at `address + word * (starts[r] + b * steps[r])`.

    `span` is the bytes from `address` to the end of the last row, other allocations included.
    """

    address: int
    span: int
    word: int
    row_bytes: int
    starts: Ids
    steps: Ids


def find_rows(layout: Layout) -> Rows | None:
    """Returns the layout's rows, or None if it is too finely interleaved."""
    tensors = [part.words for part in layout.parts]
    runs = [_contiguous_run(tensor) for tensor in tensors]
    row_bytes = math.gcd(*(size for size, _ in runs))
    if row_bytes < _MIN_ROW_BYTES:
        return None
    inner: dict[object, Ids] = {}  # Layers of the same shape share their offsets.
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
    """Returns the bytes of a contiguous run, and the outer axes' (length, stride), inner first."""
    word = size = tensor.element_size()
    outer: list[tuple[int, int]] = []
    for length, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1]):
        if length == 1 or (not outer and stride * word == size):
            size *= length
        else:
            outer.append((length, stride * word))
    return size, tuple(outer)
