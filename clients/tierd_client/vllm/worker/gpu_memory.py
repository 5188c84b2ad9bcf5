"""Chooses a transfer mode that fits in the GPU memory that vLLM has left.

vLLM sizes its KV cache before it makes a connector, and by default takes the whole GPU. What is
free then is meant for the peak of a step, so the free bytes do not show what tierd may take.
"""

import math
from typing import cast

import torch
from vllm.config import VllmConfig

from tierd_client._transport.cuda import Mode, ipc_bytes
from tierd_client.adapter.misses import log
from tierd_client.vllm import compat
from tierd_client.vllm.settings import Settings

# vLLM keeps at least this much free beside its peak. Half is for allocations outside torch, which
# is enough for a window, but not for the daemon's CUDA context too.
_VLLM_MARGIN_BYTES = 1 << 30


def total_bytes(device: torch.device) -> int:
    """Returns the size of a GPU's memory, or 0 for the CPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def transfer_mode(settings: Settings, engine: VllmConfig, device: torch.device) -> Mode:
    cache, total = engine.cache_config, total_bytes(device)
    if settings.transfer_mode != "auto" or not total or compat.has_fixed_kv_size(engine):
        return cast(Mode, settings.transfer_mode)
    needed = _VLLM_MARGIN_BYTES + ipc_bytes(settings.window_bytes)
    utilization = math.floor(100 * (1 - needed / total)) / 100
    if cache.resolved_gpu_memory_utilization <= utilization:
        return "auto"
    log.warning(
        "tierd: GPU blocks go through host memory, which is slower, because vLLM leaves no room "
        "for the daemon's CUDA context: set --gpu-memory-utilization %.2f or lower",
        utilization,
    )
    return "host"
