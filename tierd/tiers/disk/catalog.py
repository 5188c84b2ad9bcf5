"""What a drive records about its blocks and purges, and the LMDB file that holds the blocks' rows.

Every method of `Catalog` blocks, and every change is synced. Blocks are keyed by their place on
the drive. Rows that are written together are then neighbours, which hashed keys would scatter
over the whole file.
"""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import lmdb
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tierd.core.blocks import Extent, Generation, Mask, NamespaceId, microseconds
from tierd.runtime.files import replacing, sync_folder
from tierd.runtime.keyring import Keyring, UnknownKey
from tierd.v1 import wire

# A place on a drive is one integer: a file's number above an offset in that file.
OFFSET_BITS = 40  # This is wider than a file, so that no extent spans two.
PLACE_BITS = 53  # This is wider than a drive.
FILE_NAME = "catalog.mdb"
MAX_PURGES = 4096
_MAP_BYTES = 1 << 40  # LMDB's map cannot grow here, and a huge one costs nothing.
_READ_ROWS = 16_384
_VERIFIER = Path(__file__).with_name("verify_catalog.py")

_HEAD = struct.Struct("<QQIBBB")  # A block's row starts with salt, checksum, time and 3 lengths.
_HEADS = np.dtype("<u8,<u8,<u4,u1,u1,u1")  # This is the same layout, for NumPy.
_TIME = slice(16, 20)
_EXTENT = struct.Struct("<QI")
_PURGE = struct.Struct("<QQ")  # A purge is stored as its scope and its time.
_FORGOTTEN = 0  # This scope carries the time of the latest purge that was dropped from the list.

Error = lmdb.Error
Damaged = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)


def with_checksum(data: bytes) -> bytes:
    """Puts a checksum in front of the data."""
    return xxh3_64_digest(data) + data


def checked(stored: bytes) -> bytes:
    """Takes the checksum off again. Raises ValueError on damage."""
    if with_checksum(stored[8:]) != stored:
        raise ValueError("wrong checksum")
    return stored[8:]


class NamespaceRow(NamedTuple):
    """A namespace as a catalog stores it. The rows of its blocks refer to it by its salt."""

    salt: int
    id: NamespaceId
    model: str
    key_scheme: str
    born: int
    generation: Generation | None

    def encode(self, keyring: Keyring | None = None) -> bytes:
        text = json.dumps([*self.id, *self[2:]], ensure_ascii=False).encode()
        if keyring and keyring.current:
            text = keyring.wrap(_key(self.salt), text)
        return with_checksum(text)

    @classmethod
    def decode(cls, salt: int, value: bytes, keyring: Keyring | None = None) -> Self:
        """Raises ValueError on damage, and what `Keyring.unwrap` raises."""
        match json.loads((keyring or Keyring()).unwrap(_key(salt), checked(value))):
            case [str(tenant), str(name), int(size), str(model), str(scheme), int(born), pair]:
                match pair:
                    case None | [int(), int()] if 0 < size <= wire.MAX_BLOCK_BYTES:
                        id = NamespaceId(tenant, name, size)
                        return cls(salt, id, model, scheme, born, pair and Generation(*pair))
        raise ValueError("not a namespace row")


class BlockRow(NamedTuple):
    """A block as a catalog stores it: where it lies, whose it is, and how to check its bytes."""

    place: int
    salt: int  # This is the salt of its namespace.
    checksum: Any  # This is one of the codec's checks. Without keys, it is a number.
    written: int  # This is in seconds since the Unix epoch. `touch` moves it to a later use.
    key: bytes
    parent: bytes
    owner: str
    split: list[Extent]  # This is empty if the block lies in one extent.

    def encode(self) -> bytes:
        owner = self.owner.encode()
        lengths = len(self.key), len(self.parent), len(owner)
        head = _HEAD.pack(self.salt, self.checksum, self.written, *lengths)
        split = [_EXTENT.pack(*extent) for extent in self.split]
        return b"".join((head, self.key, self.parent, owner, *split))


class BlockRows:
    """Many block rows, decoded into columns. Decoding each alone would double a restart's time.

    Rows have no checksum of their own. A block's checksum also covers its identity, so a wrong row
    is caught when the block is read. The methods take the numbers of rows that are `valid`.
    """

    def __init__(self, places: NDArray[np.int64], values: Sequence[bytes | memoryview]) -> None:
        self.places = places
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        self._bytes = b"".join((*values, bytes(_HEAD.size)))
        self._end = np.cumsum(lengths)
        windows = sliding_window_view(np.frombuffer(self._bytes, np.uint8), _HEAD.size)
        heads = windows[self._end - lengths].view(_HEADS)[:, 0]
        self.salts, self.checksums, self.written, key, parent, owner = (
            heads[name] for name in _HEADS.names or ()
        )
        self._key = self._end - lengths + _HEAD.size  # These four say where each part starts.
        self._parent = self._key + key
        self._owner = self._parent + parent
        self._split = self._owner + owner
        self.valid: Mask = _is_key(key) & (_is_key(parent) | (parent == 0))
        self.valid &= (self._split <= self._end) & ((self._end - self._split) % _EXTENT.size == 0)

    def keys(self, rows: NDArray[np.int64]) -> list[bytes]:
        return self._cut(self._key[rows], self._parent[rows])

    def parents(self, rows: NDArray[np.int64]) -> list[bytes]:
        return self._cut(self._parent[rows], self._owner[rows])

    def owners(self, rows: NDArray[np.int64]) -> dict[str, list[int]]:
        """Maps each owner to the positions in `rows` of its blocks."""
        positions: dict[bytes, list[int]] = {}
        for at, owner in enumerate(self._cut(self._owner[rows], self._split[rows])):
            positions.setdefault(owner, []).append(at)
        owners = {}
        for owner, own in positions.items():
            with suppress(UnicodeDecodeError):
                owners[owner.decode()] = own
        return owners

    def splits(self, rows: NDArray[np.int64]) -> dict[int, list[Extent]]:
        """Maps the place of each block that lies in several extents to those extents."""
        rows = rows[self._split[rows] < self._end[rows]]
        parts = self._cut(self._split[rows], self._end[rows])
        return {
            place: list(_EXTENT.iter_unpack(part))
            for place, part in zip(self.places[rows].tolist(), parts)
        }

    def _cut(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[bytes]:
        data = self._bytes
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]


def _is_key(lengths: NDArray[np.uint8]) -> Mask:
    return (lengths >= wire.MIN_KEY_BYTES) & (lengths <= wire.MAX_KEY_BYTES)


class Catalog:
    """One drive's LMDB file, with a table of namespaces and a table of blocks.

    `budget` is how many bytes of the drive's size are set aside for the file.
    """

    def __init__(self, path: Path, budget: int, keyring: Keyring) -> None:
        self.path = path
        self.length = 0  # The file's size after the last change.
        self.is_new = False  # This is set when it starts empty. The disk tier clears it.
        self.failures = 0  # This counts the changes that failed since blocks were last added.
        # A commit copies each page that it touches, and the file never shrinks.
        self.rows_per_commit = min(8192, max(4, budget >> 16))
        self._budget, self._keyring = budget, keyring
        self._environment: lmdb.Environment | None = None

    def open(self) -> None:
        self.close()
        if self.path.exists() and self.path.stat().st_size:
            self._verify()
        else:
            self.is_new, self.failures = True, 0
        self._map()

    def namespaces(self) -> list[NamespaceRow]:
        """Leaves out damaged rows. Raises UnknownKey, since such a row may be sound."""
        return [row for row in self._all_namespaces().values() if row]

    def remove_unreadable(self) -> None:
        """Removes the namespaces' rows that are damaged, or in clear text that is refused."""
        if keys := [key for key, row in self._all_namespaces().items() if not row]:
            with self._change() as transaction:
                for key in keys:
                    transaction.delete(key, db=self._namespaces)

    def blocks(
        self, decode: Callable[[NDArray[np.int64], Sequence[bytes]], BlockRows]
    ) -> Iterator[BlockRows]:
        """Yields all block rows in batches, in order of place."""
        with self._begin() as transaction:
            keys = transaction.cursor(self._blocks).iternext(values=False)
            values = transaction.cursor(self._blocks).iternext(keys=False)
            while chunk := list(islice(keys, _READ_ROWS)):
                if set(map(len, chunk)) != {8} or int.from_bytes(chunk[-1]) >> PLACE_BITS:
                    raise lmdb.CorruptedError("a row has no place")
                places = np.frombuffer(b"".join(chunk), ">u8").astype(np.int64)
                yield decode(places, list(map(bytes, islice(values, len(chunk)))))

    def add(self, namespaces: Sequence[NamespaceRow], blocks: dict[int, bytes]) -> None:
        """`blocks` has the encoded row of each place."""
        rows = [(_key(place), row) for place, row in blocks.items()]
        with self._change() as transaction:
            for row in namespaces:
                transaction.put(_key(row.salt), row.encode(self._keyring), db=self._namespaces)
            transaction.cursor(self._blocks).putmulti(rows)
        self.failures = 0

    def remove_namespaces(self, salts: Sequence[int]) -> None:
        """Recovery then ignores these namespaces' blocks, even if their rows are still here."""
        self._remove(self._namespaces, salts)

    def remove_blocks(self, places: Sequence[int]) -> None:
        self._remove(self._blocks, places)

    def touch(self, uses: Sequence[tuple[int, int]]) -> None:
        """Sets the time in the rows at these places."""
        for start in range(0, len(uses), self.rows_per_commit):
            with self._change() as transaction:
                for place, time in uses[start : start + self.rows_per_commit]:
                    if row := transaction.get(_key(place), db=self._blocks):
                        row = b"".join(
                            (row[: _TIME.start], time.to_bytes(4, "little"), row[_TIME.stop :])
                        )
                        transaction.put(_key(place), row, db=self._blocks)

    def fit_budget(self) -> None:
        """Compacts a file that has outgrown its budget, because disk.size was once larger."""
        if self.length > self._budget:
            self.compact()

    def compact(self) -> None:
        """Replaces the file with one that has only the live rows."""
        environment = self._whole()
        try:
            with replacing(self.path) as file:
                environment.copyfd(file.fileno(), compact=True)
        finally:  # The file may have been replaced, even if a later step failed.
            self.close()
            self.path.with_suffix(".new").unlink(missing_ok=True)
            self._map()

    def close(self) -> None:
        if self._environment:
            self._environment.close()
            self._environment = None

    def _all_namespaces(self) -> dict[bytes, NamespaceRow | None]:
        with self._begin() as transaction:
            stored = {bytes(key): bytes(row) for key, row in transaction.cursor(self._namespaces)}
        rows: dict[bytes, NamespaceRow | None] = dict.fromkeys(stored)
        for key, value in stored.items():
            try:
                rows[key] = NamespaceRow.decode(int.from_bytes(key), value, self._keyring)
            except UnknownKey:
                raise
            except (ValueError, OverflowError):
                pass
        return rows

    def _verify(self) -> None:
        command = [sys.executable, "-P", str(_VERIFIER), str(self.path)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise OSError(f"its catalog could not be checked: {cause}")
        if problem := result.stdout.strip():
            raise lmdb.CorruptedError(problem)

    def _map(self) -> None:
        # LMDB needs no lock: the folder's keeps other processes out, and threads here take turns.
        path = str(self.path)
        self._environment = lmdb.open(
            path, _MAP_BYTES, subdir=False, lock=False, max_dbs=2, mode=0o600, lib_version=0
        )
        self._namespaces = self._environment.open_db(b"namespaces")
        self._blocks = self._environment.open_db(b"blocks")
        self.length = os.stat(self.path).st_size
        sync_folder(self.path.parent)

    def _whole(self) -> lmdb.Environment:
        """LMDB would crash on a file that was cut short."""
        if not self._environment or os.stat(self.path).st_size < self.length:
            raise lmdb.CorruptedError(f"{self.path} was cut short")
        return self._environment

    def _begin(self, write: bool = False) -> lmdb.Transaction:
        return self._whole().begin(write=write)

    @contextmanager
    def _change(self) -> Iterator[lmdb.Transaction]:
        try:
            with self._begin(write=True) as transaction:
                yield transaction
        except (lmdb.Error, FileNotFoundError) as error:
            self.failures += not isinstance(error, lmdb.DiskError)  # That means a full drive.
            raise
        self.length = os.stat(self.path).st_size

    def _remove(self, table: "lmdb._Database", numbers: Sequence[int]) -> None:
        for start in range(0, len(numbers), self.rows_per_commit):
            with self._change() as transaction:
                for number in numbers[start : start + self.rows_per_commit]:
                    transaction.delete(_key(number), db=table)


def _key(number: int) -> bytes:
    return number.to_bytes(8)


class PurgeTimes:
    """The latest purges. Each drive keeps a copy, so one that was away can learn what it missed."""

    def __init__(self, entries: Iterable[tuple[int, int]] = ()) -> None:
        """An entry is a scope, which is the hash of a tenant or a namespace, and a time."""
        self.latest = 0
        self._times: dict[int, int] = {}  # This maps scopes to times, oldest first.
        self._forgotten = 0
        for scope, time in sorted(entries, key=lambda entry: entry[1]):
            self._note(scope, time)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """A damaged copy is read as having no purges."""
        try:
            return cls(_PURGE.iter_unpack(checked(data)))
        except (ValueError, struct.error):
            return cls()

    def encode(self) -> bytes:
        return with_checksum(b"".join(_PURGE.pack(*entry) for entry in self.entries()))

    def entries(self) -> list[tuple[int, int]]:
        return [(_FORGOTTEN, self._forgotten), *self._times.items()]

    def add(self, purged: str | NamespaceId) -> None:
        self._note(_scope(purged), max(microseconds(), self.latest + 1))

    def missed(self, copy: "PurgeTimes", id: NamespaceId) -> bool:
        """Whether the namespace was purged, or may have been, and `copy` lacks that purge."""
        return self._forgotten > copy.latest or any(
            self._times.get(scope, 0) > copy._times.get(scope, copy._forgotten)
            for scope in (_scope(id.tenant), _scope(id))
        )

    def _note(self, scope: int, time: int) -> None:
        self.latest = time
        if scope == _FORGOTTEN:
            self._forgotten = time
            return
        self._times.pop(scope, None)
        self._times[scope] = time
        if len(self._times) > MAX_PURGES:
            self._forgotten = max(self._forgotten, self._times.pop(next(iter(self._times))))


def _scope(purged: str | NamespaceId) -> int:
    return xxh3_64_intdigest(json.dumps(purged).encode()) | 1
