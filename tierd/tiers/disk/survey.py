"""Checks where a catalog says that blocks lie on a drive, and finds the space between them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import PAGE, Extent, Mask, Places
from tierd.tiers.disk.files import OFFSET_BITS
from tierd.tiers.space import Space

Numbers = NDArray[np.int64]


def lies_whole(places: Places, lengths: Sequence[int]) -> Mask:
    """Which blocks are made of whole pages inside files of these lengths."""
    limits = np.array([*lengths, 0])

    def inside(start: Numbers, length: Numbers | int) -> Mask:
        number, offset = np.divmod(start, 1 << OFFSET_BITS)
        fits: Mask = offset + length <= limits[np.clip(number, -1, len(lengths))]
        fits &= (start % PAGE == 0) & (length % PAGE == 0) & (length > 0)
        return fits

    whole = inside(places.offsets, places.stride)
    for at in np.flatnonzero(np.isin(places.offsets, list(places.splits))):
        start, length = np.array(places.splits[places.offsets[at]], np.uint64).astype(np.int64).T
        adds_up = start[0] == places.offsets[at] and length.sum() == places.stride
        whole[at] = adds_up and inside(start, length).all()
    return whole


def clear_of_others(batches: Sequence[Places]) -> list[Mask]:
    """For each batch, which blocks do not start inside another."""
    owner, start, end = _extents(batches)
    overlapping = owner[1:][start[1:] < np.maximum.accumulate(end)[:-1]]
    return [~np.isin(places.offsets, overlapping) for places in batches]


def free_space(regions: Sequence[Extent], used: Sequence[Places]) -> Space:
    _, start, end = _extents(used)
    space = Space(sum(length for _, length in regions), [])
    for first, length in regions:
        inside = slice(*np.searchsorted(start, (first, first + length)))
        left, right = np.append(first, end[inside]), np.append(start[inside], first + length)
        space.free(zip(left[left < right].tolist(), (right - left)[left < right].tolist()))
    return space


def _extents(batches: Sequence[Places]) -> tuple[Numbers, Numbers, Numbers]:
    """Every extent in order of place: its block's own place, its start and its end."""
    parts = [np.zeros((3, 0), np.int64)]
    for places in batches:
        whole = places.offsets[~np.isin(places.offsets, list(places.splits))]
        parts.append(np.stack((whole, whole, whole + places.stride)))
        for place, extents in places.splits.items():
            parts.append(np.array([(place, start, start + length) for start, length in extents]).T)
    table = np.concatenate(parts, axis=1)
    del parts
    order = np.argsort(table[1], kind="stable")
    for row in table:
        row[:] = row[order]
    return table[0], table[1], table[2]
