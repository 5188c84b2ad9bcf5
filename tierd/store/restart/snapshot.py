"""The format of a snapshot, which the disk's state file and RAM's seal both hold.

It is a NumPy archive, read without pickle, and then a checksum. The array `about` is JSON, and the
others are columns, named GROUP/COLUMN. docs/restart.md lists them.
"""

import io
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from tierd.core.blocks import Generation, NamespaceId

VERSION = 1
Columns = dict[str, NDArray[Any]]


class SavedNamespace(NamedTuple):
    """What the index knows about a namespace, besides its blocks."""

    id: NamespaceId
    salt: int
    model: str
    key_scheme: str
    traits: dict[str, str]
    born: int
    generation: Generation | None
    last_use: float  # All times here are in seconds since the Unix epoch.


@dataclass
class About:
    """The part of a snapshot that is JSON. Columns refer to its lists' items by their places."""

    saved_at: float
    owed_since: float  # The remote tiers had every block that was put before this time.
    last_purge: int  # This is the highest `last_purge` of the local tiers.
    policy: str
    tenants: list[str | None]  # None stands for the unlisted. `policy_group` takes their places.
    namespaces: list[SavedNamespace | None]  # None stands for one that was purged meanwhile.
    labels: list[tuple[int, str, int]]  # A namespace, a label, and its number of rows in `pins`.
    owners: list[str] = field(default_factory=list)  # Only a seal has this and the next.
    generations: dict[str, int] = field(default_factory=dict)


@dataclass
class Snapshot:
    """A node's warmth at about one time. Each row is exact, but rows may be from different times.

    The group `blocks` lists RAM's blocks, hottest first, and `pins` lists the pins, label by label.
    """

    about: About
    groups: dict[str, Columns]

    def encode(self) -> bytes:
        """It blocks."""
        about = json.dumps({"version": VERSION} | vars(self.about)).encode()
        arrays: dict[str, Any] = {"about": np.frombuffer(about, np.uint8)}
        for group, columns in self.groups.items():
            arrays |= {f"{group}/{name}": column for name, column in columns.items()}
        np.savez(stored := io.BytesIO(), **arrays)
        stored.write(xxh3_64_digest(stored.getbuffer()))
        return stored.getvalue()

    def encode_within(self, room: int) -> bytes:
        """Drops what a hint can do without, until it fits or has only the pins. It blocks.

        The policies' history goes first, then all that they have learned, then the coldest blocks.
        """
        blocks = self.groups["blocks"]
        for prefix in ("_", ""):
            if len(data := self.encode()) <= room:
                return data
            for group, columns in self.groups.items():
                for name in list(columns) if group.startswith("policy-") else ():
                    if name.startswith(prefix):
                        del columns[name]
        while len(data := self.encode()) > room and (rows := len(blocks["ages"])):
            rows = min(rows * room // len(data), rows * 7 // 8)
            key_bytes = int(blocks["keys_lengths"][:rows].sum(dtype=np.int64))
            for name, column in blocks.items():
                blocks[name] = column[: key_bytes if name == "keys" else rows]
        return data

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError on damage, or on another version. It blocks."""
        if xxh3_64_digest(memoryview(data)[:-8]) != data[-8:]:
            raise ValueError("wrong checksum")
        archive = np.load(io.BytesIO(data[:-8]), allow_pickle=False)
        about = json.loads(archive["about"].tobytes())
        if (version := about.pop("version")) != VERSION:
            raise ValueError(f"it has version {version}, and this daemon reads {VERSION}")
        about["namespaces"] = [each and _namespace(*each) for each in about["namespaces"]]
        groups = defaultdict[str, Columns](dict)
        for name in set(archive) - {"about"}:
            group, _, column = name.partition("/")
            groups[group][column] = archive[name]
        return cls(About(**about), groups)


def _namespace(id: list[Any], *rest: Any) -> SavedNamespace:
    saved = SavedNamespace(NamespaceId(*id), *rest)
    return saved._replace(generation=saved.generation and Generation(*saved.generation))


def policy_group(rank: int, tenant: int) -> str:
    """The group with what one tenant's policy has learned on the tier of this rank."""
    return f"policy-{tenant}-tier-{rank}"


def key_columns(name: str, keys: Sequence[bytes]) -> Columns:
    """Keys differ in length, so they are stored back to back, with a column of their lengths."""
    lengths = np.fromiter(map(len, keys), np.uint8, len(keys))
    return {name: np.frombuffer(b"".join(keys), np.uint8), f"{name}_lengths": lengths}


class SavedKeys:
    """Reads the keys that `key_columns` has stored, a few rows at a time."""

    def __init__(self, columns: Columns, name: str) -> None:
        self._bytes, self._lengths = columns[name].tobytes(), columns[f"{name}_lengths"]
        self._ends = self._lengths.cumsum(dtype=np.int64)

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> list[bytes]:
        data, ends = self._bytes, self._ends[rows]
        starts = ends - self._lengths[rows]
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist())]
