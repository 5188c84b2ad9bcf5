"""The S3 requests that the backend makes. Each retries with backoff, and then raises OSError."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, PreconditionError
from obstore.store import S3Store

from tierd.runtime.workers import Workers
from tierd.tiers.shared.remote import RequestLimit, fill, joined, split

_PAGE_KEYS = 1000  # A listing returns, and DeleteObjects takes, at most this many keys.
_PART_BYTES = 16 << 20
_READ_CHUNK_BYTES = 1 << 20  # The event loop copies a download in chunks of this size.
_ADVICE = {
    "301": "set the bucket's region",
    "403": "check the keys, and allow s3:GetObject, PutObject, DeleteObject and ListBucket; "
    "without the last, S3 answers 403 for an absent object",
}


class Head(NamedTuple):
    """The answer to a HEAD request. `note` is a number that tierd keeps in the metadata."""

    size: int = 0
    note: int | None = None  # For a block, its ledger's number. For a ledger, its used bytes.
    modified: int = 0  # In microseconds since the Unix epoch.


class Bucket:
    """Sends requests to one bucket, with a limit on how many of each kind are in flight."""

    store: S3Store  # The backend sets this when it opens.

    def __init__(self) -> None:
        self.threads = Workers("shared-s3", 2)
        self._lookups = RequestLimit(64)
        self._reads, self._writes = RequestLimit(16), RequestLimit(16)

    async def head(self, key: str) -> Head:
        async with self._lookups.take():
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
                async for data in (await self.store.get_async(key)).stream(_READ_CHUNK_BYTES):
                    done += (count := fill(rest, memoryview(data)))
                    if count < len(data):
                        break
                return done
        return 0

    async def write(self, key: str, buffers: Sequence[memoryview], note: int) -> None:
        """Uploads an object. A large one goes in parts, so that only a few are copied at a time."""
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
        """Returns a small object's bytes and its ETag. The ETag is None if the object is absent."""
        async with self._lookups.take():
            with _as_os_error(), suppress(FileNotFoundError):
                found = await self.store.get_async(key)
                etag = found.meta["e_tag"]
                return bytes(await found.buffer_async()), etag
        return b"", None

    async def write_if_match(self, key: str, etag: str | None, body: bytes, note: int = 0) -> bool:
        """Writes the object if it still has the ETag that `load` gave, and says whether it did."""
        mode: Any = {"e_tag": etag} if etag else "create"
        with _as_os_error(), suppress(AlreadyExistsError, PreconditionError):
            await self.store.put_async(key, body, mode=mode, attributes={"tierd": str(note)})
            return True
        return (await self.load(key))[0] == body  # S3 refuses a retry if the first try succeeded.

    async def delete(self, keys: Sequence[str]) -> None:
        """Deletes the keys. Raises if one fails, even though S3 then answers with status 200."""
        for start in range(0, len(keys), _PAGE_KEYS):
            with _as_os_error():
                await self.store.delete_async(list(keys[start : start + _PAGE_KEYS]))

    async def pages(self, folder: str, after: str) -> AsyncIterator[dict[str, int]]:
        """Lists the keys in `folder` that follow `after`, in order and with their sizes."""
        with _as_os_error():
            async for page in self.store.list(folder, offset=after, chunk_size=_PAGE_KEYS):
                yield {each["path"]: each["size"] for each in page}


async def attempts() -> AsyncIterator[None]:
    """Paces the retries of a conditional write, with backoff. Raises after the last attempt."""
    for number in range(30):
        yield
        await asyncio.sleep(random.uniform(0, min(0.005 * 2**number, 0.5)))
    raise OSError("S3 keeps refusing conditional writes: too many nodes for this shared.size?")


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Turns every exception into an OSError that is safe to log.

    S3's replies quote the request, session token included, so only their codes are kept.
    """
    try:
        yield
    except Exception as error:  # obstore raises several built-in types, and one for a Rust panic.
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
