"""The durable part of the index, in LMDB. Every method blocks, and every change is synced.

Blocks are keyed by their place on the drive. Rows that are written together are then neighbours,
which hash keys would scatter over the whole file.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import lmdb
import numpy as np

from tierd.runtime.files import replacing, sync_folder
from tierd.tiers.disk.files import PLACE_BITS
from tierd.tiers.disk.records import BlockRow, BlockRows, NamespaceRow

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
