"""The encrypted records in which peers with TLS move blocks."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESOCB3

from tierd.tiers.peer import records

RECORD, KEY = 512 << 10, bytes(range(32))
DATA = os.urandom(2 * RECORD + 100)
WHOLE = [(b"label", [(0, len(DATA))])]


def documented(key=KEY, label=b"label"):
    """The records of DATA, as peer.proto describes them."""
    return [
        AESOCB3(key).encrypt(number.to_bytes(12, "little"), DATA[at : at + RECORD], label)
        for number, at in enumerate(range(0, len(DATA), RECORD))
    ]


def through_socket(write, read):
    def write_and_close():
        with near, suppress(BrokenPipeError, ConnectionResetError):
            write(near)

    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as thread, far:
        thread.submit(write_and_close)
        return read(far)


def receive(sent, arena, segments=WHOLE):
    return through_socket(
        lambda near: near.sendall(b"".join(sent)),
        lambda far: records.receive(far, KEY, memoryview(arena), segments),
    )


@pytest.mark.parametrize("cuts", [[], [RECORD], [1, 4096, RECORD + 7, 2 * RECORD + 99]])
def test_records_are_as_documented_wherever_the_extents_lie(cuts):
    arena, extents = bytearray(), []
    for start, end in reversed(list(pairwise([0, *cuts, len(DATA)]))):
        extents.insert(0, (len(arena), end - start))
        arena += DATA[start:end] + bytes(10)
    segments = [(b"label", extents)]
    sent = through_socket(
        lambda near: records.send(near, KEY, memoryview(arena), segments),
        lambda far: b"".join(iter(lambda: far.recv(1 << 20), b"")),
    )
    assert sent == b"".join(documented())
    assert receive(documented(), filled := bytearray(len(arena)), segments) and filled == arena


def test_record_that_is_changed_moved_or_from_another_read_is_refused():
    first, second, last = documented()
    arena = bytearray(len(DATA))
    for sent in (
        [first, second, bytes([last[0] ^ 1]), last[1:]],
        [first, second, last[:99], bytes([last[99] ^ 1]), last[100:]],
        [second, first, last],
        [first, first, last],
        documented(key=records.new_key()),
        documented(label=b"other"),
    ):
        assert not receive(sent, arena)
    with pytest.raises(ConnectionError):
        receive([first, second], arena)
