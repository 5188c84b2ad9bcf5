"""The work that every system is given, and the targets that tierd has on it."""

from typing import Literal, NamedTuple

KIB, MIB = 1 << 10, 1 << 20
ROUND_BYTES = 256 * MIB  # The most that a round moves. It is several times a CPU's last cache.
STORE_BYTES = 2 * ROUND_BYTES  # Every store stays below the level at which it starts to evict.

Operation = Literal["put", "lookup", "get"]


class Shape(NamedTuple):
    """A round's data. With several layers, each holds an equal slice of every block."""

    block_bytes: int
    per_call: int
    calls: int
    layers: int = 1

    @property
    def blocks(self) -> int:
        return self.per_call * self.calls

    @property
    def paged(self) -> bool:
        return self.layers > 1


class Row(NamedTuple):
    """One operation on one shape. The target is tierd's speed over Mooncake's in shared memory."""

    name: str
    shape: Shape
    operation: Operation
    target: float


_LARGE = Shape(2 * MIB, per_call=32, calls=4)
_MANY = Shape(64 * KIB, per_call=512, calls=8)
_FEW = Shape(64 * KIB, per_call=32, calls=128)
_ONE = Shape(64 * KIB, per_call=1, calls=256)
_PAGED = Shape(2 * MIB, per_call=32, calls=4, layers=32)

ROWS = (
    Row("put, 32 x 2 MiB", _LARGE, "put", 1.2),
    Row("get, 32 x 2 MiB", _LARGE, "get", 1.2),
    Row("put, 512 x 64 KiB", _MANY, "put", 1.7),
    Row("get, 512 x 64 KiB", _MANY, "get", 1.7),
    Row("lookup of 512 keys", _MANY, "lookup", 1.0),
    Row("put, 32 x 64 KiB", _FEW, "put", 1.0),
    Row("get, 32 x 64 KiB", _FEW, "get", 1.0),
    Row("get of one 64 KiB block", _ONE, "get", 1.0),
    Row("lookup of 1 key", _ONE, "lookup", 1.0),
    Row("load into 32 paged layers", _PAGED, "get", 0.8),
)
