"""Stores one pool's pages in chunks, although SGLang's calls begin and end at any page.

A chunk is `size` pages, from a multiple of `size` in the prompt, under its last page's key. Pages
that fill no chunk are stored singly. Only a store knows its place in the prompt: the `prefix_keys`
of a read leave out the node that it continues.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import NamedTuple

from tierd_client.blocks import Blocks, Found
from tierd_client.errors import TierdError
from tierd_client.sglang.pages import Call, Page, PageMover

_REMEMBERED_PAGES = 1 << 18


class PoolLookup(NamedTuple):
    """The result of a lookup in one pool. `cold` has the blocks to promote for its leading run."""

    pages: Found
    cold: list[tuple[Blocks, list[bytes]]]


class ChunkedPool:
    """Looks up, loads and stores one pool's pages, in a namespace of chunks and one of single
    pages.

    It remembers each page's chunk and its position there, since a load that ends inside a chunk is
    not given that chunk's key.
    """

    def __init__(self, pages: PageMover, single: Blocks, whole: Blocks, size: int) -> None:
        self.pages, self.namespaces, self.size = pages, (single, whole), size
        self._single, self._whole = single, whole
        self._places: OrderedDict[bytes, tuple[bytes, int]] = OrderedDict()
        self._lock = threading.Lock()

    def look_up(self, keys: Sequence[bytes], sparse: bool, request_id: str | None) -> PoolLookup:
        """Finds each page's tier. Unless the pool is `sparse`, it may skip those after a miss."""
        tiers: list[str | None] = [None] * len(keys)
        seconds, sources, size = 0.0, dict[int, tuple[Blocks, bytes]](), self.size
        chunks: list[Sequence[bytes]] = []

        def ask(blocks: Blocks, ends: Sequence[int]) -> list[int]:
            nonlocal seconds
            if not ends or (blocks is self._whole and size == 1):
                return []
            found = blocks.lookup([keys[end] for end in ends], request_id=request_id)
            seconds += found.load_seconds
            hits = {end: tier for end, tier in zip(ends, found.tiers) if tier}
            for end, tier in hits.items():
                start = max(0, end + 1 - size) if blocks is self._whole else end
                for page in range(start, end + 1):
                    tiers[page], sources[page] = tier, (blocks, keys[end])
                if blocks is self._whole:
                    chunks.append(keys[start : end + 1])
            return list(hits)

        def missing() -> list[int]:
            return [page for page, tier in enumerate(tiers) if not tier]

        # The daemon counts each absent key as a miss, so ask first for the few that are likely.
        unsure = sparse or size == 1
        if not unsure:
            if ends := ask(self._whole, range(min(size, len(keys)))):
                ask(self._whole, range(ends[0] + size, len(keys), size))
            ask(self._single, tail := missing()[:size])
            unsure = all(tiers[at] for at in (tail if ends else tail[:1]))
        if unsure:
            ask(self._whole, missing())
            ask(self._single, missing())

        for chunk in reversed(chunks):  # The head is loaded first, so it must be forgotten last.
            self._remember(chunk)
        prefix = tiers.index(None) if None in tiers else len(tiers)
        cold = dict.fromkeys(sources[page] for page in range(prefix) if tiers[page] != "ram")
        by_namespace = [(each, [key for of, key in cold if of is each]) for each in self.namespaces]
        return PoolLookup(Found(prefix, tiers, seconds), [each for each in by_namespace if each[1]])

    def load(self, pages: list[Page], call: Call) -> int:
        """Returns how many leading pages arrived."""
        done = self._load_known(pages, call)
        with suppress(TierdError):  # The load has met and logged the same error.
            while done < len(pages) and self.size > 1:  # SGLang may load without a lookup.
                found = self.look_up([page.key for page in pages[done:]], False, call.request_id)
                if not (count := found.pages.prefix and self._load_known(pages[done:], call)):
                    break
                done += count
        return done

    def store(self, pages: list[Page], before: Sequence[str] | None, call: Call) -> int:
        """Returns how many leading pages were stored. Without the keys `before`, they go singly."""
        size, parent = self.size, bytes.fromhex(before[-1]) if before else None
        if before is None or size == 1 or not pages:
            return self._store_singly(pages, parent, call)
        # SGLang will not offer the chunk's head again. It may lie only in the chunk of a prompt
        # that went on differently, where no lookup of this prompt would find it.
        start = len(before) - len(before) % size
        head = self.pages.spare([bytes.fromhex(key) for key in before[start:]])
        if self._load_known(head, call) == len(head):
            self._store_singly(head, None, call)  # Prompts diverge here, so others may too.
            pages, done = head + pages, 0
            parent = bytes.fromhex(before[start - 1]) if start else None
        else:
            rest, head = size - len(head), []
            if (done := self._store_singly(pages[:rest], parent, call)) < rest:
                return done
            parent = pages[rest - 1].key

        chunks = [pages[at : at + size] for at in range(done, len(pages) - size + 1, size)]
        keys = [chunk[-1].key for chunk in chunks]
        count = self.pages.store(self._whole, keys, chunks, parent, call)
        for chunk in chunks[:count]:
            self._remember([page.key for page in chunk])
        done += count * size
        if count == len(chunks):
            done += self._store_singly(pages[done:], None, call)
        return max(0, done - len(head))

    def _store_singly(self, pages: list[Page], parent: bytes | None, call: Call) -> int:
        keys = [page.key for page in pages]
        return self.pages.store(self._single, keys, [[page] for page in pages], parent, call)

    def _load_known(self, pages: list[Page], call: Call) -> int:
        done = 0
        while done < len(pages):
            done += self._load_chunks(pages[done:], call)
            keys, rest = [page.key for page in pages[done:]], [[page] for page in pages[done:]]
            if not (count := self.pages.load(self._single, keys, rest, call)):
                break
            done += count
        return done

    def _load_chunks(self, pages: list[Page], call: Call) -> int:
        with self._lock:
            known = takewhile(lambda page: page.key in self._places, pages)
            places = [(*self._places[page.key], page) for page in known]
            for _, _, page in places:
                self._places.move_to_end(page.key)
        keys, slots = [], []
        for key, own in groupby(places, lambda place: place[0]):
            keys.append(key)
            slots.append({slot: page for _, slot, page in own})
        targets = [[each.get(slot) for slot in range(self.size)] for each in slots]
        return sum(map(len, slots[: self.pages.load(self._whole, keys, targets, call)]))

    def _remember(self, keys: Sequence[bytes]) -> None:
        """Notes the chunk and position of `keys`, which are the last pages of one chunk."""
        with self._lock:
            for slot, key in enumerate(keys, self.size - len(keys)):
                self._places[key] = keys[-1], slot
                self._places.move_to_end(key)
            while len(self._places) > _REMEMBERED_PAGES:
                self._places.popitem(last=False)
