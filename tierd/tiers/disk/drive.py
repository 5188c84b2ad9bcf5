"""One drive's folder: its lock, its format version, its data files and its catalog.

Everything here blocks, and runs on the drive's threads.
"""

import ctypes
import errno
import fcntl
import logging
import mmap
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tierd.core.blocks import (
    PAGE,
    Extent,
    Mask,
    NamespaceId,
    Places,
    checksum,
    namespace_seed,
    pair,
)
from tierd.core.errors import StartError
from tierd.runtime.files import identity, replacing, sync_folder
from tierd.runtime.keyring import CLEAR, Keyring, UnknownKey
from tierd.tiers.disk import catalog
from tierd.tiers.disk.catalog import OFFSET_BITS, BlockRow, BlockRows, NamespaceRow, PurgeTimes

log = logging.getLogger(__name__)

FORMAT = "tierd disk format 1"
ENCRYPTED_FORMAT = "tierd encrypted disk format 1"  # Its keys' ids and their checksum follow.
FILE_BYTES = 256 << 30
_RECORD_BYTES = 600  # A row takes this in LMDB, counting half-empty pages and a commit's copies.
_FIXED_BYTES = 256 << 10
_MAX_CATALOG_FAILURES = 3
_MAX_READ_ERRORS = 8
DiskError = (OSError, catalog.Error)
Extents = Iterable[Extent]
Checks = NDArray[Any]  # What a read needs to verify each block. The codec gives their type.
_STATE, _WIPED = "state", "wiped"
_PUNCH_HOLE = 3  # This is FALLOC_FL_PUNCH_HOLE, with FALLOC_FL_KEEP_SIZE.
_LIBC = ctypes.CDLL(None, use_errno=True)


class Unusable(StartError):
    """A wrong setting or a broken drive. It stops the daemon only if no other drive works."""


class Gone(OSError):
    """The drive's files were removed or replaced after it was opened."""


def data_bytes(size: int, max_blocks: int) -> int:
    """Returns the part of `size` for blocks. The rest holds the catalog, even if all are small."""
    rows = min(size * _RECORD_BYTES // (PAGE + _RECORD_BYTES), max_blocks * _RECORD_BYTES)
    return (size - rows - _FIXED_BYTES) // PAGE * PAGE


def check_parent(path: Path) -> None:
    if not path.parent.is_dir():
        raise Unusable(f"disk.path is {path}, but {path.parent} is not a folder: is it mounted?")


def _lock_folder(path: Path, claimed: dict[tuple[int, int], Path]) -> int:
    """Creates and locks the folder. Returns the lock's descriptor."""
    check_parent(path)
    if not path.is_dir():
        path.mkdir(mode=0o700, exist_ok=True)
        sync_folder(path.parent)
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    if (other := claimed.setdefault(identity(lock), path)) != path:
        raise StartError(f"disk.path lists one folder twice, as {other} and {path}: remove one")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        problem = f"disk.path {path} is locked by another tierd: give each its own"
        raise StartError(problem) from None
    return lock


def read_format(path: Path, keyring: Keyring) -> set[str]:
    """Returns the ids of the keys that the folder's blocks may have, or none if it is new.

    Raises StartError for another version, or for a key that the keyring lacks.
    """
    marker = path / "FORMAT"
    found = marker.read_text(errors="replace").strip() if marker.exists() else ""
    if found in ("", FORMAT):
        return {CLEAR} if found else set()
    ids = set(found.removeprefix(ENCRYPTED_FORMAT).split()[:-1])
    if found.split() != _format_of(ids).split():
        version = found.partition("\n")[0].strip()
        if version == ENCRYPTED_FORMAT:
            raise Unusable(f"{marker} is damaged. The blocks are left intact: remove that file")
        raise (
            StartError if re.fullmatch(r"tierd (encrypted )?disk format \d+", version) else Unusable
        )(
            f"disk.path {path} holds {found[:40]!r}, but this version reads {FORMAT!r}. "
            "It is left intact: run the tierd that wrote it, or choose another folder"
        )
    for id in sorted(ids - {CLEAR, *map(bytes.hex, keyring.keys)}):
        raise _lacks_key(path, id, keyring)
    return ids


def _format_of(ids: set[str]) -> str:
    """A drive with only clear text has the format that a daemon without encryption reads."""
    listed = " ".join(sorted(ids))
    checked = f"{listed}\n{xxh3_64_hexdigest(listed.encode())}"
    return f"{FORMAT}\n" if ids == {CLEAR} else f"{ENCRYPTED_FORMAT}\n{checked}\n"


def _lacks_key(path: Path, id: str, keyring: Keyring) -> StartError:
    given = ", ".join(map(bytes.hex, keyring.keys))
    return StartError(
        f"disk.path {path} is encrypted with the key whose id is {id}, but the daemon has "
        f"{f'only {given}' if given else 'no key'}. It is left intact: give that key in "
        "encryption.key_file or encryption.old_key_files, or empty the folder if the key is lost"
    )


def punch_hole(fd: int, offset: int, length: int) -> None:
    """Python has no call for this."""
    if _LIBC.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(length)):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


class DataFiles:
    """A drive's bytes: a few large files, which are read and written straight from the arena.

    The files grow as they are written, so starting needs no `fallocate`.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self.direct = True
        self.regions: list[Extent] = [
            (number << OFFSET_BITS, min(FILE_BYTES, capacity - start))
            for number, start in enumerate(range(0, capacity, FILE_BYTES))
        ]
        self._folder = folder
        self._written: set[int] = set()
        count = len(self.regions)
        while self._path(count).exists():  # A larger disk.size left these behind.
            count += 1
        self._fds = [self._open(number) for number in range(count)]

    def lengths(self) -> list[int]:
        return [os.fstat(fd).st_size for fd in self._fds]

    def in_place(self) -> bool:
        """Whether the files are still where a restart will look for them."""
        try:
            named = [os.stat(self._path(number)) for number in range(len(self._fds))]
            return all(map(os.path.samestat, named, map(os.fstat, self._fds)))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def read(self, places: Extents, memory: memoryview, extents: Extents) -> None:
        for place, start, length in pair(places, extents):
            number, offset = divmod(place, 1 << OFFSET_BITS)
            if os.preadv(self._fds[number], [memory[start : start + length]], offset) < length:
                raise OSError(errno.ENODATA, "the file ends early")
            if not self.direct:
                os.posix_fadvise(self._fds[number], offset, length, os.POSIX_FADV_DONTNEED)

    def write(self, places: Extents, memory: memoryview, extents: Extents) -> None:
        for place, start, length in pair(places, extents):
            number, offset = divmod(place, 1 << OFFSET_BITS)
            self._written.add(number)
            rest = memory[start : start + length]
            while rest:
                if not (written := os.pwritev(self._fds[number], [rest], offset)):
                    raise OSError(errno.EIO, "the disk took no bytes")
                rest, offset = rest[written:], offset + written

    def write_zeros(self, places: Sequence[Extent]) -> None:
        zeros = memoryview(mmap.mmap(-1, 1 << 20))
        size = sum(length for _, length in places)
        self.write(places, zeros, [(0, len(zeros))] * -(-size // len(zeros)))

    def wipe(self, places: Extents) -> None:
        """Gives the space back to the file system or, if that has no way to take it, zeroes it."""
        for place, length in places:
            number, offset = divmod(place, 1 << OFFSET_BITS)
            self._written.add(number)
            try:
                punch_hole(self._fds[number], offset, length)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
                self._zero(place, length)

    def written_regions(self) -> list[Extent]:
        """The part of each region that its file has grown to."""
        sizes = (-(-length // PAGE) * PAGE for length in self.lengths())
        return [(start, min(most, size)) for (start, most), size in zip(self.regions, sizes)]

    def sync(self) -> None:
        """Syncs every file that has been written since the last sync."""
        while self._written:
            number = self._written.pop()
            os.fdatasync(self._fds[number])
            if not self.direct:
                os.posix_fadvise(self._fds[number], 0, 0, os.POSIX_FADV_DONTNEED)

    def oversized(self) -> bool:
        allowed = [length for _, length in self.regions]
        return len(self._fds) > len(allowed) or any(map(int.__gt__, self.lengths(), allowed))

    def trim(self) -> None:
        """Shortens or removes the files that reach outside `regions`."""
        while len(self._fds) > len(self.regions):
            os.close(self._fds.pop())
            self._path(len(self._fds)).unlink()
        for fd, length, (_, allowed) in zip(self._fds, self.lengths(), self.regions):
            if length > allowed:
                os.ftruncate(fd, allowed)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _zero(self, start: int, length: int) -> None:
        """Skips what is zero already, so that frequent purges do not wear the drive."""
        buffer = memoryview(mmap.mmap(-1, 1 << 20))
        for place in range(start, start + length, len(buffer)):
            number, offset = divmod(place, 1 << OFFSET_BITS)
            part = buffer[: start + length - place]
            with suppress(OSError):
                if not np.frombuffer(
                    part[: os.preadv(self._fds[number], [part], offset)], np.uint8
                ).any():
                    continue
            self.write_zeros([(place, len(part))])

    def _path(self, number: int) -> Path:
        return self._folder / f"blocks-{number:04}"

    def _open(self, number: int) -> int:
        flags = os.O_RDWR | os.O_CREAT
        try:
            return os.open(self._path(number), flags | os.O_DIRECT, 0o600)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        self.direct = False
        fd = os.open(self._path(number), flags, 0o600)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # Read-ahead would leave cached pages.
        return fd


class Blocks(NamedTuple):
    """Some blocks of one namespace, and where their bytes are in memory."""

    id: NamespaceId
    salt: int
    keys: list[bytes]
    memory: memoryview
    places: Places

    def only(self, chosen: Mask | slice) -> "Blocks":
        keys = self.keys[chosen] if isinstance(chosen, slice) else [*compress(self.keys, chosen)]
        return self._replace(keys=keys, places=self.places[chosen])


class Codec:
    """How blocks and their rows are stored. This one is for a daemon without keys.

    `encrypted.py` has the other. A check covers its block's identity, so a wrong row is a miss.
    """

    dtype: np.dtype[Any] = np.dtype(np.uint64)  # The type of its checks.
    verifies_as_it_reads = False  # If not, what `read` has read must then pass `verify`.

    def __init__(self, keyring: Keyring) -> None:
        self.keyring = keyring

    def is_old(self, checks: Checks) -> Mask:
        """Which blocks `write` would now store under another key."""
        return np.zeros(len(checks), bool)

    def write(self, files: DataFiles, blocks: Blocks, target: Places) -> Checks:
        files.write(target.extents(), blocks.memory, blocks.places.extents())
        return _checksums(blocks)

    def read(self, files: DataFiles, blocks: Blocks, checks: Checks, source: Places) -> Mask:
        """Says which blocks it has found no fault with. Raises OSError."""
        files.read(source.extents(), blocks.memory, blocks.places.extents())
        return np.ones(len(source), bool)

    def verify(self, blocks: Blocks, checks: Checks) -> Mask:
        intact: Mask = _checksums(blocks) == checks
        return intact

    def encode(self, row: BlockRow) -> bytes:
        return row.encode()

    def decode(self, places: NDArray[np.int64], values: Sequence[bytes]) -> BlockRows:
        return BlockRows(places, values)


def _checksums(blocks: Blocks) -> Checks:
    seed, each = namespace_seed(blocks.id, blocks.salt), zip(blocks.keys, blocks.places.each())
    return np.array([checksum(seed, key, blocks.memory, block) for key, block in each], np.uint64)


class Drive:
    """One open drive. It stays locked against other daemons until `close`."""

    def __init__(
        self,
        path: Path,
        size: int,
        max_blocks: int,
        codec: Codec,
        claimed: dict[tuple[int, int], Path],
    ) -> None:
        self.path, self.codec, self._keyring = path, codec, codec.keyring
        self.capacity = data_bytes(size, max_blocks)
        self._lock = _lock_folder(path, claimed)
        self._key_ids = read_format(path, self._keyring)
        if not (self._key_ids or (path / catalog.FILE_NAME).exists()):
            self._write_format({CLEAR})
        self.files = DataFiles(path, self.capacity)
        self.catalog = catalog.Catalog(
            path / catalog.FILE_NAME, size - self.capacity, self._keyring
        )
        self.catalog_bytes = self.catalog.path.stat().st_size if self.catalog.path.exists() else 0
        self.oversized = self.files.oversized() or self.catalog_bytes > size - self.capacity
        self._purges = path / "purges"
        self.purges = PurgeTimes.decode(self._purges.read_bytes() if self._purges.exists() else b"")
        self._read_errors = 0  # This counts the reads in a row that have failed.
        self.wiped = f"0 {CLEAR}"  # This is the `wipe_mark` that the last whole wipe covered.
        with suppress(FileNotFoundError):
            self.wiped = (path / _WIPED).read_text(errors="replace").strip()

    @property
    def has_old_keys(self) -> bool:
        """Whether `FORMAT` lists any key but the one in use. Clear text counts as a key."""
        return self._key_ids != {self._keyring.writes_as}

    def adopt_key(self, namespaces: Sequence[NamespaceRow]) -> None:
        """Lists the current key before its first use, and rewrites the namespaces and the state."""
        if self.has_old_keys:
            known = self._key_ids or {CLEAR, *map(bytes.hex, self._keyring.keys)}
            if self._keyring.writes_as not in known:  # The mark could else match an earlier one.
                self.record_wiped("")
            self._write_format(known | {self._keyring.writes_as})
            self.catalog.add(namespaces, {})
            try:
                state = self.load_state()
            except (OSError, ValueError):
                (self.path / _STATE).unlink(missing_ok=True)
            else:
                self.save_state(state)

    def forget_old_keys(self) -> None:
        self._write_format({self._keyring.writes_as})

    def load_state(self) -> bytes:
        """Raises OSError, or what `Keyring.unwrap` raises."""
        return self._keyring.unwrap(_STATE.encode(), (self.path / _STATE).read_bytes())

    def save_state(self, state: bytes) -> None:
        self.record(_STATE, self._keyring.wrap(_STATE.encode(), state))

    def wipe_mark(self, last_purge: int) -> str:
        """It changes with each purge, and with each change of keys."""
        return " ".join((str(last_purge), *sorted(self._key_ids)))

    def wipe_metadata(self) -> None:
        self.check_folder()
        self.files.sync()
        self.catalog.path.with_suffix(".damaged").unlink(missing_ok=True)
        self.catalog.remove_unreadable()
        self.catalog.compact()

    def record_wiped(self, mark: str) -> None:
        self.record(_WIPED, f"{mark}\n".encode())
        self.wiped = mark

    def open_catalog(self) -> list[NamespaceRow]:
        try:
            self.catalog.open()
            return self.catalog.namespaces()
        except UnknownKey as error:  # `FORMAT` would have said so, but it was lost.
            raise _lacks_key(self.path, str(error), self._keyring) from None
        except catalog.Damaged as error:
            self.replace_catalog(error)
            return []

    def mend_catalog(self) -> None:
        """Opens the catalog again after a failed change, or replaces it if it keeps failing."""
        if self.catalog.failures < _MAX_CATALOG_FAILURES or not self.catalog.path.exists():
            self.open_catalog()  # After some failures, LMDB refuses everything until then.
        else:
            self._write_format(self._key_ids)  # If this fails too, the catalog is not to blame.
            self.replace_catalog("it fails every commit")

    def replace_catalog(self, cause: object) -> None:
        """Sets a damaged catalog aside and starts an empty one. The drive loses its blocks."""
        self.catalog.close()
        kept = self.catalog.path.replace(self.catalog.path.with_suffix(".damaged"))
        log.warning("%s starts empty: %s. Its catalog is kept as %s", self.path, cause, kept)
        self.catalog.open()

    def write(self, blocks: Blocks, target: Places) -> Checks:
        return self.codec.write(self.files, blocks, target)

    def commit(self, namespaces: Sequence[NamespaceRow], blocks: Sequence[BlockRow]) -> None:
        """Makes written blocks durable."""
        self.files.sync()
        self.check_folder()
        self.catalog.add(namespaces, {row.place: self.codec.encode(row) for row in blocks})

    def record(self, name: str, content: bytes) -> None:
        """Replaces a small file in the folder, durably."""
        self.check_folder()
        with replacing(self.path / name) as file:
            file.write(content)

    def record_purges(self, encoded: bytes) -> None:
        self.record(self._purges.name, encoded)

    def read(self, blocks: Blocks, checks: Checks, source: Places) -> Mask:
        """Says which blocks could be read. The codec may have yet to verify them."""
        try:
            good = self.codec.read(self.files, blocks, checks, source)
        except OSError as error:
            if len(source) == 1:
                self._read_errors += error.errno != errno.ENODATA
                return np.zeros(1, bool)
            ones = [slice(at, at + 1) for at in range(len(source))]  # The others may be readable.
            return np.concatenate(
                [self.read(blocks.only(one), checks[one], source[one]) for one in ones]
            )
        self._read_errors = 0
        return good

    def read_checked(self, blocks: Blocks, checks: Checks, source: Places) -> Mask:
        """Says which blocks are intact. Raises OSError if the drive, not a block, is at fault."""
        for _ in range(2):  # The first try may have met a fault that had ended by the test.
            good = self.read(blocks, checks, source)
            if not self.codec.verifies_as_it_reads:
                good &= self.codec.verify(blocks, checks)
            if good.all():
                break
            self._test_read()
        return good

    def check_folder(self) -> None:
        """Raises Gone if the files were removed. They would take writes that no restart finds."""
        if not self.files.in_place():
            raise Gone("its files were removed or replaced")

    def check(self) -> None:
        """Raises if the files are gone, or if all reads fail and not just those of some blocks."""
        self.check_folder()
        if self._read_errors >= _MAX_READ_ERRORS:
            self._test_read()

    def check_writes(self, free: Sequence[Extent]) -> None:
        """Raises unless free space can be written and synced."""
        self.files.write_zeros(free)
        self.files.sync()

    def trim(self) -> None:
        """Shrinks files that were written when disk.size was larger."""
        self.files.trim()
        self.catalog.fit_budget()

    def close(self) -> None:
        self.catalog.close()
        self.files.close()
        os.close(self._lock)

    def _test_read(self) -> None:
        if self.files.lengths()[0] >= PAGE:
            self.files.read([(0, PAGE)], memoryview(mmap.mmap(-1, PAGE)), [(0, PAGE)])
            self._read_errors = 0

    def _write_format(self, ids: set[str]) -> None:
        with replacing(self.path / "FORMAT") as file:
            file.write(_format_of(ids).encode())
        self._key_ids = ids
