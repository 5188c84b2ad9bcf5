"""Remembers which run an evicted block belonged to, in a table of fixed size.

An entry is a run's number above a few bits of the block's fingerprint. A full bucket loses its
oldest run's entry. A lost or mistaken ghost only blurs the statistics.
"""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from tierd.core.columns import column

Numbers = NDArray[np.int64]

_BUCKET_BITS, _WAYS, _TAG_BITS = 18, 4, 24
_SCRAMBLE = np.int64(-0x61C8_8646_80B5_83EB)  # 2**64 over the golden ratio
MAX_GHOSTS = (_WAYS << _BUCKET_BITS) // 2


class Ghosts:
    def __init__(self) -> None:
        self.run_numbers = count(1)  # 0 is no run
        self._table = column(np.int64, _WAYS << _BUCKET_BITS, hashed=True).reshape(-1, _WAYS)

    def add(self, fingerprints: Numbers, runs: Numbers) -> None:
        buckets, tags = _split(fingerprints)
        ways = self._table.take(buckets, axis=0).argmin(axis=1)
        self._table[buckets, ways] = runs << _TAG_BITS | tags

    def take(self, fingerprints: Numbers) -> Numbers:
        """Forgets the blocks, and returns each one's run, or 0."""
        buckets, tags = _split(fingerprints)
        entries = self._table.take(buckets, axis=0)
        rows, ways = np.nonzero(entries & (1 << _TAG_BITS) - 1 == tags[:, None])
        runs = np.zeros(len(tags), np.int64)
        if len(rows):
            runs[rows] = entries[rows, ways] >> _TAG_BITS
            self._table[buckets[rows], ways] = 0
        return runs


def _split(fingerprints: Numbers) -> tuple[Numbers, Numbers]:
    bits = fingerprints * _SCRAMBLE >> 64 - _BUCKET_BITS - _TAG_BITS
    return bits >> _TAG_BITS & (1 << _BUCKET_BITS) - 1, bits & (1 << _TAG_BITS) - 1
