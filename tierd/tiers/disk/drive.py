"""Moves checksummed blocks between the arena and one folder. Every method blocks."""

import logging
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tierd.blocks import Extent, Mask
from tierd.tiers.checksum import checksum
from tierd.tiers.disk import catalog, folder
from tierd.tiers.disk.files import DataFiles
from tierd.tiers.disk.records import BlockRow, NamespaceRow
from tierd.tiers.places import Places

log = logging.getLogger(__name__)

DiskError = (OSError, catalog.Error)


class Drive:
    def __init__(self, path: Path, size: int, max_blocks: int, arena: memoryview) -> None:
        self.path = path
        self.capacity = folder.data_bytes(size, max_blocks)
        self._arena = arena
        self._budget = size - self.capacity
        self._lock = folder.claim(path)
        self.files = DataFiles(path, self.capacity)
        try:
            self.catalog = catalog.Catalog(path, self._budget)
        except catalog.Damaged as error:
            self.replace_catalog(error)

    def replace_catalog(self, error: Exception) -> None:
        """A damaged catalog costs the cache, not the daemon."""
        damaged = self.path / catalog.FILE_NAME
        kept = damaged.replace(damaged.with_suffix(".damaged"))
        log.warning("the disk tier starts empty: %s. The catalog is kept as %s", error, kept)
        self.catalog = catalog.Catalog(self.path, self._budget)

    def write(
        self, seed: int, keys: Sequence[bytes], source: Places, target: Places
    ) -> NDArray[np.uint64]:
        """Returns the blocks' checksums. They are safe after `commit`."""
        self.files.write(target.extents(), self._arena, source.extents())
        return self.checksums(seed, keys, source)

    def commit(self, namespaces: Sequence[NamespaceRow], blocks: Sequence[BlockRow]) -> None:
        """Makes written blocks durable."""
        self.files.sync()
        self.catalog.add(namespaces, blocks)

    def probe(self, free: Sequence[Extent]) -> None:
        """Raises unless free space can be written and synced."""
        zeros = memoryview(mmap.mmap(-1, 1 << 20))
        size = sum(length for _, length in free)
        self.files.write(free, zeros, [(0, len(zeros))] * -(-size // len(zeros)))
        self.files.sync()

    def read(self, source: Places, target: Places) -> Mask:
        """Says which blocks could be read. Their bytes are not checked yet."""
        try:
            self.files.read(source.extents(), self._arena, target.extents())
        except OSError:
            if len(source) == 1:
                return np.zeros(1, bool)
            ones = [
                slice(at, at + 1) for at in range(len(source))
            ]  # spare the bad one's neighbours
            return np.concatenate([self.read(source[one], target[one]) for one in ones])
        return np.ones(len(source), bool)

    def checksums(self, seed: int, keys: Sequence[bytes], places: Places) -> NDArray[np.uint64]:
        """Of blocks in the arena."""
        sums = [checksum(seed, key, self._arena, block) for key, block in zip(keys, places.each())]
        return np.array(sums, np.uint64)
