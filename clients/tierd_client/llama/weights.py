"""Hashes the files that decide a server's KV, and remembers each hash until its file changes."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from tierd_client.errors import Unsupported
from tierd_client.llama.flags import Flags


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    device: int
    inode: int
    size: int
    modified: int


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def model_parts(path: Path) -> list[Path]:
    """llama.cpp finds the other files of a split model by their names."""
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name, re.DOTALL)
    if not split:
        return [path]
    names = (f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in range(1, int(split[2]) + 1))
    return [part for name in names if (part := path.with_name(name)).exists()]


def scaled_files(flags: Flags, name: str) -> list[tuple[str, str]]:
    """Returns the path and the scale of each file that --NAME or --NAME-scaled gives."""
    plain, scaled = (
        [item for row in csv.reader(flags.every(each)) for item in row]
        for each in (name, f"{name}-scaled")
    )
    return [(path, "1") for path in plain] + [item.rpartition(":")[::2] for item in scaled]


class WeightFiles:
    """The files that a server has loaded, each as it was when it was first seen.

    Those that the command names are seen before the server starts. A file that is replaced later
    may not be what the server holds, or will hold after it has slept.
    """

    def __init__(self, flags: Flags) -> None:
        self._stamps: dict[Path, Stamp] = {}
        self._changed: Path | None = None
        added = (*scaled_files(flags, "lora"), *scaled_files(flags, "control-vector"))
        models = [part for path in flags.every("model") for part in model_parts(Path(path))]
        for path in (*models, *(Path(path) for path, _ in added)):
            with suppress(OSError):  # The server reports a missing file, or downloads it.
                self._stamps[path.absolute()] = _stamp(path.stat())

    def digests(self, paths: Iterable[Path]) -> list[str]:
        found = []
        for path in paths:
            self._stamps.setdefault(path, _stamp(path.stat()))
            found.append(_digest(path))
        self.check()
        return found

    def check(self) -> None:
        for path, stamp in list(self._stamps.items()):
            with suppress(FileNotFoundError):  # The server cannot load other bytes from there.
                if _stamp(path.stat()) != stamp:
                    self._changed = path
        if self._changed:
            raise Unsupported(f"{self._changed} has changed since llama-server started")


def _digest(path: Path) -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    note = Path(cache, "tierd/gguf", hashlib.sha256(bytes(path.resolve())).hexdigest())
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        # A tool can set the time of modification back, but not that of the last change of status.
        version = [*_stamp(status), status.st_ctime_ns]
        with suppress(OSError, ValueError, TypeError):
            known, digest = json.loads(note.read_bytes())
            if known == version and re.fullmatch("[0-9a-f]{32}", digest):
                return str(digest)
        digest = hashlib.file_digest(file, xxh3_128).hexdigest()
    with suppress(OSError):  # Without a cache folder, the file is hashed at each start.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps([version, digest]))
    return str(digest)
