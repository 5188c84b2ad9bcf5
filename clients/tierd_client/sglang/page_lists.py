"""Finds a chunk from its first pages, for a prompt that ends or branches before its last one.

A chunk is stored under its last page's key, which such a prompt does not have. So each chunk has a
*page list*: a small block that holds its pages' keys, under the key of its first page. If another
chunk's list has taken that key, the list goes under the first page at which the two chunks differ.

A list is only a hint. Its reader asks the daemon whether the chunk exists, and a load checks the
keys inside the chunk. A list that is lost, slow or wrong thus shortens a hit, and does no more.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from tierd_client.adapter.misses import log_miss, submit
from tierd_client.blocks import Blocks
from tierd_client.errors import TierdError
from tierd_client.sglang.pages import KEY_BYTES, Call

_MAX_RENEWALS_WAITING = 256

PageList = tuple[bytes, ...]
T = TypeVar("T")


class PageLists:
    """Reads and writes the lists of one namespace, and never makes its caller wait for long.

    A list may lie on a slower tier than the chunks before it. So the calls run on threads of their
    own, and a caller goes on without the answer after `patience` seconds.
    """

    def __init__(self, blocks: Blocks, patience: float) -> None:
        self.blocks, self._patience = blocks, patience
        self._size = blocks.block_bytes // KEY_BYTES
        self._threads = ThreadPoolExecutor(4, "tierd-lists")
        self._renewer = ThreadPoolExecutor(1, "tierd-renew")
        self._renewals: set[Future[None]] = set()
        self._overdue: dict[str, Future[Any]] = {}

    def find(self, keys: Sequence[bytes], request_id: str | None, began: float) -> list[PageList]:
        """Returns the lists under any of these keys. Patience counts from when the lookup began."""

        def read() -> list[PageList]:
            tiers = self.blocks.lookup(keys, request_id=request_id).tiers
            return self._get([key for key, tier in zip(keys, tiers) if tier], request_id)

        return self._run("find", read, began + self._patience - time.monotonic()) or []

    def add(self, chunks: Sequence[PageList], parent: bytes | None, call: Call) -> None:
        """Lists consecutive chunks. `parent` is the first page of the chunk before them."""
        if chunks:
            seconds = min(self._patience, (call.deadline - time.monotonic()) / 2)
            self._run("add", partial(self._write, chunks, parent, call.request_id), seconds)

    def renew(self, chunks: Sequence[PageList], request_id: str | None) -> None:
        """Uses or rewrites loaded chunks' lists in the background, which delays their eviction."""
        if chunks and len(self._renewals) < _MAX_RENEWALS_WAITING:
            write = partial(_attempt, partial(self._write, chunks, None, request_id))
            self._renewals.add(renewal := submit(self._renewer, write))
            renewal.add_done_callback(self._renewals.discard)

    def close(self) -> None:
        for threads in (self._threads, self._renewer):
            threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, kind: str, work: Callable[[], T], seconds: float) -> T | None:
        """Skips the work while the last of its kind is overdue, so that no queue builds up."""
        if (last := self._overdue.get(kind)) and not last.done():
            return None
        future = submit(self._threads, partial(_attempt, work))
        if wait([future], max(0, seconds)).not_done:
            self._overdue[kind] = future
            return None
        return None if isinstance(future.exception(), TierdError) else future.result()

    def _write(
        self, chunks: Sequence[PageList], parent: bytes | None, request_id: str | None
    ) -> None:
        if any(len(key) != KEY_BYTES for chunk in chunks for key in chunk):
            return
        firsts = [chunk[0] for chunk in chunks]
        found = self._get(firsts, request_id)
        if rest := chunks[len(found) :]:
            data = b"".join(key for chunk in rest for key in chunk)
            parent = firsts[len(found) - 1] if found else parent
            self.blocks.put(firsts[len(found) :], data, parent, request_id=request_id)
        for chunk, other in zip(chunks, found):
            self._branch(chunk, other, request_id)

    def _branch(self, chunk: PageList, other: PageList, request_id: str | None) -> None:
        """Follows the lists that share pages with `chunk`, and stores it where they leave it."""
        taken = 0
        for at in range(1, self._size - 1):  # A prompt that has the last page needs no list.
            if chunk[at] == other[at]:
                continue
            if not (found := self._get([chunk[at]], request_id)):
                self.blocks.put([chunk[at]], b"".join(chunk), chunk[taken], request_id=request_id)
                return
            taken, other = at, found[0]

    def _get(self, keys: Sequence[bytes], request_id: str | None) -> list[PageList]:
        data = bytearray(len(keys) * self.blocks.block_bytes)
        count = self.blocks.get(keys, data, request_id=request_id) if keys else 0
        pages = [bytes(data[at : at + KEY_BYTES]) for at in range(0, len(data), KEY_BYTES)]
        return [tuple(pages[at * self._size : (at + 1) * self._size]) for at in range(count)]


def _attempt(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except TierdError as error:
        log_miss(error)
        return None
