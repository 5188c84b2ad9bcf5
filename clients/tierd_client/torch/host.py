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

# Each RPC costs as much as copying 10 MiB, so large slots win over ones that fit the CPU cache.
WINDOW_BYTES = 256 << 20
SLOTS = 4
_LEAST_BYTES = 64 << 20


class HostPath:
    mode = "host"

    def __init__(self, blocks: Blocks, layout: Layout, window_bytes: int | None) -> None:
        whole_pool = max(layout.blocks * layout.block_bytes, _LEAST_BYTES)
        size = max(blocks.block_bytes, (window_bytes or min(WINDOW_BYTES, whole_pool)) // SLOTS)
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
