"""What the soak's processes share: which blocks there are, their bytes, and a scoreboard."""

from hashlib import sha256
from typing import NamedTuple

import numpy as np

from tests.support.data import KI, MI

PATHS = ("window", "staged", "inline") * 2  # of each seat's client
TIERS = ("ram", "disk", "shared")
SMALL_SLOT_SEAT = 4  # Its slots are so small that most of its calls go through a ring.
CALL_BYTES = 12 * MI  # more than one of the client's slots


class Space(NamedTuple):
    tenant: str
    name: str
    block_bytes: int
    longest: int  # chain


# They all use the same keys, and some differ in one part of their identity only.
STEADY = [
    Space("a", "m", 100, 48),
    Space("a", "m", 4 * KI, 48),
    Space("a", "n", 4 * KI, 48),
    Space("a", "m", 64 * KI, 16),
    Space("a", "m", 300_001, 4),
]
PURGED = [Space("a", "purged", 20_000, 16), Space("b", "m", 4 * KI, 48)]
LARGE = Space("a", "large", 2 * MI, CALL_BYTES // (2 * MI))

_NOISE = np.random.default_rng(0).integers(0, 256, 8 * MI, np.uint8)


def content(space, key):
    """A slice of noise, which costs nothing to make and shows any mix-up."""
    digest = sha256(repr(space[:3]).encode() + key).digest()
    start = int.from_bytes(digest[:8]) % (len(_NOISE) - space.block_bytes)
    return _NOISE[start : start + space.block_bytes]


_SEAT = np.dtype(
    [
        ("failed", "i8"),
        ("rest_wanted", "i8"),  # the number of a rest, or 0; the soak writes it, not the client
        ("resting", "i8"),  # the number of the last rest that the client began
        ("calls", "i8"),  # that ended, however they did
        ("hits", "i8"),  # gets that loaded something
        ("blocks", "i8"),
        ("bytes", "i8"),
        *((tier, "i8") for tier in TIERS),  # blocks that were found there, then loaded
        ("doomed", "i8"),  # a chain that this seat will purge
        ("purges", "i8"),
        ("purged", "i8", 256),  # the latest chains that were stored, then purged
        ("purge_checks", "i8"),
        ("interrupts", "i8"),  # that landed in a put or a get
    ]
)


def open_board(folder, mode="r+"):
    """A row for each seat. Each word has one writer, so a kill tears nothing."""
    return np.memmap(folder / "board", _SEAT, mode, shape=len(PATHS))
