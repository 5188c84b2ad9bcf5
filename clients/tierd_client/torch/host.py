"""Gathers and scatters CPU tensors. NumPy's indexing does it twice as fast as torch's."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd_client._transport.pipeline import Stage, host_pipeline
from tierd_client._transport.windows import Window
from tierd_client.blocks import Blocks
from tierd_client.torch.layout import Ids, Layout, Rows, find_rows


class HostPath:
    """Owns the slots through which CPU tensors reach the daemon."""

    mode = "host"

    def __init__(self, blocks: Blocks, window_bytes: int | None) -> None:
        self.pipeline = host_pipeline(blocks.connection, blocks.block_bytes, window_bytes)

    def bind(self, layout: Layout) -> "HostTensors":
        return HostTensors(layout)


class HostTensors:
    """Copies between CPU tensors and a slot: in one step if the layout has rows, else by layer."""

    def __init__(self, layout: Layout) -> None:
        self._block_bytes = layout.block_bytes
        self._parts = [(part.words.numpy(), part.start) for part in layout.parts]
        self._rows = find_rows(layout)
        self._flat = _flat_view(self._rows) if self._rows else None

    def stage(self, ids: Ids, gather: bool) -> Stage[Window]:
        def copy(window: Window, start: int, stop: int) -> None:
            for memory, index, staged in self._steps(window, ids[start:stop]):
                if gather:
                    staged[:] = memory[index]
                else:
                    memory[index] = staged

        return copy

    def _steps(self, window: Window, ids: Ids) -> Iterator[tuple[NDArray[Any], Ids, NDArray[Any]]]:
        """Yields each step's tensor memory, the blocks' index in it, and their part of the slot."""
        count = len(ids)
        blocks = np.frombuffer(window.buffer, np.uint8, count * self._block_bytes)
        if self._rows and self._flat is not None:
            index = (self._rows.starts + ids[:, None] * self._rows.steps).ravel()
            yield self._flat, index, blocks.reshape(len(index), -1)
            return
        for layer, start in self._parts:
            staged = blocks.reshape(count, -1)[:, start : start + layer[0].nbytes]
            yield layer, ids, staged.view(layer.dtype).reshape(count, *layer.shape[1:])


def _flat_view(rows: Rows) -> NDArray[np.uint8] | None:
    """Returns a view with a row at every word of the span. Index only the layers' own rows."""
    count = (rows.span - rows.row_bytes) // rows.word + 1
    if count * rows.row_bytes > sys.maxsize:  # The layers lie too far apart for one array.
        return None
    first = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(rows.address))
    return np.lib.stride_tricks.as_strided(first, (count, rows.row_bytes), (rows.word, 1))
