"""The codec of a daemon that has keys. It encrypts blocks and their rows, and reads older ones too.

A block keeps its size, so its *seal* goes into its row, and into memory in place of a checksum. The
seal has the salt of the block's batch, its position in that batch, and its tag.
"""

import json
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Extent, Mask, Places, some
from tierd.core.columns import column
from tierd.runtime.keyring import Keyring
from tierd.tiers.disk.catalog import BlockRow, BlockRows
from tierd.tiers.disk.drive import Blocks, Checks, Codec, DataFiles

if TYPE_CHECKING:
    from tierd.runtime.cipher import Batch

# `key` counts the keyring's keys from 1. With 0 the block is clear, and `tag` has its checksum.
_SEAL = np.dtype([("key", "u1"), ("salt", "V32"), ("position", "<u2"), ("tag", "V16")])
_CLEAR = np.dtype({"names": ["sum"], "formats": ["<u8"], "offsets": [35], "itemsize": 51})
_STORED_SEAL = struct.Struct("<32sH16s")

# An encrypted row starts as a clear one does, so that its time can be changed without a key. It
# has the key's id in place of the checksum, and lengths of 0. The seal and the real rest follow.
_OWNED, _KEY_ID, _LENGTHS = slice(0, 16), slice(8, 16), slice(20, 23)
_NO_LENGTHS = bytes(3)
_REST = _LENGTHS.stop + _STORED_SEAL.size
_BUFFER_BYTES = 2 << 20


class _Buffer(threading.local):
    """Each thread's room for ciphertext, which is aligned for O_DIRECT.

    It stays in the processor's cache, so this is faster than to decrypt in place in the arena.
    """

    def __init__(self) -> None:
        self.view = column(np.uint8, _BUFFER_BYTES, hashed=True).data


class _Part(NamedTuple):
    """Some bytes of one block, in memory and in the buffer."""

    block: int
    plain: memoryview
    encrypted: memoryview
    is_first: bool
    is_last: bool


class EncryptingCodec(Codec):
    """Writes with the current key, or in clear text if there are only old keys."""

    dtype, verifies_as_it_reads = _SEAL, True

    def __init__(self, keyring: Keyring) -> None:
        super().__init__(keyring)
        self._keys = dict(enumerate(keyring.keys.values(), start=1))
        self._numbers = {key.id: number for number, key in self._keys.items()}
        self._current = 1 if keyring.current else 0
        self._buffer = _Buffer()
        self._batch = lru_cache(64)(self._derive_batch)  # Neighbours mostly share a batch.

    def is_old(self, checks: Checks) -> Mask:
        old: Mask = checks["key"] != self._current
        return old

    def write(self, files: DataFiles, blocks: Blocks, target: Places) -> Checks:
        if not (key := self.keyring.current):
            return _as_seals(super().write(files, blocks, target))
        batch, label, seals = key.new_batch("disk"), _label(blocks), []
        for piece, stored, parts in _pieces(blocks, target, self._buffer.view):
            for at, plain, encrypted, is_first, is_last in parts:
                if is_first:
                    context = batch.encryptor(at, label + blocks.keys[at])
                context.update_into(plain, encrypted)
                if is_last:
                    context.finalize()
                    seals.append((1, batch.salt, at, context.tag))
            files.write(piece, stored, [(0, len(stored))])
        return np.array(seals, _SEAL)

    def read(self, files: DataFiles, blocks: Blocks, checks: Checks, source: Places) -> Mask:
        intact, clear = np.zeros(len(checks), bool), checks["key"] == 0
        if some(clear):
            own, sums = blocks.only(clear), checks.view(_CLEAR)["sum"][clear]
            intact[clear] = super().read(files, own, sums, source[clear]) & self.verify(own, sums)
            blocks, checks, source = blocks.only(~clear), checks[~clear], source[~clear]
        label, seals, authentic = _label(blocks), checks.tolist(), []
        for piece, stored, parts in _pieces(blocks, source, self._buffer.view):
            files.read(piece, stored, [(0, len(stored))])
            for at, plain, encrypted, is_first, is_last in parts:
                if is_first:
                    key, salt, position, tag = seals[at]
                    batch = self._batch(key, salt)
                    context = batch.decryptor(position, label + blocks.keys[at], tag)
                context.update_into(encrypted, plain)
                if is_last:
                    authentic.append(batch.is_authentic(context))
        intact[~clear] = authentic
        return intact

    def encode(self, row: BlockRow) -> bytes:
        """The row shares its block's batch and position, so each write is committed only once."""
        key, salt, position, tag = row.checksum
        if not key:
            return row._replace(checksum=int.from_bytes(tag[:8], "little")).encode()
        clear = row._replace(checksum=int.from_bytes(self._keys[key].id, "little")).encode()
        label, rest = _row_label(row.place, clear), clear[_LENGTHS.start :]
        rest = self._batch(key, salt).encrypt_record(position, label, rest)
        return clear[: _LENGTHS.start] + _NO_LENGTHS + _STORED_SEAL.pack(salt, position, tag) + rest

    def decode(self, places: NDArray[np.int64], values: Sequence[bytes]) -> BlockRows:
        opened = list(map(self._open, places.tolist(), values))
        rows = BlockRows(places, [row for row, _ in opened])
        rows.checksums = np.frombuffer(b"".join(seal for _, seal in opened), _SEAL)
        return rows

    def _open(self, place: int, value: bytes) -> tuple[bytes, bytes]:
        """Returns the row in clear text, or an empty one if it cannot be trusted, and its seal."""
        if value[_LENGTHS] != _NO_LENGTHS:
            if self.keyring.reads_clear:
                return value, bytes(35) + value[_KEY_ID].ljust(16, b"\0")
        elif len(value) > _REST and (key := self._numbers.get(value[_KEY_ID])):
            salt, position, _ = _STORED_SEAL.unpack(seal := value[_LENGTHS.stop : _REST])
            batch, label = self._batch(key, salt), _row_label(place, value)
            try:
                rest = batch.decrypt_record(position, label, value[_REST:])
            except ValueError:
                pass
            else:
                return value[: _LENGTHS.start] + rest, bytes([key]) + seal
        return b"", bytes(_SEAL.itemsize)

    def _derive_batch(self, key: int, salt: bytes) -> "Batch":
        return self._keys[key].batch("disk", salt)


def _label(blocks: Blocks) -> bytes:
    """A block's key follows this. A purge gives the namespace a new salt, as a generation would."""
    return json.dumps([*blocks.id, blocks.salt]).encode()


def _row_label(place: int, row: bytes) -> bytes:
    return place.to_bytes(8) + row[_OWNED]


def _as_seals(checksums: Checks) -> Checks:
    seals = np.zeros(len(checksums), _SEAL)
    seals.view(_CLEAR)["sum"] = checksums
    return seals


def _pieces(
    blocks: Blocks, places: Places, buffer: memoryview
) -> Iterator[tuple[list[Extent], memoryview, list[_Part]]]:
    """Cuts blocks into pieces that fit the buffer.

    For each one it yields its extents on the drive, the buffer up to its length, and its parts.
    """
    on_drive, in_memory = _cut(places.extents(), len(buffer)), chain(*blocks.places.each())
    done, stride = 0, places.stride
    for piece, extents in zip(on_drive, _cut(in_memory, len(buffer))):
        filled, parts = 0, []
        for start, length in extents:
            plain, encrypted = (
                blocks.memory[start : start + length],
                buffer[filled : filled + length],
            )
            ends = not done % stride, not (done + length) % stride
            parts.append(_Part(done // stride, plain, encrypted, *ends))
            done, filled = done + length, filled + length
        yield piece, buffer[:filled], parts


def _cut(extents: Iterable[Extent], size: int) -> Iterator[list[Extent]]:
    """Regroups the extents into pieces of `size` bytes, and a remainder."""
    piece, room = [], size
    for start, length in extents:
        while length:
            piece.append((start, part := min(length, room)))
            start, length, room = start + part, length - part, room - part
            if not room:
                yield piece
                piece, room = [], size
    if piece:
        yield piece
