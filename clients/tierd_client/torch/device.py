"""Gathers and scatters CUDA tensors, on side streams and off the engine's thread."""

import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from tierd_client._transport.cuda import BounceWindow, GpuWindow, GpuWindows, Mode, slot_layout
from tierd_client._transport.pipeline import Pipeline, Stage
from tierd_client.blocks import Blocks
from tierd_client.errors import Unavailable
from tierd_client.torch.layout import WORDS, Ids, Layout, find_rows


def _tensor_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Returns a tensor over GPU memory that torch does not own."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


class _Slot(NamedTuple):
    """A GPU window as a tensor, with the stream that copies it and the event that ends a copy."""

    memory: torch.Tensor
    stream: torch.cuda.Stream
    done: torch.cuda.Event


class DevicePath:
    """Owns the slots through which one GPU's tensors reach the daemon.

    It opens them all at once, so that a forced mode fails early, and so that their memory is taken
    before the engine's.
    """

    def __init__(
        self, blocks: Blocks, device: torch.device, mode: Mode, window_bytes: int | None
    ) -> None:
        size, count = slot_layout(blocks.block_bytes, window_bytes)
        self.device = device
        self._windows = GpuWindows(blocks.connection, device.index, mode, size, count)
        self._slots: WeakKeyDictionary[GpuWindow, _Slot] = WeakKeyDictionary()
        self.pipeline = Pipeline(
            blocks.connection, self._windows.open, size, count, overlap_puts=True
        )
        try:
            with suppress(Unavailable), ExitStack() as borrowed:
                for _ in range(count):
                    window = borrowed.enter_context(self.pipeline.slots.borrow())
                    if (session := blocks.connection.session()).attach_socket:
                        window.attach(session)
        except BaseException:
            self.pipeline.close()
            raise

    @property
    def mode(self) -> str:
        return self._windows.mode

    def bind(self, layout: Layout) -> "DeviceTensors":
        return DeviceTensors(self, layout)

    def slot(self, window: GpuWindow) -> _Slot:
        if (slot := self._slots.get(window)) is None:
            torch.cuda.set_device(self.device)
            slot = self._slots[window] = _Slot(
                _tensor_at(window.pointer, window.size, self.device),
                # The priority is high, since these kernels are short and a request waits for them.
                torch.cuda.Stream(self.device, priority=-1),
                torch.cuda.Event(blocking=True),
            )
        return slot


class DeviceTensors:
    """Copies between CUDA tensors and a slot, in one kernel if there are rows, else by layer."""

    def __init__(self, path: DevicePath, layout: Layout) -> None:
        self._path, self._layout, self._device = path, layout, path.device
        self._rows = find_rows(layout)
        self._lock = threading.Lock()
        self._flat: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def stage(self, ids: Ids, gather: bool) -> Stage[GpuWindow]:
        # The ids go over once, page-locked: a copy for each slot would queue behind the daemon's.
        index = torch.from_numpy(ids).pin_memory().to(self._device, non_blocking=True)
        # A load waits too: the engine's queued work may still read those blocks.
        ready = torch.cuda.current_stream(self._device).record_event()

        @torch.inference_mode()
        def copy(window: GpuWindow, start: int, stop: int) -> None:
            slot = self._path.slot(window)
            # This is not undone: switching the thread back to GPU 0 would create a context there.
            torch.cuda.set_stream(slot.stream)
            staged = slot.memory[: (stop - start) * self._layout.block_bytes]
            host = _host_side(window, len(staged))
            try:
                if host is not None and not gather:
                    staged.copy_(host, non_blocking=True)
                slot.stream.wait_event(ready)
                self._move(index[start:stop], staged, gather)
                if host is not None and gather:
                    host.copy_(staged, non_blocking=True)
            finally:
                slot.done.record(slot.stream)
                slot.done.synchronize()

        return copy

    def _move(self, ids: torch.Tensor, staged: torch.Tensor, gather: bool) -> None:
        # In deterministic mode, index_copy_ would first make the overlapping view contiguous.
        if self._rows and (gather or not torch.are_deterministic_algorithms_enabled()):
            flat, starts, steps = self._flat_view()
            index = torch.addcmul(starts, ids[:, None], steps).view(-1)
            rows = staged.view(flat.dtype).view(len(index), -1)
            if gather:
                torch.index_select(flat, 0, index, out=rows)
            else:
                flat.index_copy_(0, index, rows)
            return
        for words, start, stop in self._layout.parts:
            # It is viewed as bytes, since a part may start at any offset in the block.
            layer = words.unsqueeze(-1).view(torch.uint8)
            part = staged.view(len(ids), -1)[:, start:stop].unflatten(1, layer.shape[1:])
            if gather:
                part.copy_(layer.index_select(0, ids))
            else:
                layer.index_copy_(0, ids, part)

    def _flat_view(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns a view with a row at every word of the span. Index only the layers' own rows."""
        assert self._rows
        address, span, word, row_bytes, starts, steps = self._rows
        with self._lock:
            if not self._flat:
                words = _tensor_at(address, span, self._device).view(WORDS[word])
                width = row_bytes // word
                flat = words.as_strided((len(words) - width + 1, width), (1, 1))
                table = torch.from_numpy(np.stack((starts, steps))).to(self._device)  # It waits.
                self._flat = flat, table[0], table[1]
            return self._flat


def _host_side(window: GpuWindow, size: int) -> torch.Tensor | None:
    if isinstance(window, BounceWindow):
        return torch.frombuffer(window.buffer, dtype=torch.uint8, count=size)
    return None
