"""s3://, for any S3 store that honours conditional writes. Under the URL's prefix:

FORMAT          the version
blocks/NAME     an object; its metadata gives the number of the ledger that lists it
ledgers/NUMBER  sizes and stamps, which keep the limit
purges/SCOPE    a generation
"""

import secrets
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap, takewhile

from tierd.core.errors import StartError
from tierd.tiers.shared.base import Backend, Object, without_secrets
from tierd.tiers.shared.remote import all_of
from tierd.tiers.shared.s3.bucket import Bucket, attempts
from tierd.tiers.shared.s3.ledgers import Entry, Ledgers, block_key
from tierd.tiers.shared.s3.location import Location

FORMAT = "tierd s3 format 1"
_MAX_STAMPS = 32_768


class S3Backend(Backend):
    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        self._location, self._bucket = Location(url), Bucket()
        self._ledgers = Ledgers(self._bucket, size)
        self._stamps = OrderedDict[str, int]()  # those that this node last stored
        self._surplus: list[int] | None = None
        self._checked, self._check_key = False, f"check-{secrets.token_hex(8)}"

    async def open(self) -> None:
        self._bucket.store = await self._bucket.threads.run(self._location.connect)
        self._surplus = None
        body, tag = await self._bucket.load("FORMAT")
        if tag and (found := body.decode(errors="replace").strip()) != FORMAT:
            raise StartError(
                f"shared.url {without_secrets(self.url)} holds {found[:40]!r}, but this version "
                f"reads {FORMAT!r}. It is left intact: run the tierd that wrote it, or choose "
                "another prefix"
            )
        if not self._checked:
            await self._check_conditional_writes()
        if not tag:
            await self._bucket.swap("FORMAT", None, f"{FORMAT}\n".encode())

    async def sizes(self, names: Sequence[str]) -> list[int]:
        return [head.size for head in await all_of(map(self._bucket.head, map(block_key, names)))]

    async def read(self, name: str, buffers: Sequence[memoryview]) -> int:
        return await self._bucket.read(block_key(name), buffers)

    async def write(self, objects: Sequence[Object]) -> int:
        await self._shrink()
        new = {each.name: Entry(sum(map(len, each.buffers)), each.stamp) for each in objects}
        number, evicted = await self._ledgers.reserve(new)
        try:
            await all_of(self._bucket.write(block_key(o.name), o.buffers, number) for o in objects)
        except OSError:
            with suppress(OSError):  # they stay listed: a request that failed may yet take effect
                await self._ledgers.settle(number, new)
            raise
        await self._ledgers.settle(number, new)
        self._remember({each.name: each.stamp for each in objects})
        return evicted

    async def touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        """Requests cost money, so it skips what is still in the newest quarter of its life."""
        due = {
            name: stamp
            for name, stamp in stamps
            if not self._ledgers.oldest
            or stamp - self._stamps.get(name, 0) > (stamp - self._ledgers.oldest) // 4
        }
        by_ledger = defaultdict[int, dict[str, int]](dict)
        for name, head in zip(due, await all_of(map(self._bucket.head, map(block_key, due)))):
            if head.note is not None:
                by_ledger[head.note][name] = due[name]
        await all_of(starmap(self._ledgers.restamp, by_ledger.items()))
        self._remember(due)

    async def delete(self, name: str) -> None:
        head = await self._bucket.head(block_key(name))
        await self._bucket.delete([block_key(name)])
        if head.note is not None:
            await self._ledgers.remove(head.note, name.__eq__)

    async def delete_prefix(self, prefix: str) -> None:
        start, deleted = block_key(prefix), False
        async for page in self._bucket.pages("blocks", after=start):
            await self._bucket.delete(keys := list(takewhile(lambda k: k.startswith(start), page)))
            deleted |= bool(keys)
            if len(keys) < len(page):
                break
        if deleted:
            async for number in self._ledgers.in_use():
                await self._ledgers.remove(number, lambda name: name.startswith(prefix))

    async def generations(self, scopes: Sequence[str]) -> list[int]:
        unique = list(set(scopes))
        found = dict(zip(unique, await all_of(map(self._generation, unique))))
        return [found[scope][0] for scope in scopes]

    async def raise_generation(self, scope: str, at_least: int) -> None:
        async for _ in attempts():
            number, tag = await self._generation(scope)
            if number >= at_least or await self._bucket.swap(
                f"purges/{scope}", tag, b"%d\n" % at_least
            ):
                return

    async def used_bytes(self) -> int:
        return await self._ledgers.used_bytes()

    async def newest_stamp(self) -> int:
        return await self._ledgers.newest_stamp()

    async def _check_conditional_writes(self) -> None:
        await self._bucket.swap(key := self._check_key, None, b"1")
        ignored = [await self._bucket.swap(key, tag, b"2") for tag in (None, f'"{0:032}"')]
        await self._bucket.delete([key])
        if any(ignored):
            raise StartError(
                f"the server of shared.url {without_secrets(self.url)} ignores If-Match or "
                "If-None-Match on writes, which tierd needs to keep shared.size: upgrade it"
            )
        self._checked = True

    async def _generation(self, scope: str) -> tuple[int, str | None]:
        body, tag = await self._bucket.load(key := f"purges/{scope}")
        if not tag or (body.strip().isdigit() and len(body) < 20):
            return int(body or 0), tag
        # A damaged one must not read as "never purged". Its own time is as good a generation.
        return (await self._bucket.head(key)).modified, tag

    async def _shrink(self) -> None:
        """Empties one of the ledgers that a larger shared.size has left behind."""
        if self._surplus is None:
            self._surplus = [number async for number in self._ledgers.in_use(surplus=True)]
        if self._surplus:
            await self._ledgers.remove(self._surplus.pop(), lambda _: True)

    def _remember(self, stamps: dict[str, int]) -> None:
        self._stamps.update(stamps)
        while len(self._stamps) > _MAX_STAMPS:
            self._stamps.popitem(last=False)
