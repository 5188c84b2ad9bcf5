"""`PagedCache`, which stores blocks from an engine's paged KV tensors and loads them back."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch

from tierd_client._transport.calls import Batch
from tierd_client._transport.cuda import Mode
from tierd_client._transport.threads import cleaner
from tierd_client.adapter.transfers import Transfer, TransferFence, count_or_miss
from tierd_client.blocks import Blocks
from tierd_client.errors import InvalidArgument, Unsupported
from tierd_client.torch.host import HostPath
from tierd_client.torch.layout import Ids, Layout

BlockIds = Sequence[int] | torch.Tensor


class PagedCache:
    """Moves blocks between the daemon and per-layer tensors that have blocks on axis 0.

    The tensors may have any dtype and strides, and lie on the CPU or on one GPU.

    `store` and `load` return at once. Leave their blocks alone until the future ends: after that,
    nothing touches them. Nor does anything once the call or its future's `result` has been
    interrupted. A failure of the daemon only makes the count smaller.

    With `blocks_per_key`, a stored block is that many of the tensors' blocks, back to back.
    """

    def __init__(
        self,
        blocks: Blocks,
        tensors: Sequence[torch.Tensor],
        *,
        mode: Mode = "auto",
        window_bytes: int | None = None,
        blocks_per_key: int = 1,
    ) -> None:
        self.blocks, self._per_key = blocks, blocks_per_key
        layout = self._layout_of(tensors)
        self._path = _open_path(blocks, layout, mode, window_bytes)
        cleaner.when_dropped(self._path, self._path.pipeline.close)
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
        fence: TransferFence | None = None,
    ) -> Transfer:
        """Starts a store. Its result is how many leading blocks the daemon kept."""
        batch = self.blocks.batch(keys, parent, request_id)
        ids = self._layout.checked(block_ids, len(batch.keys) * self._per_key, False)
        return self._start(batch, ids, fence, storing=True)

    def load(
        self,
        keys: Iterable[bytes],
        block_ids: BlockIds,
        *,
        request_id: str | None = None,
        fence: TransferFence | None = None,
    ) -> Transfer:
        """Starts a load. Its result is how many leading blocks it wrote; it writes no others."""
        batch = self.blocks.batch(keys, None, request_id)
        ids = self._layout.checked(block_ids, len(batch.keys) * self._per_key, True)
        return self._start(batch, ids, fence, storing=False)

    def over(
        self, tensors: Sequence[torch.Tensor], blocks: Blocks | None = None, blocks_per_key: int = 1
    ) -> Self:
        """Returns a cache of other tensors on the same device, which shares this one's windows."""
        other = copy.copy(self)
        other.blocks, other._per_key = blocks or self.blocks, blocks_per_key
        layout = other._layout_of(tensors)
        too_large = other.blocks.block_bytes > self.blocks.block_bytes
        if layout.device != self._layout.device or too_large:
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
        if (size := layout.block_bytes * self._per_key) != self.blocks.block_bytes:
            raise Unsupported(
                f"unknown layout: with blocks on axis 0 these tensors make {size} "
                f"bytes a block, but the namespace has block_bytes={self.blocks.block_bytes}"
            )
        return layout

    def _bind(self, layout: Layout) -> None:
        self._layout, self._tensors = layout, self._path.bind(layout)

    def _start(
        self, batch: Batch, ids: Ids, fence: TransferFence | None, storing: bool
    ) -> Transfer:
        move = self._path.pipeline.store if storing else self._path.pipeline.load
        copy_blocks = self._tensors.stage(ids, gather=storing)
        transfer, per_key = Transfer(), self._per_key
        # The windows close with the last reference to the path, so a transfer must hold one.
        held = [self._path]
        transfer.add_done_callback(lambda _: held.clear())

        @transfer.guard
        def stage(window: Any, start: int, stop: int) -> None:
            copy_blocks(window, start * per_key, stop * per_key)

        start = partial(fence.start, move, batch, stage) if fence else partial(move, batch, stage)
        try:
            return count_or_miss(start, transfer)
        except BaseException:
            transfer.stop()
            raise


def _open_path(blocks: Blocks, layout: Layout, mode: Mode, window_bytes: int | None) -> Any:
    if mode not in ("auto", "ipc", "host"):
        raise InvalidArgument(f"mode must be auto, ipc or host, not {mode!r}")
    if layout.device.type == "cuda":
        from tierd_client.torch.device import DevicePath

        return DevicePath(blocks, layout.device, mode, window_bytes)
    if mode == "ipc":
        raise InvalidArgument("mode ipc needs CUDA tensors, and these are on the CPU")
    return HostPath(blocks, window_bytes)
