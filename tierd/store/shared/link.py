"""The connection to the shared backend, and its health. Every call to it passes through here."""

import asyncio
import secrets
from collections.abc import Awaitable
from typing import Literal, TypeVar

from tierd.core.blocks import Tier
from tierd.core.errors import StartError
from tierd.runtime.tasks import Signal, Waits
from tierd.settings.schema import SharedSettings
from tierd.store.health import Health
from tierd.tiers.shared.base import Backend, Object, load_backend, without_secrets

T = TypeVar("T")
Kind = Literal["look", "read", "write"]

_PROBE_SECONDS = 1.0


class Link:
    backend: Backend  # if shared.url is set

    def __init__(self, settings: SharedSettings, changed: Signal) -> None:
        self.settings = settings
        self.name = without_secrets(settings.url or "")
        self.health = Health(Tier.SHARED, changed)
        self.calls: dict[Kind, Waits] = {"look": Waits(), "read": Waits(), "write": Waits()}
        self._opened = False
        if settings.url:
            self.backend = load_backend(settings.url, settings.size)

    @property
    def readable(self) -> bool:
        return self._opened and self.health.readable

    @property
    def writable(self) -> bool:
        return self._opened and not self.health.error

    async def call(self, kind: Kind, work: Awaitable[T]) -> T:
        """Marks the tier failed, and raises OSError, whatever the backend raises."""
        try:
            with self.calls[kind].one():
                return await work
        except (Exception, asyncio.CancelledError) as error:  # The daemon cancels none of these.
            cause = str(error) if isinstance(error, OSError | StartError) else repr(error)
            readable = kind == "write" and self.health.readable  # a full volume still serves
            self.health.fail(f"cannot use {self.name}: {cause}", readable)
            raise OSError(cause) from error

    async def open(self) -> None:
        """Raises StartError if the settings are to blame, and otherwise OSError."""
        try:
            await self.call("look", self.backend.open())
        except OSError as error:
            raise error.__cause__ if isinstance(error.__cause__, StartError) else error from None
        self._opened = True

    async def watch(self) -> None:
        timeout = self.settings.timeout
        while True:
            await asyncio.sleep(timeout / 10)
            if stuck := [kind for kind in self.calls if self.calls[kind].longest > timeout]:
                readable = stuck == ["write"] and self.health.readable
                self.health.fail(f"{self.name} has not answered for {timeout:g}s", readable)

    async def probe(self) -> None:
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
