"""The durable part of the index, in LMDB. Every method blocks, and every change is synced.

Blocks are keyed by their place on disk. Rows that are written together are then neighbours,
which hash keys would scatter over the whole file.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import lmdb

from tierd.tiers.disk import inspect_catalog
from tierd.tiers.disk.records import BlockRow, NamespaceRow

Error = lmdb.Error
Damaged = inspect_catalog.DAMAGE
FILE_NAME = "catalog.mdb"
_DAMAGED_ENDS = (inspect_catalog.DAMAGED, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGSEGV)
_MAP_BYTES = 1 << 40  # the map cannot grow, and a huge one costs nothing


class Catalog:
    def __init__(self, folder: Path, budget: int) -> None:
        self._path = folder / FILE_NAME
        self._budget = budget
        # A commit copies each page that it touches, and the file never shrinks.
        self.rows_per_commit = min(8192, max(4, budget >> 16))
        self._inspect()
        self._open()

    def namespaces(self) -> Iterator[NamespaceRow]:
        for salt, value in self._rows(self._namespaces):
            with suppress(ValueError):
                yield NamespaceRow.decode(salt, value)

    def blocks(self) -> Iterator[BlockRow | int]:
        """Rows in order of place. Of a damaged row, only the place."""
        for place, value in self._rows(self._blocks):
            try:
                yield BlockRow.decode(place, value)
            except ValueError:
                yield place

    def add(self, namespaces: Sequence[NamespaceRow], blocks: Sequence[BlockRow]) -> None:
        with self._environment.begin(write=True) as transaction:
            for row in namespaces:
                transaction.put(_key(row.salt), row.encode(), db=self._namespaces)
            rows = [(_key(block.place), block.encode()) for block in blocks]
            transaction.cursor(self._blocks).putmulti(rows)

    def remove_namespaces(self, salts: Sequence[int]) -> None:
        """Their blocks are gone from here on, whether or not their rows are."""
        self._remove(self._namespaces, salts)

    def remove_blocks(self, places: Sequence[int]) -> None:
        self._remove(self._blocks, places)

    def fit_budget(self) -> None:
        """Rewrites a file that grew under a larger disk.size."""
        if self._path.stat().st_size > self._budget:
            smaller = self._path.with_suffix(".new")
            with open(os.open(smaller, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                self._environment.copyfd(file.fileno(), compact=True)
                os.fsync(file.fileno())
            self.close()
            smaller.replace(self._path)
            self._open()

    def close(self) -> None:
        self._environment.close()

    def _open(self) -> None:
        # The folder's lock keeps other processes out, and one thread at a time comes here.
        self._environment = lmdb.open(
            str(self._path),
            _MAP_BYTES,
            subdir=False,
            lock=False,
            max_dbs=2,
            mode=0o600,
            lib_version=0,
        )
        self._namespaces = self._environment.open_db(b"namespaces")
        self._blocks = self._environment.open_db(b"blocks")

    def _inspect(self) -> None:
        if self._path.exists():
            command = [sys.executable, "-P", inspect_catalog.__file__, str(self._path)]
            if subprocess.run(command, capture_output=True).returncode in _DAMAGED_ENDS:
                raise lmdb.CorruptedError(f"{self._path} is damaged")

    def _rows(self, table: "lmdb._Database") -> Iterator[tuple[int, bytes]]:
        with self._environment.begin(table) as transaction:
            for key, value in transaction.cursor():
                yield int.from_bytes(key), bytes(value)

    def _remove(self, table: "lmdb._Database", numbers: Sequence[int]) -> None:
        for start in range(0, len(numbers), self.rows_per_commit):
            with self._environment.begin(table, write=True) as transaction:
                for number in numbers[start : start + self.rows_per_commit]:
                    transaction.delete(_key(number))


def _key(number: int) -> bytes:
    return number.to_bytes(8)
