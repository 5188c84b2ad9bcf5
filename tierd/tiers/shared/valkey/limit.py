"""Keeps a Valkey server within shared.size while many nodes write to it.

The bookkeeping is in three keys that share a cluster slot, so one Lua script can change them
atomically. The blocks spread over a cluster by their own names, out of a script's reach. So a
script only names the victims of eviction, and the caller deletes them.

A block is counted from before it is written until after it is deleted. While it is being written or
deleted it is marked busy. If the node that does that dies, the mark expires and the block becomes
the next victim.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tierd.tiers.shared import remote

PREFIX = "tierd:shared:1:"  # The number is the format's version.
SIZES = PREFIX + "{room}:sizes"  # This hash has each block's bytes, and their sum as "used".
_ORDER = PREFIX + "{room}:order"  # This sorted set ranks the names by stamp.
_BUSY = PREFIX + "{room}:busy"  # This sorted set ranks the busy names by deadline.

# Every script starts with this. allow-oom lets a full server still evict and purge.
_HEAD = f"""#!lua flags=allow-oom
local sizes, order, busy = KEYS[1], KEYS[2], KEYS[3]
local now = tonumber(redis.call('TIME')[1])
local function size(name) return tonumber(redis.call('HGET', sizes, name) or 0) end
local function count(name, bytes)
  local change = tonumber(bytes) - size(name)
  if change ~= 0 then redis.call('HINCRBY', sizes, 'used', change) end
  if bytes == 0 then redis.call('HDEL', sizes, name) else redis.call('HSET', sizes, name, bytes) end
end
local function claim(name)
  redis.call('ZREM', order, name)
  redis.call('ZADD', busy, now + {remote.WRITE_SECONDS}, name)
end
"""
# Takes the limit, the number and names of the victims just deleted, and each new block's name and
# size. Returns 1 if the new blocks fit and are counted, or else more victims to delete.
_RESERVE = """
local first, victims = 3 + ARGV[2], {}
for i = 3, first - 1 do
  if redis.call('ZREM', busy, ARGV[i]) == 1 then count(ARGV[i], 0) end
end
-- The server's own eviction can take one of these keys and leave the others.
if redis.call('EXISTS', order, busy) == 0 then redis.call('UNLINK', sizes) end
local excess = size('used') - ARGV[1]
for i = first, #ARGV, 2 do excess = excess + ARGV[i + 1] - size(ARGV[i]) end
if excess <= 0 then
  for i = first, #ARGV, 2 do count(ARGV[i], ARGV[i + 1]); claim(ARGV[i]) end
  return 1
end
while excess > 0 and #victims < 256 do
  local name = redis.call('ZRANGEBYSCORE', busy, '-inf', now, 'LIMIT', 0, 1)[1]
    or redis.call('ZRANGE', order, 0, 0)[1]
  if not name then break end
  claim(name)
  victims[#victims + 1], excess = name, excess - size(name)
end
return victims
"""
# Takes each block's name, size and stamp. It counts them again, in case one was evicted meanwhile.
_COMMIT = """
for i = 1, #ARGV, 3 do
  count(ARGV[i], ARGV[i + 1])
  redis.call('ZREM', busy, ARGV[i])
  redis.call('ZADD', order, ARGV[i + 2], ARGV[i])
end
"""
_CLAIM = "for _, name in ipairs(ARGV) do claim(name) end"
_FORGET = """
for _, name in ipairs(ARGV) do
  if redis.call('ZREM', busy, name) == 1 then count(name, 0) end
end
"""
_RESTAMP = "for i = 1, #ARGV, 2 do redis.call('ZADD', order, 'XX', ARGV[i + 1], ARGV[i]) end"
_NEWEST = "return tonumber(redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2])"


class SizeLimit:
    """Reserves room on the server, and evicts the blocks with the lowest stamps to make it."""

    def __init__(
        self,
        size: int,
        command: Callable[..., Awaitable[Any]],
        unlink: Callable[[Sequence[str]], Awaitable[object]],
    ) -> None:
        self._size, self._command, self._unlink = size, command, unlink

    async def reserve(self, sizes: Sequence[tuple[str, int]]) -> int:
        """Counts new blocks and marks them busy. Returns how many it evicted to make room."""
        victims: list[str] = []
        evicted, deadline = 0, time.monotonic() + remote.RESERVE_SECONDS
        while (
            reply := await self._run(_RESERVE, [(self._size, len(victims)), victims, *sizes])
        ) != 1:
            await self._unlink(victims := [name.decode() for name in reply])
            evicted += len(victims)
            if not victims:
                if time.monotonic() > deadline:
                    raise remote.no_room()
                await asyncio.sleep(random.uniform(0, 0.05))
        return evicted

    async def commit(self, sizes_and_stamps: Sequence[tuple[str, int, int]]) -> None:
        """Marks reserved blocks as written, and gives them their place in the eviction order."""
        await self._run(_COMMIT, sizes_and_stamps)

    async def restamp(self, stamps: Sequence[tuple[str, int]]) -> None:
        await self._run(_RESTAMP, stamps)

    async def newest_stamp(self) -> int:
        return int(await self._run(_NEWEST, []) or 0)

    async def delete(self, names: Sequence[str]) -> None:
        await self._run(_CLAIM, [names])
        await self._unlink(names)
        await self._run(_FORGET, [names])

    async def _run(self, script: str, rows: Sequence[Sequence[object]]) -> Any:
        arguments = (each for row in rows for each in row)
        return await self._command("EVAL", _HEAD + script, 3, SIZES, _ORDER, _BUSY, *arguments)
