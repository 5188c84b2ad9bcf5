"""An engine's paged KV tensors, as a source and a target of blocks."""

import copy
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

import torch

from tierd_client.blocks import Blocks
from tierd_client.cuda import Mode
from tierd_client.errors import InvalidArgument, Unsupported
from tierd_client.misses import count_or_miss
from tierd_client.torch.host import HostPath
from tierd_client.torch.layout import Layout

BlockIds = Sequence[int] | torch.Tensor


class PagedCache:
    """Per-layer tensors with blocks on axis 0, of any dtype and strides, on the CPU or one GPU.

    `store` and `load` return at once. Leave their blocks alone until the future ends: after that,
    nothing touches them. A failure of the daemon only makes the count smaller.
    """

    def __init__(
        self,
        blocks: Blocks,
        tensors: Sequence[torch.Tensor],
        *,
        mode: Mode = "auto",
        window_bytes: int | None = None,
    ) -> None:
        self.blocks = blocks
        layout = self._layout_of(tensors)
        self._path = _open_path(blocks, layout, mode, window_bytes)
        weakref.finalize(self._path, self._path.pipeline.close).atexit = False
        self._bind(layout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._layout.blocks

    @property
    def mode(self) -> str:
        """How bytes travel now: "ipc" or "host"."""
        return str(self._path.mode)

    def store(
        self,
        keys: Iterable[bytes],
        block_ids: BlockIds,
        parent: bytes | None = None,
        *,
        request_id: str | None = None,
    ) -> Future[int]:
        """A future of how many leading blocks the daemon kept."""
        batch = self.blocks.batch(keys, parent, request_id)
        gather = self._tensors.gatherer(self._layout.checked(block_ids, len(batch.keys), False))
        return self._keep_open(count_or_miss(lambda: self._path.pipeline.store(batch, gather)))

    def load(
        self, keys: Iterable[bytes], block_ids: BlockIds, *, request_id: str | None = None
    ) -> Future[int]:
        """A future of how many leading blocks were loaded. No other block is written."""
        batch = self.blocks.batch(keys, None, request_id)
        scatter = self._tensors.scatterer(self._layout.checked(block_ids, len(batch.keys), True))
        return self._keep_open(count_or_miss(lambda: self._path.pipeline.load(batch, scatter)))

    def over(self, tensors: Sequence[torch.Tensor], blocks: Blocks | None = None) -> Self:
        """A cache of other tensors on the same device, which shares this one's windows."""
        other = copy.copy(self)
        other.blocks = blocks or self.blocks
        layout = other._layout_of(tensors)
        if layout.device != self._layout.device or layout.block_bytes > self.blocks.block_bytes:
            raise Unsupported(
                f"these windows take blocks of up to {self.blocks.block_bytes} bytes, "
                f"on {self._layout.device}"
            )
        other._bind(layout)
        return other

    def close(self) -> None:
        """Frees the windows. Transfers that have not started count as misses."""
        self._path.pipeline.close()

    def _layout_of(self, tensors: Sequence[torch.Tensor]) -> Layout:
        layout = Layout(tensors)
        if layout.block_bytes != self.blocks.block_bytes:
            raise Unsupported(
                f"unknown layout: with blocks on axis 0 these tensors make {layout.block_bytes} "
                f"bytes a block, but the namespace has block_bytes={self.blocks.block_bytes}"
            )
        return layout

    def _bind(self, layout: Layout) -> None:
        self._layout, self._tensors = layout, self._path.bind(layout)

    def _keep_open(self, transfer: Future[int]) -> Future[int]:
        """The windows close with the last reference to the path, so a transfer must hold one."""
        held = [self._path]
        transfer.add_done_callback(lambda _: held.clear())
        return transfer


def _open_path(blocks: Blocks, layout: Layout, mode: Mode, window_bytes: int | None) -> Any:
    if mode not in ("auto", "ipc", "host"):
        raise InvalidArgument(f"mode must be auto, ipc or host, not {mode!r}")
    if layout.device.type == "cuda":
        from tierd_client.torch.device import DevicePath

        return DevicePath(blocks, layout.device, mode, window_bytes)
    if mode == "ipc":
        raise InvalidArgument("mode ipc needs CUDA tensors, and these are on the CPU")
    return HostPath(blocks, layout, window_bytes)
