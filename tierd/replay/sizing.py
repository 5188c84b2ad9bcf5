"""Estimates how much prefill time a node of a given size would save on a trace."""

from typing import NamedTuple

import numpy as np

from tierd.replay.simulate import Hits
from tierd.replay.trace import Trace


class Hardware(NamedTuple):
    """The speeds of a model on a node: bandwidths in bytes a second, prefill in tokens a second."""

    bytes_per_token: int
    ram_bandwidth: int
    disk_bandwidth: int
    prefill_rate: float


class Saving(NamedTuple):
    """Where a trace's blocks would come from, and how much time that would save."""

    ram_hits: int
    disk_hits: int
    misses: int
    prefill_seconds: float  # This is the time that prefill takes with no cache.
    saved_seconds: float  # The time to load the hits is already subtracted.


def saving(trace: Trace, ram: Hits, disk: Hits, hardware: Hardware) -> Saving:
    """The disk gets every block, and serves what RAM lacks. A load slower than prefill saves 0."""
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
