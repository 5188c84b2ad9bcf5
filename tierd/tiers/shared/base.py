"""What the shared tier asks of a backend: named objects that every node sees.

To add one, subclass `Backend`, name the class after its URL scheme in the entry-point group
`tierd.backends`, and run `tierd.tiers.shared.conformance` on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import NamedTuple
from urllib.parse import urlsplit

from tierd.core.errors import StartError
from tierd.core.units import without_secrets as without_secrets

_EXTRAS = {"botocore": "s3", "obstore": "s3", "valkey": "valkey"}  # by module


class Object(NamedTuple):
    name: str  # at most 200 of 0-9, a-f and -
    buffers: Sequence[memoryview]  # its bytes, in order
    stamp: int  # microseconds since the Unix epoch; the lowest are evicted first


class Backend(ABC):
    """Several calls run at once, and other nodes use the same store at the same time.

    No method may block the event loop, or touch a buffer after it has returned or raised. They are
    never cancelled. A failure is an OSError; any other exception counts as one too. The daemon
    checks the bytes, so a backend need not.
    """

    def __init__(self, url: str, size: int) -> None:
        """Does no I/O. Raises StartError for a URL that it cannot use."""
        self.url = url
        self.size = size  # the most that all nodes together may store

    @abstractmethod
    async def open(self) -> None:
        """Called before the rest, and again after a failure."""

    @abstractmethod
    async def sizes(self, names: Sequence[str]) -> list[int]:
        """0 for an absent object."""

    @abstractmethod
    async def read(self, name: str, buffers: Sequence[memoryview]) -> int:
        """Fills the buffers from the object's start. Returns how many bytes; 0 if it is absent."""

    @abstractmethod
    async def write(self, objects: Sequence[Object]) -> int:
        """Stores each, whole or not at all, within `size`. Returns how many others it evicted.

        Together they take at most half of `size`, and several take at most 33 MiB.
        """

    @abstractmethod
    async def touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        """Gives objects new stamps, where they exist. It is a hint."""

    @abstractmethod
    async def delete(self, name: str) -> None:
        """An absent object is no error."""

    @abstractmethod
    async def delete_prefix(self, prefix: str) -> None:
        """Deletes the objects whose names start with `prefix`. It may take long."""

    @abstractmethod
    async def generations(self, scopes: Sequence[str]) -> list[int]:
        """0 for a scope that was never raised. Scopes are spelt like names, and never evicted."""

    @abstractmethod
    async def raise_generation(self, scope: str, at_least: int) -> None:
        """Durably. It leaves a higher one alone."""

    @abstractmethod
    async def used_bytes(self) -> int:
        """By all nodes."""

    async def newest_stamp(self) -> int:
        """About the highest stamp in the store, or 0. New stamps then stay above the old ones."""
        return 0

    async def close(self) -> None:  # noqa: B027
        """Lets go of connections. The daemon exits without it."""


def load_backend(url: str, size: int) -> Backend:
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
