"""The connection to the fleet index: the commands that a node sends, and how long a call waits."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from hashlib import sha1, sha256
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from tierd.core.blocks import MAX_SCOPES, Tier
from tierd.core.units import without_secrets
from tierd.index.fleet.layout import PARTS, Holdings, NodeRecord, by_part, name
from tierd.runtime.health import Health
from tierd.runtime.tasks import Patience, answer_by
from tierd.runtime.valkey_client import as_os_error, check_url, connect
from tierd.settings.schema import ClusterSettings

PURGES_PAGE = 1024
_KEPT_LEASES = 3  # a dead node's entries stay so long, lest a short outage rebuild the whole index
_SCRIPTS = [files(__package__).joinpath(each).read_bytes() for each in ("write.lua", "purges.lua")]
_WRITE, _PURGES = (sha1(each, usedforsecurity=False).hexdigest() for each in _SCRIPTS)
T = TypeVar("T")

ASK_KEYS = 4096  # in one question to the index or a peer
_ASKS_AT_ONCE = 8
_MAX_ASKS = 512


class Written(IntEnum):
    LOST = -1
    DONE = 0
    SWEEPING = 1


class Write(NamedTuple):
    part: int
    sequence: int  # counts from 1 for each life and part; a repeat does nothing
    changes: bytes


class Risen(NamedTuple):
    scope: str
    number: int
    at: int


class IndexServer:
    """The commands. Each method raises OSError if its command fails."""

    def __init__(self, url: str, lease: float, timeout: float) -> None:
        check_url("cluster.index", url)
        self._url, self._timeout = url, timeout
        self._lease_ms = round(lease * 1000)
        self._client: Any = None

    async def open(self) -> None:
        """Again after any failure: the server may be a new one, without the scripts."""
        if old := self._client:
            self._client = None
            with suppress(OSError), as_os_error():
                await old.aclose()
        self._client = await connect(self._url, self._timeout)
        with as_os_error():
            for script in _SCRIPTS:
                await self._client.script_load(script)

    async def holdings(self, fields: NDArray[Any]) -> Holdings:
        """One round trip."""
        parts, raw = by_part(fields), fields.view("V16")
        replies = await self._send(
            ("HMGET", name("blocks", part), *raw[at].tolist()) for part, at in parts.items()
        )
        return Holdings.parse(len(fields), parts.values(), replies)

    async def records(self, lives: Sequence[int]) -> dict[int, NodeRecord]:
        """Of those that are alive, in order. One round trip."""
        values = await self._get_all("node", lives)
        records = {life: NodeRecord.decode(value) for life, value in zip(lives, values) if value}
        return {life: record for life, record in records.items() if record}

    async def begin(self, life: int, identity: str) -> None:
        """Retires the life that the same daemon had before."""
        key = name(f"name:{sha256(identity.encode(errors='replace')).hexdigest()[:20]}")
        (before,) = await self._send([("GET", key)])
        if before and before.isdigit() and int(before) != life:
            await self.retire(int(before))
        await self._send([("SET", key, life, "EX", 7 * 86_400)])

    async def retire(self, life: int) -> None:
        ended = [("ZADD", name("leases", part), "XX", 0, _member(life)) for part in range(PARTS)]
        await self._send([*ended, *(("DEL", name(f"{what}:{life}")) for what in ("node", "heard"))])

    async def write(
        self, life: int, writes: Sequence[Write], record: NodeRecord | None, heard: int = 0
    ) -> list[Written]:
        """`heard` is how far the node has acted on the log of purges."""
        keep_ms, commands = self._lease_ms * _KEPT_LEASES, list[Sequence[Any]]()
        commands.append(("SET", name(f"heard:{life}"), heard, "PX", self._lease_ms))
        if record:
            commands.append(("SET", name(f"node:{life}"), record.encode(), "PX", self._lease_ms))
        for part, sequence, changes in writes:
            keys = name("blocks", part), name("leases", part)
            commands.append(
                ("EVALSHA", _WRITE, 2, *keys, _member(life), sequence, keep_ms, changes)
            )
        return list(map(Written, (await self._send(commands))[-len(writes) :]))

    async def exchange_purges(
        self, since: int, raises: Mapping[str, tuple[int, bool]]
    ) -> list[Risen]:
        """`raises` has each scope's generation, and whether it is a new purge of this node's."""
        flat = [each for scope, (number, new) in raises.items() for each in (scope, number, +new)]
        keys = name("generations"), name("purges")
        command = "EVALSHA", _PURGES, 2, *keys, since, PURGES_PAGE, MAX_SCOPES, *flat
        (news,) = await self._send([command])
        return [Risen(scope.decode(errors="replace"), number, at) for scope, number, at in news]

    async def nodes_behind(self, at: int) -> int:
        """How many live nodes have yet to act on the purges up to then."""
        (members,) = await self._send([("ZRANGE", name("leases"), 0, -1)])
        heard = await self._get_all("heard", [int.from_bytes(each, "little") for each in members])
        return sum(int(each) < at for each in heard if each and each.isdigit())

    async def _get_all(self, what: str, lives: Sequence[int]) -> list[bytes | None]:
        keys = [name(f"{what}:{life}") for life in lives]
        return (await self._send([("MGET", *keys)]))[0] if keys else []

    async def _send(self, commands: Iterable[Sequence[Any]]) -> list[Any]:
        if not self._client:
            raise OSError("it is not connected")
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with as_os_error():
            async with asyncio.timeout(self._timeout):
                replies: list[Any] = await pipeline.execute(raise_on_error=False)
            for reply in replies:  # the library's own message would quote the whole command
                if isinstance(reply, Exception):
                    raise reply
        return replies


def _member(life: int) -> bytes:
    return life.to_bytes(4, "little")


class Link:
    """The server and its health. Calls ask through here, so that a slow index costs them little."""

    def __init__(self, settings: ClusterSettings) -> None:
        assert settings.index
        self.server = IndexServer(settings.index, settings.lease, settings.timeout)
        self.name = without_secrets(settings.index)
        self.health = Health(Tier.PEER)
        self.health.recover()  # It connects in the background, and counts as working until then.
        self.life = 0  # this node's, once it has one
        self._lookup_timeout = settings.lookup_timeout
        self._patience = Patience(settings.lookup_timeout)
        self._turns = asyncio.Semaphore(_ASKS_AT_ONCE)
        self._asking = 0

    @property
    def answers(self) -> bool:
        """Whether a call should wait for the index."""
        is_up = bool(self.life) and self.health.readable
        return is_up and self._patience.lasts and self._asking < _MAX_ASKS

    def limit(self, deadline: float) -> float:
        """Until when a call with this deadline waits for one answer, of the index or a peer."""
        return min(deadline, time.monotonic() + self._lookup_timeout)

    async def ask(self, question: Awaitable[T], deadline: float) -> T:
        """On behalf of a call. Raises OSError."""
        return await answer_by(self._in_turn(question), self.limit(deadline))

    async def holdings(self, fields: NDArray[Any], deadline: float) -> Holdings:
        """What other nodes hold. Each round trip gets its own time. Raises OSError."""
        parts = [
            await self.ask(self.server.holdings(fields[start : start + ASK_KEYS]), deadline)
            for start in range(0, len(fields), ASK_KEYS)
        ]
        return Holdings.joined(parts).without(self.life)

    async def _in_turn(self, question: Awaitable[T]) -> T:
        self._asking += 1
        try:
            async with self._turns:
                with self._patience.one():
                    return await question
        finally:
            self._asking -= 1
