"""Keeps a bucket within shared.size while many nodes write to it, without listing the bucket.

The size is divided among ledgers. A ledger is a small object that lists about 512 MiB of blocks,
and is changed by conditional writes. A batch reads two ledgers at random, takes the one with more
room or older blocks, and evicts that ledger's oldest blocks. So the cost of a write does not grow
with the bucket, writers seldom collide, and there is no lock.

A block is listed from before it is written until after it is deleted. A crash therefore leaves only
entries for absent blocks, which are evicted like any others.
"""

import asyncio
import random
import secrets
import time
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from itertools import cycle, islice
from typing import NamedTuple

from tierd.tiers.shared import remote
from tierd.tiers.shared.s3.bucket import Bucket, attempts

_LEDGER_BYTES = 512 << 20  # The largest block must fit in one ledger's share.
_MAX_ENTRIES = 8192
_ENTRY_BYTES = 256
_SAMPLE = 128  # The used bytes are estimated from at most this many ledgers.


class Entry(NamedTuple):
    """What a ledger records about one block."""

    size: int
    stamp: int
    busy_until: int = 0  # Until this Unix time it is being written, so evicting it frees nothing.


Entries = dict[str, Entry]


class _Ledger(NamedTuple):
    """One ledger's entries, and the ETag that it had when it was loaded."""

    number: int
    etag: str | None
    entries: Entries


def block_key(name: str) -> str:
    return f"blocks/{name}"


class Ledgers:
    """Reads and changes a bucket's ledgers. A block that it takes off a ledger is deleted first."""

    def __init__(self, bucket: Bucket, size: int) -> None:
        self.oldest = 0  # This is the lowest stamp in the ledger that took the last batch.
        self._bucket = bucket
        self._count = max(1, size // _LEDGER_BYTES)
        self._limit = size // self._count
        self._min_charge = self._limit // _MAX_ENTRIES
        self._restamps = remote.RequestLimit(8)
        self._used: dict[int, int] = {}
        self._sample = cycle(random.sample(range(self._count), min(self._count, _SAMPLE)))

    async def reserve(self, new: Entries) -> tuple[int, int]:
        """Lists new blocks as busy. Returns the ledger's number and how many blocks it evicted."""
        busy_until = int(time.time()) + remote.WRITE_SECONDS
        new = {name: entry._replace(busy_until=busy_until) for name, entry in new.items()}
        evicted: set[str] = set()
        deadline = time.monotonic() + remote.RESERVE_SECONDS
        while time.monotonic() < deadline:
            two = random.sample(range(self._count), min(self._count, 2))
            choices = await remote.all_of(map(self._load, two))
            plans = [plan for each in choices if (plan := self._plan(each, new))]
            if plans:
                _, ledger, victims = min(plans, key=lambda plan: plan[0])
                await self._bucket.delete(list(map(block_key, victims)))
                evicted.update(victims)
                if await self._save(ledger):
                    self.oldest = min(each.stamp for each in ledger.entries.values())
                    return ledger.number, len(evicted)
            await asyncio.sleep(random.uniform(0, 0.05))
        raise remote.no_room()

    async def commit(self, number: int, new: Entries) -> None:
        """Lists the blocks as written, also any that were evicted during a slow write."""
        await self._change(number, lambda entries: entries | new)

    async def restamp(self, number: int, stamps: Mapping[str, int]) -> None:
        def change(entries: Entries) -> Entries:
            listed = stamps.keys() & entries.keys()
            return entries | {name: entries[name]._replace(stamp=stamps[name]) for name in listed}

        async with self._restamps.take():
            await self._change(number, change)

    async def remove(self, number: int, chosen: Callable[[str], bool]) -> None:
        await self._change(
            number, lambda entries: {name: e for name, e in entries.items() if not chosen(name)}
        )

    async def in_use(self, surplus: bool = False) -> AsyncIterator[int]:
        """Yields the numbers of the ledgers that list any block.

        With surplus=True it yields only those left over from an earlier, larger shared.size.
        """
        after = _key(self._count - 1) if surplus else "ledgers/-"
        async for page in self._bucket.pages("ledgers", after):
            for key, size in page.items():
                if size and (digits := key.removeprefix("ledgers/")).isdecimal():
                    yield int(digits)

    async def used_bytes(self) -> int:
        """Estimates the total from a sample of the ledgers. Each call rereads two of them."""
        for number in islice(self._sample, min(self._count, 2)):
            self._used[number] = (await self._bucket.head(_key(number))).note or 0
        return sum(self._used.values()) * self._count // len(self._used)

    async def newest_stamp(self) -> int:
        """Returns the highest stamp in one ledger. Batches go to all, so each has recent stamps."""
        entries = (await self._load(random.randrange(self._count))).entries
        return max((each.stamp for each in entries.values()), default=0)

    def _plan(
        self, ledger: _Ledger, new: Entries
    ) -> tuple[tuple[int, int], _Ledger, list[str]] | None:
        """Plans to add `new` to a ledger. Returns None if evicting cannot make enough room.

        Otherwise it returns the plan's rank (the lowest is best), the changed ledger, and the names
        of the blocks to evict.
        """
        entries, now = ledger.entries | new, time.time()
        excess, victims, newest = self._total(entries) - self._limit, [], 0
        if excess > 0:
            idle = sorted((e.stamp, name) for name, e in entries.items() if e.busy_until < now)
            for newest, name in idle:  # noqa: B007
                victims.append(name)
                if (excess := excess - self._charge(entries.pop(name))) <= 0:
                    break
        return None if excess > 0 else ((newest, excess), ledger._replace(entries=entries), victims)

    def _charge(self, entry: Entry) -> int:
        return max(entry.size, self._min_charge) + _ENTRY_BYTES

    def _total(self, entries: Entries) -> int:
        return sum(map(self._charge, entries.values()))

    async def _change(self, number: int, change: Callable[[Entries], Entries]) -> None:
        async for _ in attempts():
            ledger = await self._load(number)
            if (entries := change(ledger.entries)) == ledger.entries:
                return
            await self._bucket.delete([block_key(n) for n in ledger.entries if n not in entries])
            if await self._save(ledger._replace(entries=entries)):
                return

    async def _load(self, number: int) -> _Ledger:
        body, etag = await self._bucket.load(_key(number))
        return _Ledger(number, etag, await self._bucket.threads.run(_decode, body))

    async def _save(self, ledger: _Ledger) -> bool:
        body = await self._bucket.threads.run(_encode, ledger.entries)
        used = self._total(ledger.entries)
        return await self._bucket.write_if_match(_key(ledger.number), ledger.etag, body, used)


def _key(number: int) -> str:
    return f"ledgers/{number:010}"


def _encode(entries: Entries) -> bytes:
    """Serialises a ledger, with a random first line.

    An ETag is a hash of the content, so without that line an old ETag could become valid again.
    """
    lines = [f"{name} {size} {stamp} {busy}" for name, (size, stamp, busy) in entries.items()]
    return zlib.compress("\n".join([secrets.token_hex(8), *lines]).encode(), 1) if lines else b""


def _decode(body: bytes) -> Entries:
    """Parses a ledger. A damaged one counts as empty."""
    try:
        rows = map(str.split, zlib.decompress(body).decode().splitlines()[1:])
        return {name: Entry(int(size), int(stamp), int(busy)) for name, size, stamp, busy in rows}
    except (zlib.error, ValueError):
        return {}
