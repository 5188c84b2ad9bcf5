"""The few S3 requests that the backend makes. Each raises OSError, after retries with backoff."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, PreconditionError
from obstore.store import S3Store

from tierd.runtime.workers import Workers
from tierd.tiers.shared.remote import Slots, fill, joined, split

PAGE = 1000  # keys in one listing, and the most that DeleteObjects takes
_PART_BYTES = 16 << 20
_COPY_BYTES = 1 << 20  # on the event loop
_ADVICE = {
    "301": "set the bucket's region",
    "403": "check the keys, and allow s3:GetObject, PutObject, DeleteObject and ListBucket; "
    "without the last, S3 answers 403 for an absent object",
}


class Head(NamedTuple):
    size: int = 0
    note: int | None = None  # a number that was stored in its metadata
    modified: int = 0  # microseconds since the Unix epoch


class Bucket:
    store: S3Store  # once open

    def __init__(self) -> None:
        self.threads = Workers("shared-s3", 2)
        self._looks, self._reads, self._writes = Slots(64), Slots(16), Slots(16)

    async def head(self, key: str) -> Head:
        async with self._looks.take():
            with _as_os_error(), suppress(FileNotFoundError):
                found = await self.store.get_async(key, options={"head": True})
                meta, note = found.meta, found.attributes.get("tierd", "")
                modified = int(meta["last_modified"].timestamp() * 1e6)
                return Head(meta["size"], int(note) if note.isdecimal() else None, modified)
        return Head()

    async def read(self, key: str, buffers: Sequence[memoryview]) -> int:
        rest, done = [each for each in buffers if each], 0
        async with self._reads.take():
            with _as_os_error(), suppress(FileNotFoundError):
                async for data in (await self.store.get_async(key)).stream(_COPY_BYTES):
                    done += (count := fill(rest, memoryview(data)))
                    if count < len(data):
                        break
                return done
        return 0

    async def write(self, key: str, buffers: Sequence[memoryview], note: int) -> None:
        """A large object goes in parts, so that only a few are copied at a time."""
        parts = split(buffers, _PART_BYTES)

        async def copies() -> AsyncIterator[Any]:
            for part in parts:
                yield await self.threads.run(joined, part)

        async with self._writes.take():
            body: Any = copies() if parts[1:] else await self.threads.run(joined, buffers)
            with _as_os_error():
                await self.store.put_async(
                    key,
                    body,
                    attributes={"tierd": str(note)},
                    use_multipart=len(parts) > 1,
                    chunk_size=_PART_BYTES,
                    max_concurrency=2,
                )

    async def load(self, key: str) -> tuple[bytes, str | None]:
        """A small object and its ETag, which is None if it is absent."""
        async with self._looks.take():
            with _as_os_error(), suppress(FileNotFoundError):
                found = await self.store.get_async(key)
                tag = found.meta["e_tag"]
                return bytes(await found.buffer_async()), tag
        return b"", None

    async def swap(self, key: str, tag: str | None, body: bytes, note: int = 0) -> bool:
        """Writes it, unless someone else has since `load` gave this ETag."""
        mode: Any = {"e_tag": tag} if tag else "create"
        with _as_os_error(), suppress(AlreadyExistsError, PreconditionError):
            await self.store.put_async(key, body, mode=mode, attributes={"tierd": str(note)})
            return True
        return (await self.load(key))[0] == body  # a retry is refused if the first try took effect

    async def delete(self, keys: Sequence[str]) -> None:
        """Raises for a key that failed, though S3 reports that in a reply with status 200."""
        for start in range(0, len(keys), PAGE):
            with _as_os_error():
                await self.store.delete_async(list(keys[start : start + PAGE]))

    async def pages(self, folder: str, after: str) -> AsyncIterator[dict[str, int]]:
        """Sizes by key, in order."""
        with _as_os_error():
            async for page in self.store.list(folder, offset=after, chunk_size=PAGE):
                yield {each["path"]: each["size"] for each in page}


async def attempts() -> AsyncIterator[None]:
    """The turns of a loop that loads and swaps until it wins."""
    for number in range(30):
        yield
        await asyncio.sleep(random.uniform(0, min(0.005 * 2**number, 0.5)))
    raise OSError("S3 keeps refusing conditional writes: too many nodes for this shared.size?")


@contextmanager
def _as_os_error() -> Iterator[None]:
    """S3's replies quote the request, session token included, so only their codes are kept."""
    try:
        yield
    except Exception as error:  # obstore raises several built-in kinds, and one for a panic
        text = str(error)
        if status := re.search(r"status code: ((\d+)[\w ]*)", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            problem = f"S3 answered {status[1]}{f' ({code[1]})' if code else ''}"
            if advice := _ADVICE.get(status[2]):
                problem += f": {advice}"
        elif "redirect" in text:
            problem = f"S3 answered with a redirect: {_ADVICE['301']}"
        else:
            causes = re.findall(r'message: "([^"]+)"|\b(TimedOut|InvalidCertificate)\b', text)
            problem = text.partition("\n")[0].partition("<")[0][:300]
            problem += f" ({''.join(causes[-1])})" if causes else ""
        raise OSError(problem) from None
