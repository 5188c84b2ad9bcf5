"""Blocks on a peer connection, straight from one arena to the other. Sending and receiving block.

A segment is hashed beside its own send or receive, while it is still in the processor's cache.
"""

import socket
import ssl
from collections.abc import Sequence

import numpy as np

from tierd.core.blocks import Generation, Mask, NamespaceId
from tierd.tiers.checksum import checksum, namespace_seed
from tierd.tiers.places import Places

MAX_READ_BYTES = 16 << 20  # in one request, unless it is for a single block
_SEGMENT_BYTES = 1 << 20


class Segments:
    def __init__(
        self,
        id: NamespaceId,
        generation: Generation,
        keys: Sequence[bytes],
        parents: Sequence[bytes],
        places: Places,
    ) -> None:
        self._seed, self._count = namespace_seed(id, sum(generation)), len(keys)
        step = max(1, _SEGMENT_BYTES // id.block_bytes)
        if step == 1:
            extents = places.each_payload(id.block_bytes)
        else:
            extents = [
                places[at : at + step].payload(id.block_bytes) for at in range(0, len(keys), step)
            ]
        self._segments = [
            (part := slice(at, at + step), b"".join((*keys[part], *parents[part])), its)
            for at, its in zip(range(0, len(keys), step), extents)
        ]

    def send(self, connection: socket.socket, arena: memoryview) -> None:
        for _, names, extents in self._segments:
            for start, length in extents:
                connection.sendall(arena[start : start + length])
            connection.sendall(checksum(self._seed, names, arena, extents).to_bytes(8, "little"))

    def receive(self, connection: socket.socket, arena: memoryview) -> Mask:
        """Says which blocks arrived intact."""
        intact, sent = np.zeros(self._count, bool), memoryview(bytearray(8))
        for part, names, extents in self._segments:
            for start, length in extents:
                _fill(connection, arena[start : start + length])
            found = checksum(self._seed, names, arena, extents)
            _fill(connection, sent)
            intact[part] = found == int.from_bytes(sent, "little")
        return intact


def _fill(connection: socket.socket, rest: memoryview) -> None:
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while rest:
        if not (count := connection.recv_into(rest, len(rest), flags)):
            raise ConnectionResetError("it closed the connection")
        rest = rest[count:]


def read_seconds(timeout: float, size: int) -> float:
    """A very large block gets more time."""
    return timeout * max(1, size / MAX_READ_BYTES)
