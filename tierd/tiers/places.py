"""Where a batch of equal blocks lies in the arena or on disk."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Extent, Mask, integers, runs

_FEW = 12  # blocks, for which a loop is quicker than NumPy


@dataclass
class Places:
    stride: int  # each block's size, padded to a page
    offsets: NDArray[np.int64]  # where each block starts
    splits: dict[int, list[Extent]] = field(default_factory=dict)  # the few in several extents

    @classmethod
    def over(cls, extents: list[Extent], stride: int) -> Self:
        """Lays blocks back to back over `extents`."""
        if len(extents) == 1 and not extents[0][1] % stride:
            start, length = extents[0]
            return cls(stride, np.arange(start, start + length, stride))
        offsets: list[int] = []
        splits: dict[int, list[Extent]] = {}
        owed = 0  # by the last block
        for start, length in extents:
            end = start + length
            if owed:
                part = min(owed, length)
                splits[offsets[-1]].append((start, part))
                start, owed = start + part, owed - part
            offsets.extend(range(start, end, stride))
            if part := (end - start) % stride:
                splits[offsets[-1]] = [(offsets[-1], part)]
                owed = stride - part
        return cls(stride, integers(offsets, len(offsets)), splits)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, chosen: Mask | slice) -> "Places":
        return self.among(self.stride, self.offsets[chosen], self.splits)

    @classmethod
    def among(
        cls, stride: int, offsets: NDArray[np.int64], splits: dict[int, list[Extent]]
    ) -> Self:
        """Keeps the part of `splits`, which is keyed by a block's offset, that concerns these."""
        mine = splits.keys() & offsets.tolist() if splits else ()
        return cls(stride, offsets, {offset: splits[offset] for offset in mine})

    def shifted(self, by: int) -> "Places":
        if not by:
            return self
        splits = {
            offset + by: [(start + by, length) for start, length in extents]
            for offset, extents in self.splits.items()
        }
        return Places(self.stride, self.offsets + by, splits)

    @property
    def size(self) -> int:
        return len(self.offsets) * self.stride

    def each(self) -> list[list[Extent]]:
        """Every block's own extents."""
        return [self.splits.get(at) or [(at, self.stride)] for at in self.offsets.tolist()]

    def extents(self) -> list[Extent]:
        """All extents in block order, with neighbours merged."""
        if len(self) > _FEW and not self.splits:
            joined = self.offsets[1:] - self.offsets[:-1] == self.stride
            return [
                (self.offsets.item(first), (stop - first) * self.stride)
                for first, stop in runs(joined)
            ]
        merged: list[Extent] = []
        first = end = -1
        for at in self.offsets.tolist():
            for start, length in self.splits.get(at) or ((at, self.stride),):
                if start != end:
                    merged.append((first, end - first))
                    first = start
                end = start + length
        return [*merged, (first, end - first)][1:]

    def each_payload(self, block_bytes: int) -> list[list[Extent]]:
        """Every block's own extents, less its padding."""
        padding = self.stride - block_bytes
        return [[*first, (start, length - padding)] for *first, (start, length) in self.each()]

    def payload(self, block_bytes: int) -> list[Extent]:
        """All extents in block order, less the padding."""
        if block_bytes == self.stride:
            return self.extents()
        if not self.splits:
            return [(at, block_bytes) for at in self.offsets.tolist()]
        return [extent for block in self.each_payload(block_bytes) for extent in block]
