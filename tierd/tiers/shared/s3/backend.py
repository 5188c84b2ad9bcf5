"""The s3:// backend, for any S3 store that honours conditional writes.

It keeps these keys under the URL's prefix:

FORMAT          the version of this layout
blocks/NAME     an object; its metadata gives the number of the ledger that lists it
ledgers/NUMBER  a list of objects with their sizes and stamps; see ledgers.py
purges/SCOPE    a generation
"""

import secrets
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import starmap, takewhile

from tierd.core.errors import StartError
from tierd.tiers.shared.base import MAX_SAMPLED_GROUPS, Backend, Object, Samples, without_secrets
from tierd.tiers.shared.remote import all_of
from tierd.tiers.shared.s3.bucket import Bucket, attempts
from tierd.tiers.shared.s3.ledgers import Entry, Ledgers, block_key
from tierd.tiers.shared.s3.location import Location

FORMAT = "tierd s3 format 1"
_MAX_STAMPS = 32_768


class S3Backend(Backend):
    """Stores each object under a key of its own, and evicts with the help of `Ledgers`."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        self._location, self._bucket = Location(url), Bucket()
        self._ledgers = Ledgers(self._bucket, size)
        self._stamps = OrderedDict[str, int]()  # These are the stamps that this node last stored.
        self._surplus: list[int] | None = None
        self._checked, self._check_key = False, f"check-{secrets.token_hex(8)}"

    async def open(self) -> None:
        self._bucket.store = await self._bucket.threads.run(self._location.connect)
        self._surplus = None
        body, etag = await self._bucket.load("FORMAT")
        if etag and (found := body.decode(errors="replace").strip()) != FORMAT:
            raise StartError(
                f"shared.url {without_secrets(self.url)} holds {found[:40]!r}, but this version "
                f"reads {FORMAT!r}. It is left intact: run the tierd that wrote it, or choose "
                "another prefix"
            )
        if not self._checked:
            await self._check_conditional_writes()
        if not etag:
            await self._bucket.write_if_match("FORMAT", None, f"{FORMAT}\n".encode())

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
            with suppress(OSError):  # They stay listed, since a failed request may yet take effect.
                await self._ledgers.commit(number, new)
            raise
        await self._ledgers.commit(number, new)
        self._remember_stamps({each.name: each.stamp for each in objects})
        return evicted

    async def touch(self, stamps: Sequence[tuple[str, int]]) -> None:
        """Restamps only objects that are past the first quarter of their time to eviction.

        The others are skipped because each request costs money.
        """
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
        self._remember_stamps(due)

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

    async def samples(self, prefix: str) -> list[str]:
        """Lists one page at a time, and then skips the rest of the page's last group."""
        samples, after = Samples(), prefix
        for _ in range(MAX_SAMPLED_GROUPS):
            page: dict[str, int] = await anext(self._bucket.pages("blocks", block_key(after)), {})
            names = [key.removeprefix("blocks/") for key in page]
            samples.add(name for name in names if name.startswith(prefix))
            if not (names and names[-1].startswith(prefix)):
                break
            after = max(names[-1], names[-1].rpartition("-")[0] + "-g")  # No name has a g.
        return samples.names

    async def all_names(self) -> AsyncIterator[list[str]]:
        async for page in self._bucket.pages("blocks", after=block_key("0")):
            yield [key.removeprefix("blocks/") for key in page]

    async def generations(self, scopes: Sequence[str]) -> list[int]:
        unique = list(set(scopes))
        found = dict(zip(unique, await all_of(map(self._generation, unique))))
        return [found[scope][0] for scope in scopes]

    async def raise_generation(self, scope: str, at_least: int) -> None:
        key, body = f"purges/{scope}", b"%d\n" % at_least
        async for _ in attempts():
            number, etag = await self._generation(scope)
            if number >= at_least or await self._bucket.write_if_match(key, etag, body):
                return

    async def used_bytes(self) -> int:
        return await self._ledgers.used_bytes()

    async def newest_stamp(self) -> int:
        return await self._ledgers.newest_stamp()

    async def _check_conditional_writes(self) -> None:
        key, wrong_etags = self._check_key, (None, f'"{0:032}"')
        await self._bucket.write_if_match(key, None, b"1")
        ignored = [await self._bucket.write_if_match(key, etag, b"2") for etag in wrong_etags]
        await self._bucket.delete([key])
        if any(ignored):
            raise StartError(
                f"the server of shared.url {without_secrets(self.url)} ignores If-Match or "
                "If-None-Match on writes, which tierd needs to keep shared.size: upgrade it"
            )
        self._checked = True

    async def _generation(self, scope: str) -> tuple[int, str | None]:
        """Returns a scope's generation and the ETag of the object that records it."""
        body, etag = await self._bucket.load(key := f"purges/{scope}")
        if not etag or (body.strip().isdigit() and len(body) < 20):
            return int(body or 0), etag
        # A damaged object must not read as "never purged", so its modification time stands in.
        return (await self._bucket.head(key)).modified, etag

    async def _shrink(self) -> None:
        """Empties one of the ledgers that are left over from an earlier, larger shared.size."""
        if self._surplus is None:
            self._surplus = [number async for number in self._ledgers.in_use(surplus=True)]
        if self._surplus:
            await self._ledgers.remove(self._surplus.pop(), lambda _: True)

    def _remember_stamps(self, stamps: dict[str, int]) -> None:
        self._stamps.update(stamps)
        while len(self._stamps) > _MAX_STAMPS:
            self._stamps.popitem(last=False)
