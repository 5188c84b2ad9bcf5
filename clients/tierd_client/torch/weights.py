"""Tells a model's weights from any others, whatever the model is called."""

from typing import Any

import torch

from tierd_client.errors import Unsupported

_SAMPLE_BYTES = 256
_PIECE_BYTES = 64 << 20


class Weights:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._stamp: list[tuple[str, int, int]] = []
        self._windows: dict[torch.device, list[torch.Tensor]] = {}
        self._sample = b""
        self._digest = ""

    def digest(self) -> str:
        """A hash of every parameter and buffer, computed again only when they have changed.

        A change shows in a tensor's address, its version or its first bytes. Only a write through
        `.data` that spares the first bytes of every tensor goes unseen.
        """
        tensors = self._tensors()
        stamp = [
            (name, tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
            for name, tensor in tensors.items()
        ]
        if not self._digest or stamp != self._stamp or self._read_sample() != self._sample:
            self._digest, self._stamp = "", stamp
            self._hash(tensors)
        return self._digest

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict([*self._model.named_parameters(), *self._model.named_buffers()])

    def _new_hash(self) -> Any:
        from xxhash import xxh3_128  # here, since vLLM's image lacks it and brings its own

        return xxh3_128()

    def _hash(self, tensors: dict[str, torch.Tensor]) -> None:
        state, self._windows = self._new_hash(), {}
        for name, tensor in tensors.items():
            try:
                data = tensor.detach().reshape(-1).view(torch.uint8)
                state.update(f"{name}\0{tensor.dtype}\0{tuple(tensor.shape)}\0".encode())
                for piece in data.split(_PIECE_BYTES):
                    state.update(piece.cpu().numpy().data)
            except (RuntimeError, TypeError) as error:
                raise Unsupported(
                    f"cannot read the weight {name} on {tensor.device}: {error}"
                ) from None
            if tensor.is_contiguous():  # so `data` is a view, and sees later writes
                self._windows.setdefault(tensor.device, []).append(data[:_SAMPLE_BYTES])
        self._sample, self._digest = self._read_sample(), state.hexdigest()

    def _read_sample(self) -> bytes:
        return b"".join(torch.cat(each).cpu().numpy().tobytes() for each in self._windows.values())
