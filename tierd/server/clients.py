"""The attached clients and their windows."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from tierd.core.errors import Invalid, NotAttached, OverLimit
from tierd.index.engines import Engine
from tierd.store.store import Store
from tierd.transfer.windows import Window

MAX_WINDOWS = 256  # per client


@dataclass
class Attached:
    engine: Engine
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    windows: dict[str, Window] = field(default_factory=dict)
    # For each of its connections to the call socket, the function that closes it.
    connections: set[Callable[[], None]] = field(default_factory=set)

    def window(self, window_id: str, offset: int, size: int) -> Window:
        """The window that has these bytes. Any thread may call this."""
        if (window := self.windows.get(window_id)) is None:
            raise NotAttached("unknown window: it was released, or belongs to another client")
        if offset + size > window.size:
            raise Invalid(
                f"{size} bytes at offset {offset} lie outside the window of {window.size} bytes"
            )
        window.check()
        return window

    def check_room(self) -> None:
        if len(self.windows) >= MAX_WINDOWS:
            raise OverLimit(f"a client may have {MAX_WINDOWS} windows: close some")

    def add(self, window: Window) -> str:
        id = secrets.token_hex(16)
        self.windows[id] = window
        return id


class Clients:
    def __init__(self, store: Store) -> None:
        self.attached: dict[str, Attached] = {}
        self._store = store

    def find(self, tenant: str, id: str) -> Attached:
        client = self.attached.get(id)
        if client is None or client.engine.tenant != tenant:
            raise NotAttached(
                "unknown client, and so an unknown window: this call needs the caller.client_id "
                "that the attach socket gave out since the daemon started"
            )
        return client

    def attach(self, tenant: str, pod: str) -> Attached:
        client = Attached(Engine(tenant, pod))
        self.attached[client.id] = client
        self._store.tiers.engines.join(client.engine)
        return client

    async def detach(self, client: Attached) -> None:
        del self.attached[client.id]
        for close in list(client.connections):
            close()
        await asyncio.gather(*(window.close() for window in client.windows.values()))
        self._store.detach(client.engine)

    def windows(self, kind: str) -> int:
        """Safe to call from the metrics thread."""
        clients = list(self.attached.values())
        return sum(
            window.kind == kind for each in clients for window in list(each.windows.values())
        )
