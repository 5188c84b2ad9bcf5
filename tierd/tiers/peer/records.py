"""Moves the blocks of one read in large AES-OCB records, on the TCP socket below TLS.

Python's ssl makes a call, two system calls and a copy for each 16 KiB, which costs more than the
cipher. Here each record is encrypted straight from the arena, or decrypted straight into it. Each
read has a new key, which the sender passes inside TLS, so no nonce is ever used twice. peer.proto
has the format. OCB authenticates as GCM does, and costs a third less on processors without AVX-512.

This relies on OpenSSL reading no further than the end of a TLS record, as it does unless asked.
"""

import secrets
import socket
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

import numpy as np

from tierd.core.blocks import Extent

KEY_BYTES = 32
_RECORD_BYTES = 512 << 10  # Smaller records cost more calls, and larger ones gain nothing.
_TAG_BYTES = 16

Labelled = Sequence[tuple[bytes, Sequence[Extent]]]  # Each segment's associated data and extents.


@cache
def is_available() -> bool:
    """Whether the optional cryptography package is there, has the cipher, and can fill a buffer."""
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.ciphers.aead import AESOCB3
    except ImportError:
        return False
    try:
        return hasattr(AESOCB3(new_key()), "encrypt_into")
    except UnsupportedAlgorithm:  # OpenSSL has no OCB in FIPS mode.
        return False


def new_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


def send(connection: socket.socket, key: bytes, arena: memoryview, segments: Labelled) -> None:
    from cryptography.hazmat.primitives.ciphers.aead import AESOCB3

    cipher, buffer = AESOCB3(key), _new_buffer()
    for nonce, label, parts in _records(arena, segments):
        plain = parts[0] if len(parts) == 1 else b"".join(parts)
        record = buffer[: len(plain) + _TAG_BYTES]
        cipher.encrypt_into(nonce, plain, label, record)
        socket.socket.sendall(connection, record)  # SSLSocket's own method would encrypt it again.


def receive(connection: socket.socket, key: bytes, arena: memoryview, segments: Labelled) -> bool:
    """Returns False at the first record that is not authentic. The extents then hold garbage."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESOCB3

    cipher, buffer = AESOCB3(key), _new_buffer()
    for nonce, label, parts in _records(arena, segments):
        record = rest = buffer[: sum(map(len, parts)) + _TAG_BYTES]
        while rest:
            if not (size := socket.socket.recv_into(connection, rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("it closed the connection")
            rest = rest[size:]
        try:
            if len(parts) == 1:
                cipher.decrypt_into(nonce, record, label, parts[0])
            else:
                _scatter(memoryview(cipher.decrypt(nonce, record, label)), parts)
        except InvalidTag:
            return False
    return True


def _new_buffer() -> memoryview:
    return np.empty(_RECORD_BYTES + _TAG_BYTES, np.uint8).data  # A bytearray would be zeroed.


def _scatter(plain: memoryview, parts: list[memoryview]) -> None:
    for part in parts:
        part[:], plain = plain[: len(part)], plain[len(part) :]


def _records(
    arena: memoryview, segments: Labelled
) -> Iterator[tuple[bytes, bytes, list[memoryview]]]:
    """Yields each record's nonce, associated data and parts of the arena.

    The cuts follow only from a segment's size, since the two nodes' extents differ.
    """
    nonces = (number.to_bytes(12, "little") for number in count())
    for label, extents in segments:
        parts: list[memoryview] = []
        room = _RECORD_BYTES
        for start, length in extents:
            rest = arena[start : start + length]
            while len(rest) >= room:
                yield next(nonces), label, [*parts, rest[:room]]
                rest, parts, room = rest[room:], [], _RECORD_BYTES
            if rest:
                parts.append(rest)
                room -= len(rest)
        if parts:
            yield next(nonces), label, parts
