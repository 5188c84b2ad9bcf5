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
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import lmdb
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tierd.core.blocks import Extent, Generation, Mask, NamespaceId, microseconds
from tierd.runtime.files import replacing, sync_folder
from tierd.v1 import wire

# A place on a drive is one integer: a file's number above an offset in that file.
OFFSET_BITS = 40  # This is wider than a file, so that no extent spans two.
PLACE_BITS = 53  # This is wider than a drive.
_HEAD = struct.Struct("<QQIBBB")
_HEADS = np.dtype("<u8,<u8,<u4,u1,u1,u1")
_EXTENT = struct.Struct("<QI")
Error = lmdb.Error
Damaged = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)
FILE_NAME = "catalog.mdb"
_MAP_BYTES = 1 << 40  # the map cannot grow, and a huge one costs nothing
_READ_ROWS = 16_384
_VERIFIER = Path(__file__).with_name("verify_catalog.py")
MAX_PURGES = 4096
_ENTRY = struct.Struct("<QQ")
_FORGOTTEN = 0  # the scope whose time is that of the latest purge that no longer fits


def seal(data: bytes) -> bytes:
    return xxh3_64_digest(data) + data


def unseal(sealed: bytes) -> bytes:
    """Raises ValueError on damage."""
    if seal(sealed[8:]) != sealed:
        raise ValueError("wrong checksum")
    return sealed[8:]


class NamespaceRow(NamedTuple):
    salt: int
    id: NamespaceId
    model: str
    key_scheme: str
    born: int
    generation: Generation | None

    def encode(self) -> bytes:
        return seal(json.dumps([*self.id, *self[2:]], ensure_ascii=False).encode())

    @classmethod
    def decode(cls, salt: int, value: bytes) -> Self:
        """Raises ValueError on damage."""
        match json.loads(unseal(value)):
            case [
                str(tenant),
                str(name),
                int(size),
                str(model),
                str(scheme),
                int(born),
                (None | [int(), int()]) as pair,
            ]:
                if 0 < size <= wire.MAX_BLOCK_BYTES:
                    id, generation = (
                        NamespaceId(tenant, name, size),
                        Generation(*pair) if pair else None,
                    )
                    return cls(salt, id, model, scheme, born, generation)
        raise ValueError("not a namespace row")


class BlockRow(NamedTuple):
    place: int
    salt: int  # of its namespace
    checksum: int
    written: int  # seconds since the Unix epoch
    key: bytes
    parent: bytes
    owner: str
    split: list[Extent]  # empty if the block is in one piece

    def encode(self) -> bytes:
        owner = self.owner.encode()
        lengths = len(self.key), len(self.parent), len(owner)
        head = _HEAD.pack(self.salt, self.checksum, self.written, *lengths)
        split = [_EXTENT.pack(*extent) for extent in self.split]
        return b"".join((head, self.key, self.parent, owner, *split))


class BlockRows:
    """Many rows, decoded into columns: a row at a time would double the time of a restart.

    They have no checksum of their own. One that lies fails its block's, which covers the identity.
    """

    def __init__(self, places: NDArray[np.int64], values: Sequence[bytes | memoryview]) -> None:
        self.places = places
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        self._bytes = b"".join((*values, bytes(_HEAD.size)))
        self._end = np.cumsum(lengths)
        windows = np.lib.stride_tricks.sliding_window_view(
            np.frombuffer(self._bytes, np.uint8), _HEAD.size
        )
        heads = windows[self._end - lengths].view(_HEADS)[:, 0]
        self.salts, self.checksums, self.written, key, parent, owner = (
            heads[name] for name in _HEADS.names or ()
        )
        self._key = self._end - lengths + _HEAD.size  # where each part starts
        self._parent = self._key + key
        self._owner = self._parent + parent
        self._split = self._owner + owner
        self.sound: Mask = _is_key(key) & (_is_key(parent) | (parent == 0))
        self.sound &= (self._split <= self._end) & ((self._end - self._split) % _EXTENT.size == 0)

    def keys(self, rows: NDArray[np.int64]) -> list[bytes]:
        """This and the rest take the numbers of sound rows."""
        return self._cut(self._key[rows], self._parent[rows])

    def parents(self, rows: NDArray[np.int64]) -> list[bytes]:
        return self._cut(self._parent[rows], self._owner[rows])

    def owners(self, rows: NDArray[np.int64]) -> dict[str, list[int]]:
        """Each one's positions in `rows`."""
        positions: dict[bytes, list[int]] = {}
        for at, owner in enumerate(self._cut(self._owner[rows], self._split[rows])):
            positions.setdefault(owner, []).append(at)
        owners = {}
        for owner, own in positions.items():
            with suppress(UnicodeDecodeError):
                owners[owner.decode()] = own
        return owners

    def splits(self, rows: NDArray[np.int64]) -> dict[int, list[Extent]]:
        """By place."""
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
    def __init__(self, path: Path, budget: int) -> None:
        self.path = path
        self.is_new = False  # set when it starts empty, for its owner to act on and clear
        self.failures = 0  # of changes, since one last added blocks
        # A commit copies each page that it touches, and the file never shrinks.
        self.rows_per_commit = min(8192, max(4, budget >> 16))
        self._budget = budget
        self._environment: lmdb.Environment | None = None

    def open(self) -> None:
        self.close()
        if self.path.exists() and self.path.stat().st_size:
            self._verify()
        else:
            self.is_new, self.failures = True, 0
        self._map()

    def namespaces(self) -> list[NamespaceRow]:
        rows = []
        with self._begin() as transaction:
            for key, value in transaction.cursor(self._namespaces):
                with suppress(ValueError):
                    rows.append(NamespaceRow.decode(int.from_bytes(key), bytes(value)))
        return rows

    def blocks(self) -> Iterator[BlockRows]:
        """In order of place."""
        with self._begin() as transaction:
            keys = transaction.cursor(self._blocks).iternext(values=False)
            values = transaction.cursor(self._blocks).iternext(keys=False)
            while chunk := list(islice(keys, _READ_ROWS)):
                if set(map(len, chunk)) != {8} or int.from_bytes(chunk[-1]) >> PLACE_BITS:
                    raise lmdb.CorruptedError("a row has no place")
                places = np.frombuffer(b"".join(chunk), ">u8").astype(np.int64)
                yield BlockRows(places, list(islice(values, len(chunk))))

    def add(self, namespaces: Sequence[NamespaceRow], blocks: Sequence[BlockRow]) -> None:
        rows = [(_key(block.place), block.encode()) for block in blocks]
        with self._change() as transaction:
            for row in namespaces:
                transaction.put(_key(row.salt), row.encode(), db=self._namespaces)
            transaction.cursor(self._blocks).putmulti(rows)
        self.failures = 0

    def remove_namespaces(self, salts: Sequence[int]) -> None:
        """Their blocks are gone from here on, whether or not their rows are."""
        self._remove(self._namespaces, salts)

    def remove_blocks(self, places: Sequence[int]) -> None:
        self._remove(self._blocks, places)

    def fit_budget(self) -> None:
        """Rewrites a file that grew under a larger disk.size."""
        if self._environment and self._length > self._budget:
            with replacing(self.path) as file:
                self._environment.copyfd(file.fileno(), compact=True)
            self.close()
            self._map()

    def close(self) -> None:
        if self._environment:
            self._environment.close()
            self._environment = None

    def _verify(self) -> None:
        command = [sys.executable, "-P", str(_VERIFIER), str(self.path)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise OSError(f"its catalog could not be checked: {cause}")
        if problem := result.stdout.strip():
            raise lmdb.CorruptedError(problem)

    def _map(self) -> None:
        # The folder's lock keeps other processes out, and one thread at a time comes here.
        self._environment = lmdb.open(
            str(self.path),
            _MAP_BYTES,
            subdir=False,
            lock=False,
            max_dbs=2,
            mode=0o600,
            lib_version=0,
        )
        self._namespaces = self._environment.open_db(b"namespaces")
        self._blocks = self._environment.open_db(b"blocks")
        self._length = os.stat(self.path).st_size
        sync_folder(self.path.parent)

    def _begin(self, write: bool = False) -> lmdb.Transaction:
        if not self._environment or os.stat(self.path).st_size < self._length:
            raise lmdb.CorruptedError(f"{self.path} was cut short")
        return self._environment.begin(write=write)

    @contextmanager
    def _change(self) -> Iterator[lmdb.Transaction]:
        try:
            with self._begin(write=True) as transaction:
                yield transaction
        except (lmdb.Error, FileNotFoundError) as error:
            self.failures += not isinstance(error, lmdb.DiskError)  # which is a full drive
            raise
        self._length = os.stat(self.path).st_size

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
        self._times: dict[int, int] = {}  # oldest first
        self._forgotten = 0
        for scope, time in sorted(entries, key=lambda entry: entry[1]):
            self._note(scope, time)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """A damaged copy knows of no purge."""
        try:
            return cls(_ENTRY.iter_unpack(unseal(data)))
        except (ValueError, struct.error):
            return cls()

    def encode(self) -> bytes:
        return seal(b"".join(_ENTRY.pack(*entry) for entry in self.entries()))

    def entries(self) -> list[tuple[int, int]]:
        return [(_FORGOTTEN, self._forgotten), *self._times.items()]

    def add(self, purged: str | NamespaceId) -> None:
        self._note(_scope(purged), max(microseconds(), self.latest + 1))

    def missed(self, copy: "PurgeTimes", id: NamespaceId) -> bool:
        """Whether the namespace was purged, or may have been, without `copy` hearing of it."""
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
