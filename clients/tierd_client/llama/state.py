"""Reads and writes the file in which llama-server saves a slot, and cuts it into blocks.

The file has a header, the slot's tokens, a *section* for each attention cache, and then any
recurrent state. A section lists its *cells*, one for each token that it holds, in any order. An
array for each layer's keys and values follows. Nothing in the file says how many sections there
are, so `learn_layout` finds that out once, from a short sample.

The sections that hold every token are *paged*: they are cut into blocks. Everything else is the
*tail*, which is right only for exactly the tokens that it was saved with.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd_client.errors import Unsupported

BLOCK_TOKENS = 16  # A branch recomputes the block in which it parts, and a CPU is slow at that.
VERSION = 2
_MAGIC = 0x67677371
# A cell is its position, the number 1 and its sequence. M-RoPE adds two more positions.
_CELL_WORDS = (3, 5)

Bytes = NDArray[np.uint8]
Tokens = NDArray[np.int32]


class BadState(Unsupported):
    """A state file does not have the form that this module knows."""

    reason = "state"

    def __init__(self, problem: str = "has a layout that tierd does not know") -> None:
        super().__init__(f"llama-server's saved state {problem}")


class Array(NamedTuple):
    """One layer's keys or values. Each of its `rows` has `width` bytes for each cell.

    Only transposed values, which llama.cpp uses without flash attention, have more than one row.
    """

    header: bytes
    rows: int
    width: int


class Section(NamedTuple):
    """The form of one attention cache. Its `header` stands between the cells and the arrays."""

    cell_words: int
    header: bytes
    arrays: tuple[Array, ...]

    @property
    def token_bytes(self) -> int:
        return sum(array.rows * array.width for array in self.arrays)

    def size(self, cells: int) -> int:
        """Returns the length of a stream with this many cells, from its count to its last array."""
        headers = len(self.header) + sum(len(array.header) for array in self.arrays)
        return 4 + headers + cells * (4 * self.cell_words + self.token_bytes)


class Layout(NamedTuple):
    """The form of one server's state files. Blocks and tails do not depend on `streams`."""

    paged: tuple[Section, ...]
    windows: tuple[Section, ...]
    recurrent_bytes: int
    streams: int  # A section has a stream for each slot, or one if the slots share their cells.

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * sum(section.token_bytes for section in self.paged)

    @property
    def has_tail(self) -> bool:
        return bool(self.windows or self.recurrent_bytes)


class _Cursor:
    """Walks through a file's bytes, and raises BadState at whatever does not fit."""

    def __init__(self, data: Bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    @property
    def left(self) -> int:
        return len(self.data) - self.at

    def take(self, size: int) -> Bytes:
        if not 0 <= size <= self.left:
            raise BadState("is cut short")
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(f"<{form}")).data)

    def expect(self, wanted: bytes) -> None:
        if self.take(len(wanted)).tobytes() != wanted:
            raise BadState()

    def tokens(self) -> Tokens:
        magic, version, count = self.numbers("III")
        if magic != _MAGIC:
            raise BadState()
        if version != VERSION:
            raise BadState(f"has version {version}, and tierd knows only version {VERSION}")
        return np.frombuffer(self.take(4 * count).tobytes(), np.int32)

    def skip_empty_streams(self, streams: int) -> int:
        """Stops at the count of the first stream with cells, and returns how many follow it."""
        for number in range(streams):
            if self.numbers("I") != (0,):
                self.at -= 4
                return streams - number - 1
        raise BadState("has tokens but no cells")

    def positions(self, cell_words: int) -> Tokens:
        (count,) = self.numbers("I")
        cells = np.frombuffer(self.take(4 * cell_words * count).tobytes(), np.int32)
        if (cells[1::cell_words] != 1).any():
            raise BadState()
        return cells[::cell_words]

    def arrays(self, section: Section, cells: int) -> list[Bytes]:
        self.expect(section.header)
        found = []
        for header, rows, width in section.arrays:
            self.expect(header)
            found.append(self.take(rows * cells * width).reshape(rows, cells, width))
        return found


def _open(path: Path) -> _Cursor:
    if not path.stat().st_size:
        raise BadState("is empty")
    return _Cursor(np.asarray(np.memmap(path, np.uint8, "r")))


def saved_tokens(path: Path) -> Tokens:
    return _open(path).tokens()


def learn_layout(sample: Path, whole_windows: bool) -> Layout:
    """With `whole_windows` (--swa-full), the sliding-window caches hold every token too."""
    cursor = _open(sample)
    tokens = len(cursor.tokens())
    for sections, recurrent_bytes in _readings(cursor.data, cursor.at, tokens):
        if sections or recurrent_bytes:
            paged = len(sections) if whole_windows else 1  # Full attention always comes first.
            streams = cursor.numbers("I")[0] if sections else 0
            return Layout(sections[:paged], sections[paged:], recurrent_bytes, streams)
    raise BadState()


def _readings(data: Bytes, at: int, tokens: int) -> Iterator[tuple[tuple[Section, ...], int]]:
    """Yields the sections and the recurrent bytes of each reading that ends with the file."""
    if at == len(data):
        yield (), 0
    with suppress(BadState):
        cursor = _Cursor(data, at)
        cursor.expect(_recurrent_start(tokens))
        cursor.numbers("I")  # The number of layers, which counts those without state too.
        while cursor.left:
            cursor.take(cursor.numbers("iQ")[1])
        yield (), len(data) - at
    for cell_words, has_values in product(_CELL_WORDS, (True, False)):  # MLA stores only keys.
        with suppress(BadState):
            section = _read_section(cursor := _Cursor(data, at), tokens, cell_words, has_values)
            for others, recurrent_bytes in _readings(data, cursor.at, tokens):
                yield (section, *others), recurrent_bytes


def _read_section(cursor: _Cursor, tokens: int, cell_words: int, has_values: bool) -> Section:
    later_streams = cursor.skip_empty_streams(*cursor.numbers("I"))
    if not np.array_equal(np.sort(cursor.positions(cell_words)), np.arange(tokens)):
        raise BadState()
    transposed, layers = cursor.numbers("II")
    arrays = []
    for number in range(layers * (1 + has_values)):
        kind, width, rows = header = cursor.numbers("iII")
        if not (transposed and number >= layers):
            width, rows = width + (rows << 32), 1  # Here the two words are one number.
        if not (kind >= 0 and rows and width):
            raise BadState()
        cursor.take(rows * tokens * width)
        arrays.append(Array(struct.pack("<iII", *header), rows, width))
    cursor.expect(bytes(4 * later_streams))
    return Section(cell_words, struct.pack("<II", transposed, layers), tuple(arrays))


def _recurrent_start(tokens: int) -> bytes:
    """Recurrent state is one cell at the last position, with no sequence and not transposed."""
    return struct.pack("<IiII", 1, tokens - 1, 0, 0)


def _in_blocks(arrays: list[Bytes], blocks: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
    """Pairs the cells of each array with their place in `blocks`, in views of the same shape.

    The arrays have the cells of all the blocks, or fewer than those of one block.
    """
    start = 0
    for array in arrays:
        rows, cells, width = array.shape
        stop, used = start + rows * BLOCK_TOKENS * width, min(cells, BLOCK_TOKENS)
        place = blocks[:, start:stop].reshape(len(blocks), rows, BLOCK_TOKENS, width)
        yield array.reshape(rows, len(blocks), used, width), place[:, :, :used].swapaxes(0, 1)
        start = stop


class SavedState:
    """A file that the server wrote, checked to hold the KV of exactly its `tokens`."""

    def __init__(self, path: Path, layout: Layout) -> None:
        cursor, self._layout = _open(path), layout
        self.tokens = cursor.tokens()
        self._paged: list[tuple[list[Bytes], NDArray[np.intp] | None]] = []
        self._rest: list[Bytes] = []
        count = len(self.tokens)
        for number, section in enumerate((*layout.paged, *layout.windows)):
            cursor.expect(struct.pack("<I", layout.streams))
            later_streams, start = cursor.skip_empty_streams(layout.streams), cursor.at
            positions = cursor.positions(section.cell_words)
            arrays, is_paged = cursor.arrays(section, len(positions)), number < len(layout.paged)
            wanted = np.arange(0 if is_paged else count - len(positions), count)
            if not np.array_equal(np.sort(positions), wanted):
                raise BadState("has other positions than its tokens")
            if is_paged:
                in_order = np.array_equal(positions, wanted)
                self._paged.append((arrays, None if in_order else np.argsort(positions)))
            else:
                self._rest.append(cursor.data[start : cursor.at])
            cursor.expect(bytes(4 * later_streams))
        if cursor.left != layout.recurrent_bytes:
            raise BadState()
        if cursor.left:
            self._rest.append(cursor.data[cursor.at :])
            cursor.expect(_recurrent_start(count))

    def read_blocks(self, first: int, blocks: Bytes) -> None:
        """Fills each row of `blocks` with one block, starting at the block number `first`."""
        self._read(slice(first * BLOCK_TOKENS, (first + len(blocks)) * BLOCK_TOKENS), blocks)

    def short_block(self, length: int) -> Bytes:
        """Returns the unfinished last block of the first `length` tokens, padded with zeros."""
        blocks = np.zeros((1, self._layout.block_bytes), np.uint8)
        self._read(slice(length - length % BLOCK_TOKENS, length), blocks)
        return blocks.reshape(-1)

    def tail(self) -> list[Bytes]:
        """Returns its parts: the short block, each window, and the recurrent state."""
        return [self.short_block(len(self.tokens)), *self._rest]

    def _read(self, span: slice, blocks: Bytes) -> None:
        arrays = [
            array[:, span if order is None else order[span]]
            for section, order in self._paged
            for array in section
        ]
        for cells, place in _in_blocks(arrays, blocks):
            place[...] = cells


class NewState:
    """A file for the server to restore. It is complete once all its whole blocks are written.

    For a model without a tail, `tail` has only the short block, if the tokens end with one.
    """

    def __init__(self, path: Path, layout: Layout, slot: int, tokens: Tokens, tail: Bytes) -> None:
        count, source = len(tokens), _Cursor(tail)
        last_block = source.take(layout.block_bytes if len(tail) else 0)
        stream = slot if layout.streams > 1 else 0
        before = struct.pack("<I", layout.streams) + bytes(4 * stream)
        after = bytes(4 * max(0, layout.streams - stream - 1))

        # A part is either its bytes, or an array that is filled in later.
        parts: list[bytes | Bytes | Array] = [struct.pack("<III", _MAGIC, VERSION, count)]
        parts.append(tokens.tobytes())
        for section in layout.paged:
            cells = np.arange(count, dtype=np.int32).repeat(section.cell_words).reshape(count, -1)
            cells[:, 1], cells[:, -1] = 1, slot
            parts += [before, struct.pack("<I", count), cells.tobytes(), section.header]
            parts += [part for array in section.arrays for part in (array.header, array)]
            parts.append(after)
        for section in layout.windows:
            (held,) = _Cursor(tail, source.at).numbers("I")
            parts += [before, source.take(section.size(held)), after]
        parts.append(source.take(layout.recurrent_bytes))

        sizes = [p.rows * count * p.width if isinstance(p, Array) else len(p) for p in parts]
        with path.open("w+b") as file:
            # On a full disk this raises, where a write to the mapping would kill the process.
            os.posix_fallocate(file.fileno(), 0, sum(sizes))
            target = _Cursor(np.asarray(np.memmap(file, np.uint8, "r+")))
        self._arrays: list[Bytes] = []
        for part, size in zip(parts, sizes):
            if isinstance(part, Array):
                self._arrays.append(target.take(size).reshape(part.rows, count, part.width))
            else:
                target.take(size)[:] = np.frombuffer(part, np.uint8)
        if count % BLOCK_TOKENS:
            self.write_blocks(count // BLOCK_TOKENS, last_block[None])

    def write_blocks(self, first: int, blocks: Bytes) -> None:
        span = slice(first * BLOCK_TOKENS, (first + len(blocks)) * BLOCK_TOKENS)
        for cells, place in _in_blocks([array[:, span] for array in self._arrays], blocks):
            cells[...] = place
