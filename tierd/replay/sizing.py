"""What a node of a given size would save on a trace."""

from typing import NamedTuple

import numpy as np

from tierd.replay.simulate import Hits
from tierd.replay.trace import Trace


class Hardware(NamedTuple):
    bytes_per_token: int
    ram_bandwidth: int  # bytes a second
    disk_bandwidth: int
    prefill_rate: float  # tokens a second


class Saving(NamedTuple):
    ram_hits: int
    disk_hits: int
    misses: int
    prefill_seconds: float  # with no cache
    saved_seconds: float  # net of loading


def saving(trace: Trace, ram: Hits, disk: Hits, hardware: Hardware) -> Saving:
    """The disk gets every block, and serves what RAM lacks. A load that would lose is skipped."""
    lengths = np.array([len(chain) for chain in trace.chains]) * trace.block_tokens
    tokens = np.minimum(lengths, trace.input_lengths)
    both = np.maximum(ram, disk)
    from_ram = np.minimum(ram * trace.block_tokens, tokens)
    from_disk = np.minimum(both * trace.block_tokens, tokens) - from_ram
    saved = sum(
        loaded.sum() * max(0, 1 / hardware.prefill_rate - hardware.bytes_per_token / bandwidth)
        for loaded, bandwidth in (
            (from_ram, hardware.ram_bandwidth),
            (from_disk, min(hardware.ram_bandwidth, hardware.disk_bandwidth)),
        )
    )
    return Saving(
        int(ram.sum()),
        int((both - ram).sum()),
        trace.requested - int(both.sum()),
        float(tokens.sum() / hardware.prefill_rate),
        float(saved),
    )
