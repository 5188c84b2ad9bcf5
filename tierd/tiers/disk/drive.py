"""One drive's folder, with its blocks and its catalog. Every method blocks."""

import errno
import logging
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tierd.core.blocks import PAGE, Extent, Mask, Places
from tierd.runtime.files import replacing
from tierd.tiers.disk import catalog, folder
from tierd.tiers.disk.files import DataFiles
from tierd.tiers.disk.purges import Purges
from tierd.tiers.disk.records import BlockRow, NamespaceRow

log = logging.getLogger(__name__)

DiskError = (OSError, catalog.Error)
_MAX_CATALOG_FAILURES = 3
_MAX_READ_ERRORS = 8


class Gone(OSError):
    """The folder is no longer the one that was opened."""


class Drive:
    def __init__(
        self, path: Path, size: int, max_blocks: int, claimed: dict[tuple[int, int], Path]
    ) -> None:
        self.path = path
        self.capacity = folder.data_bytes(size, max_blocks)
        self._lock = folder.claim(path, claimed)
        self.files = DataFiles(path, self.capacity)
        self.catalog = catalog.Catalog(path / catalog.FILE_NAME, size - self.capacity)
        self.catalog_bytes = self.catalog.path.stat().st_size if self.catalog.path.exists() else 0
        self.oversized = self.files.oversized() or self.catalog_bytes > size - self.capacity
        self._purges = path / "purges"
        self.purges = Purges.decode(self._purges.read_bytes() if self._purges.exists() else b"")
        self._read_errors = 0  # in a row

    def open_catalog(self) -> list[NamespaceRow]:
        try:
            self.catalog.open()
            return self.catalog.namespaces()
        except catalog.Damaged as error:
            self.replace_catalog(error)
            return []

    def mend_catalog(self) -> None:
        """After changes have failed. It may end up empty."""
        if self.catalog.failures < _MAX_CATALOG_FAILURES or not self.catalog.path.exists():
            self.open_catalog()  # LMDB refuses everything after some failures
        else:
            folder.mark(self.path)  # if this fails too, the catalog is not to blame
            self.replace_catalog("it fails every commit")

    def replace_catalog(self, cause: object) -> None:
        """A damaged catalog costs the drive's blocks, not the daemon."""
        self.catalog.close()
        kept = self.catalog.path.replace(self.catalog.path.with_suffix(".damaged"))
        log.warning("%s starts empty: %s. Its catalog is kept as %s", self.path, cause, kept)
        self.catalog.open()

    def write(self, memory: memoryview, source: Places, target: Places) -> None:
        self.files.write(target.extents(), memory, source.extents())

    def commit(self, namespaces: Sequence[NamespaceRow], blocks: Sequence[BlockRow]) -> None:
        """Makes written blocks durable."""
        self.files.sync()
        self.check_folder()
        self.catalog.add(namespaces, blocks)

    def record(self, name: str, content: bytes) -> None:
        """Replaces a small file in the folder, durably."""
        self.check_folder()
        with replacing(self.path / name) as file:
            file.write(content)

    def record_purges(self, encoded: bytes) -> None:
        self.record(self._purges.name, encoded)

    def read(self, memory: memoryview, source: Places, target: Places) -> Mask:
        """Says which blocks could be read. Their bytes are not checked yet."""
        try:
            self.files.read(source.extents(), memory, target.extents())
        except OSError as error:
            if len(source) == 1:
                self._read_errors += error.errno != errno.ENODATA
                return np.zeros(1, bool)
            ones = [slice(at, at + 1) for at in range(len(source))]  # spare a bad one's neighbours
            return np.concatenate([self.read(memory, source[one], target[one]) for one in ones])
        self._read_errors = 0
        return np.ones(len(source), bool)

    def check_folder(self) -> None:
        """Open files outlive their names, and would take writes that no restart finds."""
        if not self.files.in_place():
            raise Gone("its files were removed or replaced")

    def check(self) -> None:
        """Also raises if reads keep failing, and not only those of a few bad blocks."""
        self.check_folder()
        if self._read_errors >= _MAX_READ_ERRORS and self.files.lengths()[0] >= PAGE:
            self.files.read([(0, PAGE)], memoryview(mmap.mmap(-1, PAGE)), [(0, PAGE)])
            self._read_errors = 0

    def check_writes(self, free: Sequence[Extent]) -> None:
        """Raises unless free space can be written and synced."""
        zeros = memoryview(mmap.mmap(-1, 1 << 20))
        size = sum(length for _, length in free)
        self.files.write(free, zeros, [(0, len(zeros))] * -(-size // len(zeros)))
        self.files.sync()

    def trim(self) -> None:
        """Gives back what a larger disk.size has left."""
        self.files.trim()
        self.catalog.fit_budget()

    def close(self) -> None:
        self.catalog.close()
        self.files.close()
        os.close(self._lock)
