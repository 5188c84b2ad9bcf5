"""The connection to the shared backend, and its health. Every call to it passes through here."""

import asyncio
import secrets
from collections.abc import Awaitable, Sequence
from typing import Literal, TypeVar

import numpy as np

from tierd.core.blocks import Mask, Tier
from tierd.core.errors import StartError
from tierd.index.purges import PurgeLog
from tierd.runtime.health import Health
from tierd.runtime.keyring import Keyring
from tierd.runtime.tasks import Waits
from tierd.settings.schema import SharedSettings
from tierd.tiers.shared.base import Object, load_backend, without_secrets
from tierd.tiers.shared.encrypted import KeyedNaming
from tierd.tiers.shared.objects import CLEAR_NAMES, Naming, Objects

T = TypeVar("T")
Kind = Literal["look", "read", "write"]

_PROBE_SECONDS = 1.0
_MAX_ASKS = 512


class Link:
    """Times every call to the backend, marks the tier failed, and probes it until it works."""

    def __init__(self, settings: SharedSettings, keyring: Keyring, log: PurgeLog) -> None:
        assert settings.url
        self.settings, self.keyring = settings, keyring
        # It writes under the first of these, and looks for a block under each in turn.
        self.namings: list[Naming] = [KeyedNaming(key, log) for key in keyring.keys.values()]
        if keyring.reads_clear:
            self.namings.insert(len(self.namings) if keyring.current else 0, CLEAR_NAMES)
        self.name = without_secrets(settings.url)
        self.health = Health(Tier.SHARED)
        self.calls: dict[Kind, Waits] = {"look": Waits(), "read": Waits(), "write": Waits()}
        self.backend = load_backend(settings.url, settings.size)

    def answers_within(self, seconds: float) -> bool:
        """Whether the backend is worth asking: no running question has taken longer than this."""
        looks = self.calls["look"]
        return self.health.readable and len(looks) <= _MAX_ASKS and looks.longest <= seconds

    async def call(self, kind: Kind, work: Awaitable[T]) -> T:
        """Awaits a call to the backend. Any exception marks the tier failed and becomes OSError."""
        try:
            with self.calls[kind].one():
                return await work
        except (Exception, asyncio.CancelledError) as error:  # The daemon cancels none of these.
            cause = str(error) if isinstance(error, OSError | StartError) else repr(error)
            readable = kind == "write" and self.health.readable  # A full volume still serves.
            self.health.fail(f"cannot use {self.name}: {cause}", readable)
            raise OSError(cause) from error

    async def open(self) -> None:
        """Raises StartError if the settings are to blame, and otherwise OSError."""
        try:
            await self.call("look", self.backend.open())
        except OSError as error:
            raise error.__cause__ if isinstance(error.__cause__, StartError) else error from None
        if not self.health.error:  # After a failure, only the probe's write shows that it works.
            self.health.recover()

    async def has(self, objects: Objects, keys: Sequence[bytes]) -> Mask:
        """Says which blocks are there, not counting objects that were cut short. Raises OSError."""
        sizes = await self.call("look", self.backend.sizes(objects.names(keys)))
        whole: Mask = np.array(sizes, np.int64) >= objects.id.block_bytes + objects.trailer_bytes
        return whole

    async def watch(self) -> None:
        """Marks the tier failed while any call has taken longer than shared.timeout."""
        while True:
            await asyncio.sleep(min(self.settings.timeout / 10, _PROBE_SECONDS))
            timeout = self.settings.timeout
            if stuck := [kind for kind in self.calls if self.calls[kind].longest > timeout]:
                readable = stuck == ["write"] and self.health.readable
                self.health.fail(f"{self.name} has not answered for {timeout:g}s", readable)

    async def probe(self) -> None:
        """While the tier is marked failed, tries to open it and to write to it."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if self.health.error and not (self.calls["look"] or self.calls["read"]):
                try:
                    await self._try_again()
                except StartError as error:
                    self.health.fail(str(error), readable=False)
                except OSError:
                    pass

    async def _try_again(self) -> None:
        await self.open()
        self.health.fail(self.health.error, readable=True)
        if not self.calls["write"]:
            name = secrets.token_hex(8)
            await self.call("write", self.backend.write([Object(name, [memoryview(b"probe")], 0)]))
            await self.call("write", self.backend.delete(name))
            self.health.recover()
