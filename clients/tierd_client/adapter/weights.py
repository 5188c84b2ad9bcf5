"""Hashes a torch model's weights, so that models with the same name never share a namespace."""

from typing import Any

import torch

from tierd_client.errors import Unsupported

_SAMPLE_BYTES = 256
_PIECE_BYTES = 64 << 20


class WeightsHasher:
    """Hashes one model, and notices cheaply when its weights have changed."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._stamp: list[tuple[Any, ...]] = []
        self._windows: dict[torch.device, list[torch.Tensor]] = {}
        self._sample = b""
        self._digest = ""

    def digest(self) -> str:
        """Returns a hash of every parameter and buffer, computed again only when they have changed.

        A change shows in a tensor's address, its version or its first bytes. Only a write through
        `.data` that spares the first bytes of every tensor goes unseen.
        """
        tensors = self._tensors()
        stamp = [_stamp(name, tensor) for name, tensor in tensors.items()]
        if not self._digest or stamp != self._stamp or self._read_sample() != self._sample:
            self._digest, self._stamp = "", stamp
            self._hash(tensors)
        return self._digest

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict([*self._model.named_parameters(), *self._model.named_buffers()])

    def _new_hash(self) -> Any:
        from xxhash import xxh3_128  # It is imported late, since vLLM's image lacks it.

        return xxh3_128()

    def _hash(self, tensors: dict[str, torch.Tensor]) -> None:
        state, self._windows = self._new_hash(), {}
        for name, tensor in tensors.items():
            try:
                if tensor.numel() and not tensor.untyped_storage().nbytes():
                    raise RuntimeError("its memory has been freed")
                data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
                state.update(f"{name}\0{tensor.dtype}\0{tuple(tensor.shape)}\0".encode())
                for piece in data.split(_PIECE_BYTES):
                    state.update(piece.cpu().numpy().data)
            except (RuntimeError, TypeError) as error:
                raise Unsupported(
                    f"cannot read the weight {name} on {tensor.device}: {error}"
                ) from None
            # Each window is a view, so it sees later writes.
            window = data if tensor.is_contiguous() else tensor.detach()[(0,) * (tensor.dim() - 1)]
            self._windows.setdefault(tensor.device, []).append(window[:_SAMPLE_BYTES])
        self._sample, self._digest = self._read_sample(), state.hexdigest()

    def _read_sample(self) -> bytes:
        return b"".join(
            torch.cat([each if each.dtype is torch.uint8 else _bytes(each) for each in windows])
            .cpu()
            .numpy()
            .tobytes()
            for windows in self._windows.values()
        )


def _bytes(row: torch.Tensor) -> torch.Tensor:
    return row.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _stamp(name: str, tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_quantized or tensor.layout is not torch.strided:
        raise Unsupported(f"cannot read the weight {name}: it is packed, quantised or sparse")
    version = 0 if tensor.is_inference() else tensor._version
    return name, tensor.data_ptr(), version, tensor.stride()
