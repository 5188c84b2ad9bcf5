"""Gathers and scatters CPU tensors. NumPy's indexing does it twice as fast as torch's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierd_client.blocks import Blocks
from tierd_client.pipeline import Pipeline, Stage
from tierd_client.torch.layout import Ids, Layout
from tierd_client.window import Window

SLOT_BYTES = 16 << 20
SLOTS = 4


class HostPath:
    mode = "host"

    def __init__(self, blocks: Blocks, window_bytes: int | None) -> None:
        size = max(blocks.block_bytes, window_bytes // SLOTS if window_bytes else SLOT_BYTES)
        self.pipeline = Pipeline(blocks.connection, partial(Window, size), size, SLOTS)

    def bind(self, layout: Layout) -> "HostTensors":
        return HostTensors(layout)


class HostTensors:
    def __init__(self, layout: Layout) -> None:
        self._block_bytes = layout.block_bytes
        self._parts = [(part.words.numpy(), part.start) for part in layout.parts]

    def gatherer(self, ids: Ids) -> Stage[Window]:
        def gather(window: Window, start: int, stop: int) -> None:
            for layer, staged in self._pairs(window, stop - start):
                staged[:] = layer[ids[start:stop]]

        return gather

    def scatterer(self, ids: Ids) -> Stage[Window]:
        def scatter(window: Window, start: int, stop: int) -> None:
            for layer, staged in self._pairs(window, stop - start):
                layer[ids[start:stop]] = staged

        return scatter

    def _pairs(self, window: Window, count: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Each layer, and its slices of the blocks in the window."""
        blocks = np.frombuffer(window.buffer, np.uint8, count * self._block_bytes).reshape(
            count, -1
        )
        for layer, start in self._parts:
            staged = blocks[:, start : start + layer[0].nbytes]
            yield layer, staged.view(layer.dtype).reshape(count, *layer.shape[1:])
