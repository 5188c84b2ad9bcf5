"""The valkey:// backend, for a Valkey or Redis 7 server or cluster.

Blocks move in pieces, so that a large one stalls neither the event loop nor the server. Only blocks
have an expiry time, so a volatile-* eviction policy on the server evicts nothing else.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from tierd.runtime.tasks import spawn
from tierd.runtime.valkey_client import as_os_error, check_url, connect
from tierd.runtime.workers import Workers
from tierd.tiers.shared import remote
from tierd.tiers.shared.base import Backend, Object, Samples
from tierd.tiers.shared.remote import RequestLimit
from tierd.tiers.shared.valkey.limit import PREFIX, SIZES, SizeLimit

log = logging.getLogger(__name__)

_BLOCKS, _PURGES = PREFIX + "block:", PREFIX + "purge:"
_PIECE_BYTES = (2 << 20) + 4096  # A block of 2 MiB and its trailer fit in one command.
_ENTRY_BYTES = 1024  # A block's key and its bookkeeping take this much of the server's memory.
_BLOCK_SECONDS = 30 * 86_400
_SCAN_KEYS = 500
_RAISE = """#!lua flags=allow-oom
local old = tonumber(redis.call('GET', KEYS[1]))
if not old or old < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], ARGV[1]) end
"""


class ValkeyBackend(Backend):
    """Stores each object as a string value, and evicts with the help of `SizeLimit`."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        check_url("shared.url", url)
        self._client: Any = None
        self._limit = SizeLimit(size, self._command, self._unlink)
        self._copier = Workers("shared-valkey", 1)
        self._commands = RequestLimit(16)
        self._reads, self._writes = RequestLimit(8), RequestLimit(4)
        self._warned = False

    async def open(self) -> None:
        if self._client is not None:
            with suppress(OSError):  # Reads may be using the client, so keep it if it still works.
                await self._limit.restamp([("0", 0)])  # Works on a full server, but not a replica.
                return
        old, self._client = self._client, await connect(self.url, remote.REQUEST_SECONDS)
        if old:
            spawn(_close(old, after=remote.REQUEST_SECONDS))  # Its reads have ended by then.
        with suppress(OSError):  # The server may not allow this user to run INFO.
            if not self._warned and "allkeys" in str(await self._command("INFO", "memory")):
                self._warned = True
                log.warning(
                    "shared.url's server has an allkeys-* maxmemory-policy, which can evict the "
                    "record of a purge or of shared.size: choose volatile-lru"
                )

    async def sizes(self, names: Sequence[str]) -> list[int]:
        return await self._each("STRLEN", _keys(names))

    async def read(self, name: str, buffers: Sequence[memoryview]) -> int:
        done = 0
        async with self._reads.take():
            for piece in remote.split(buffers, _PIECE_BYTES):
                end = done + sum(map(len, piece))
                with as_os_error():
                    data = await self._client.getrange(_key(name), done, end - 1)
                if (done := done + remote.fill(piece, memoryview(data))) < end:
                    # A block that was evicted between two pieces counts as absent, not as damaged.
                    return done if data or (done and await self.sizes([name]) == [done]) else 0
        return done

    async def write(self, objects: Sequence[Object]) -> int:
        sizes = [(each.name, sum(map(len, each.buffers)) + _ENTRY_BYTES) for each in objects]
        evicted = await self._limit.reserve(sizes)
        try:
            await remote.all_of(map(self._write, objects))
        except OSError:
            with suppress(OSError):
                await self._limit.delete([each.name for each in objects])
            raise
        await self._limit.commit([(*size, each.stamp) for size, each in zip(sizes, objects)])
        return evicted

    async def touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        await self._limit.restamp(stamps)

    async def delete(self, name: str) -> None:
        await self._limit.delete([name])

    async def delete_prefix(self, prefix: str) -> None:
        async for names in self._names(prefix):
            await self._limit.delete(names)

    async def samples(self, prefix: str) -> list[str]:
        samples = Samples()
        async for names in self._names(prefix):
            samples.add(names)
        return samples.names

    def all_names(self) -> AsyncIterator[list[str]]:
        return self._names("")

    async def generations(self, scopes: Sequence[str]) -> list[int]:
        found = await self._each("GET", [_PURGES + scope for scope in scopes])
        for scope, text in zip(scopes, found):
            if text is not None and not (text.isdigit() and len(text) < 19):
                raise OSError(f"the key {_PURGES}{scope} is damaged: delete it and purge again")
        return [int(text or 0) for text in found]

    async def raise_generation(self, scope: str, at_least: int) -> None:
        await self._command("EVAL", _RAISE, 1, _PURGES + scope, at_least)

    async def used_bytes(self) -> int:
        return int(await self._command("HGET", SIZES, "used") or 0)

    async def newest_stamp(self) -> int:
        return await self._limit.newest_stamp()

    async def close(self) -> None:
        await _close(self._client)

    async def _names(self, prefix: str) -> AsyncIterator[list[str]]:
        """Scans the keys for the objects, since the server may have evicted the bookkeeping."""
        names = []
        with as_os_error():
            async for key in self._client.scan_iter(f"{_BLOCKS}{{{prefix}*}}", _SCAN_KEYS):
                names.append(key.decode()[len(_BLOCKS) + 1 : -1])
                if len(names) == _SCAN_KEYS:
                    yield names
                    names = []
        yield names

    async def _write(self, item: Object) -> None:
        """Writes one object. If it has several pieces, they are appended to a draft key first.

        The draft is renamed when it is whole, and soon expires if this node dies.
        """
        key, (first, *rest) = _key(item.name), remote.split(item.buffers, _PIECE_BYTES)
        draft = f"{key}:{secrets.token_hex(8)}"
        async with self._writes.take():
            with as_os_error():
                data = await self._copier.run(remote.joined, first)
                if not rest:
                    await self._client.set(key, data, ex=_BLOCK_SECONDS)
                    return
                try:
                    await self._client.set(draft, data, ex=remote.WRITE_SECONDS)
                    await self._append(draft, len(data), rest)
                    await self._client.rename(draft, key)
                    await self._client.expire(key, _BLOCK_SECONDS)
                finally:
                    await self._client.unlink(draft)

    async def _append(self, key: str, size: int, pieces: list[list[memoryview]]) -> None:
        for piece in pieces:
            data = await self._copier.run(remote.joined, piece)
            if await self._client.append(key, data) != (size := size + len(data)):
                raise OSError("the server evicted a block as it arrived: lower shared.size")

    async def _unlink(self, names: Sequence[str]) -> None:
        await self._each("UNLINK", _keys(names))

    async def _command(self, *words: object) -> Any:
        async with self._commands.take():
            with as_os_error():
                return await self._client.execute_command(*words)

    async def _each(self, command: str, keys: Sequence[str]) -> list[Any]:
        """Runs the command on each key, with one round trip to each server."""
        async with self._commands.take():
            with as_os_error():
                pipeline = self._client.pipeline(transaction=False)
                for key in keys:
                    pipeline.execute_command(command, key)
                return list(await pipeline.execute())


async def _close(client: Any, after: float = 0) -> None:
    await asyncio.sleep(after)
    if client is not None:
        with suppress(OSError), as_os_error():
            await client.aclose()


def _key(name: str) -> str:
    return f"{_BLOCKS}{{{name}}}"  # The braces keep a draft in its block's cluster slot.


def _keys(names: Sequence[str]) -> list[str]:
    return list(map(_key, names))
