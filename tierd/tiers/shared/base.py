"""The contract between the shared tier and a backend, which stores objects that every node sees.

To add a backend, subclass `Backend`, register the class under its URL scheme in the entry-point
group `tierd.backends`, and run `tierd.tiers.shared.conformance` on it.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from importlib.metadata import entry_points
from typing import NamedTuple
from urllib.parse import urlsplit

from tierd.core.errors import StartError
from tierd.core.units import without_secrets as without_secrets

MAX_SAMPLED_GROUPS = 16_384
_SAMPLES = 3  # A group gets several, since one of them may be damaged, or just evicted.
_EXTRAS = {"botocore": "s3", "obstore": "s3", "valkey": "valkey"}  # The extra that installs each.


class Object(NamedTuple):
    """An object to write, with the stamp that sets its place in the order of eviction."""

    name: str  # It has at most 200 characters, each one of 0-9, a-f and -.
    buffers: Sequence[memoryview]  # These hold the object's bytes, in order.
    stamp: int  # In microseconds since the Unix epoch. The lowest stamps are evicted first.


class Samples:
    """Collects the answer to `Backend.samples` from any number of names."""

    def __init__(self) -> None:
        self._groups: dict[str, list[str]] = {}

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            group = name.rpartition("-")[0]
            has_room = group in self._groups or len(self._groups) < MAX_SAMPLED_GROUPS
            if has_room and len(kept := self._groups.setdefault(group, [])) < _SAMPLES:
                kept.append(name)

    @property
    def names(self) -> list[str]:
        return [name for kept in self._groups.values() for name in kept]


class Backend(ABC):
    """One node's connection to a store of named objects.

    Several calls run at once, and other nodes use the same store at the same time. No method may
    block the event loop, or touch a buffer after it has returned or raised. Calls are never
    cancelled. A method reports a failure with OSError, and any other exception counts as a failure
    too. The daemon verifies the bytes that it reads, so a backend need not.
    """

    def __init__(self, url: str, size: int) -> None:
        """Does no I/O. Raises StartError for a URL that it cannot use."""
        self.url = url
        self.size = size  # All nodes together may store at most this many bytes.

    @abstractmethod
    async def open(self) -> None:
        """Connects to the store. It runs before the other methods, and again after a failure."""

    @abstractmethod
    async def sizes(self, names: Sequence[str]) -> list[int]:
        """Returns each object's size in bytes, or 0 if it is absent."""

    @abstractmethod
    async def read(self, name: str, buffers: Sequence[memoryview]) -> int:
        """Fills the buffers from the object's start. Returns the bytes read: 0 if it is absent."""

    @abstractmethod
    async def write(self, objects: Sequence[Object]) -> int:
        """Stores each object whole or not at all. Returns how many it evicted to keep `size`.

        The objects of one call take at most half of `size`. If there are several, they also take at
        most 33 MiB.
        """

    @abstractmethod
    async def touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        """Gives new stamps to those of the objects that exist. A backend may take it as a hint."""

    @abstractmethod
    async def delete(self, name: str) -> None:
        """Deletes an object. It is no error if the object is absent."""

    @abstractmethod
    async def delete_prefix(self, prefix: str) -> None:
        """Deletes the objects whose names start with `prefix`. It may take long."""

    @abstractmethod
    async def generations(self, scopes: Sequence[str]) -> list[int]:
        """Returns each scope's generation, or 0 if it was never raised.

        A scope stands for a tenant or a namespace, and a purge raises its generation. Scopes are
        spelt like names. Generations are never evicted.
        """

    @abstractmethod
    async def raise_generation(self, scope: str, at_least: int) -> None:
        """Durably raises a scope's generation to `at_least`. A higher one stays as it is."""

    @abstractmethod
    async def used_bytes(self) -> int:
        """Returns how many bytes all nodes together have stored."""

    async def newest_stamp(self) -> int:
        """Returns roughly the highest stamp in the store, or 0 if that is not known.

        The daemon uses it to keep new stamps above the old ones.
        """
        return 0

    async def samples(self, prefix: str) -> list[str] | None:
        """Returns a few names from each group of objects under `prefix`. It may take long.

        A group's names are equal up to their last dash, and `Samples` picks from them. Without
        this method, a purge of what only the store has needs the block size.
        """
        return None

    def all_names(self) -> AsyncIterator[list[str]] | None:
        """Yields every object's name, some thousands at a time at most. It may take long.

        Without this method, Status cannot say how many blocks are left under an old key.
        """
        return None

    async def close(self) -> None:  # noqa: B027
        """Closes the connections. The daemon exits without calling this."""


def load_backend(url: str, size: int) -> Backend:
    """Makes the backend that is registered for the URL's scheme, or raises StartError."""
    scheme, known = urlsplit(url).scheme, entry_points(group="tierd.backends")
    if scheme not in known.names:
        schemes = ", ".join(f"{name}://" for name in sorted(known.names))
        raise StartError(
            f"shared.url has the scheme {scheme!r}, but the backends here are {schemes}"
        )
    try:
        backend: Backend = known[scheme].load()(url, size)
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(str(error.name).partition(".")[0])
        needed = f"the {extra} extra: install tierd[{extra}]" if extra else error.name
        raise StartError(f"shared.url needs {needed}") from None
    return backend
