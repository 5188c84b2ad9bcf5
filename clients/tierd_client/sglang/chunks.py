"""Stores one pool's pages in chunks, although SGLang's calls begin and end at any page.

A chunk is `size` pages, from a multiple of `size` in the prompt, under its last page's key. Pages
that fill no chunk are stored singly. Only a store knows its place in the prompt: the `prefix_keys`
of a read leave out the node that it continues. A prompt that has only the first pages of a chunk
finds it through `page_lists`.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import NamedTuple

from tierd_client.blocks import Blocks, Found
from tierd_client.errors import TierdError
from tierd_client.sglang.page_lists import PageList, PageLists
from tierd_client.sglang.pages import Call, Page, PageMover

_REMEMBERED_PAGES = 1 << 18
_REMEMBERED_GONE = 4096


class PoolLookup(NamedTuple):
    """The result of a lookup in one pool. `cold` has the blocks to promote for its leading run."""

    pages: Found
    cold: list[tuple[Blocks, list[bytes]]]


class Query(NamedTuple):
    """What one lookup from SGLang gives to each pool. The keys `before` may have gaps."""

    before: Sequence[str]
    request_id: str | None
    began: float


class _Search:
    """One lookup's answer so far: for each page, its tier and the block that holds it."""

    def __init__(self, pool: "ChunkedPool", keys: Sequence[bytes], request_id: str | None) -> None:
        self.keys, self.request_id = keys, request_id
        self.tiers: list[str | None] = [None] * len(keys)
        self.chunks: list[PageList] = []  # The keys of each found chunk's last pages.
        self.gone: list[PageList] = []  # These lists have some of the pages, but no chunk.
        self._single, self._whole, self._size = pool.single, pool.whole, pool.size
        self._sources: dict[int, tuple[Blocks, bytes]] = {}
        self._seconds = 0.0

    def missing(self) -> list[int]:
        return [page for page, tier in enumerate(self.tiers) if not tier]

    def ask_likely(self) -> bool:
        """Asks for few keys, since the daemon counts each absent one as a miss.

        Returns whether that found the whole leading run.
        """
        size, count = self._size, len(self.keys)
        if ends := self._ask(self._whole, range(min(size, count))):
            self._ask(self._whole, range(ends[0] + size, count, size))
        self._ask(self._single, tail := self.missing()[:size])
        return not all(self.tiers[at] for at in (tail if ends else tail[:1]))

    def ask_all(self) -> None:
        if self._size > 1:
            self._ask(self._whole, self.missing())
        self._ask(self._single, self.missing())

    def ask_inside(self, chunks: Iterable[PageList], pages: range) -> int:
        """Finds missing `pages` in other prompts' chunks. Returns the end of those found, or 0."""
        wanted = {self.keys[page]: page for page in pages if not self.tiers[page]}
        held = {each: [wanted[key] for key in each if key in wanted] for each in chunks}
        useful = sorted(filter(held.__getitem__, held), key=lambda each: -len(held[each]))
        end = 0
        for chunk, tier in zip(useful, self._look_up(self._whole, [each[-1] for each in useful])):
            if tier and (new := [page for page in held[chunk] if not self.tiers[page]]):
                self._found(new, tier, self._whole, chunk)
                end = max(end, new[-1] + 1)
            elif not tier:
                self.gone.append(chunk)
        return end

    def result(self) -> PoolLookup:
        tiers = self.tiers
        prefix = tiers.index(None) if None in tiers else len(tiers)
        cold = dict.fromkeys(self._sources[page] for page in range(prefix) if tiers[page] != "ram")
        split = [(at, [key for of, key in cold if of is at]) for at in (self._single, self._whole)]
        return PoolLookup(Found(prefix, tiers, self._seconds), [each for each in split if each[1]])

    def _ask(self, blocks: Blocks, ends: Sequence[int]) -> list[int]:
        """Looks for blocks that end at these pages, and returns the pages at which one does."""
        tiers = self._look_up(blocks, [self.keys[end] for end in ends])
        hits = {end: tier for end, tier in zip(ends, tiers) if tier}
        for end, tier in hits.items():
            start = max(0, end + 1 - self._size) if blocks is self._whole else end
            self._found(range(start, end + 1), tier, blocks, tuple(self.keys[start : end + 1]))
        return list(hits)

    def _look_up(self, blocks: Blocks, keys: list[bytes]) -> list[str | None]:
        if not keys:
            return []
        found = blocks.lookup(keys, request_id=self.request_id)
        self._seconds += found.load_seconds
        return found.tiers

    def _found(self, pages: Iterable[int], tier: str, blocks: Blocks, keys: PageList) -> None:
        for page in pages:
            self.tiers[page], self._sources[page] = tier, (blocks, keys[-1])
        if blocks is self._whole:
            self.chunks.append(keys)


class ChunkedPool:
    """Looks up, loads and stores one pool's pages, in a namespace of chunks and one of single
    pages.

    It remembers each page's chunk and its position there, since a load that ends inside a chunk is
    not given that chunk's key.
    """

    def __init__(
        self, pages: PageMover, single: Blocks, whole: Blocks, lists: PageLists, size: int
    ) -> None:
        self.pages, self.single, self.whole, self.size = pages, single, whole, size
        self.namespaces = (single, whole, lists.blocks)
        self._lists = lists
        self._places: OrderedDict[bytes, tuple[PageList, int]] = OrderedDict()
        self._gone: OrderedDict[bytes, PageList] = OrderedDict()  # By the key of the first page.
        self._lock = threading.Lock()

    def look_up(self, keys: Sequence[bytes], query: Query) -> PoolLookup:
        """Finds the tier of each page of the leading run, and maybe of later ones."""
        search = _Search(self, keys, query.request_id)
        if self.size == 1 or not search.ask_likely():
            search.ask_all()
        while self.size > 1 and (missing := search.missing()):
            end = self._ask_inside(search, missing[0], query)
            if not end or end == len(keys) or not search.tiers[missing[0]]:
                break
            if not search.tiers[end] and end < missing[0] + self.size:
                break  # The prompt leaves the stored ones here.
            search.ask_all()
        return self._finish(search)

    def look_up_sparse(self, keys: Sequence[bytes], reach: int, query: Query) -> PoolLookup:
        """Finds each page's tier, in a pool that has gaps. No hit can go beyond `reach` pages."""
        search = _Search(self, keys, query.request_id)
        search.ask_all()
        if last := [page for page in search.missing() if reach - self.size < page < reach]:
            self._ask_inside(search, last[0], query)
        return self._finish(search)

    def load(self, pages: list[Page], call: Call) -> int:
        """Returns how many leading pages arrived."""
        done = self._load_known(pages, call)
        with suppress(TierdError):  # The load has met and logged the same error.
            while done < len(pages) and self.size > 1:  # SGLang may load without a lookup.
                query = Query((), call.request_id, time.monotonic())
                found = self.look_up([page.key for page in pages[done:]], query)
                if not (count := found.pages.prefix and self._load_known(pages[done:], call)):
                    break
                done += count
        with self._lock:
            places = filter(None, (self._places.get(page.key) for page in pages[:done]))
            loaded = {chunk[-1]: chunk for chunk, _ in places if len(chunk) == self.size}
        self._lists.renew(list(loaded.values()), call.request_id)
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
        count = self.pages.store(self.whole, keys, chunks, parent, call)
        stored = [tuple(page.key for page in chunk) for chunk in chunks[:count]]
        for chunk, each in zip(chunks, stored):
            self._remember(each)
            self._store_singly(chunk[: self._hidden_pages(each)], None, call)
        done += count * size
        if count == len(chunks):
            done += self._store_singly(pages[done:], None, call)
        previous = bytes.fromhex(before[start - size]) if start else None
        self._lists.add(stored, previous, call)
        return max(0, done - len(head))

    def close(self) -> None:
        self.pages.close()
        self._lists.close()

    def _ask_inside(self, search: _Search, gap: int, query: Query) -> int:
        """Looks for the page `gap`, and those after it, in chunks that end as other prompts do."""
        keys, first = search.keys, gap + 1 - self.size
        pages = range(gap, min(gap + self.size, len(keys)))
        near = [*map(bytes.fromhex, query.before[first:] if first < 0 else ())]
        near += keys[max(0, first) : gap + self.size - 1]
        with self._lock:
            known = [place[0] for page in pages if (place := self._places.get(keys[page]))]
        listed = self._lists.find(near, query.request_id, query.began)
        return search.ask_inside([*known, *listed], pages)

    def _hidden_pages(self, chunk: PageList) -> int:
        """Counts the first pages of a chunk that are listed only for another one, which is gone.

        A list cannot be replaced, so prompts that branch there find those pages only singly.
        """
        with self._lock:
            other = self._gone.pop(chunk[0], chunk)
        return next((at for at, pair in enumerate(zip(chunk, other)) if pair[0] != pair[1]), 0)

    def _finish(self, search: _Search) -> PoolLookup:
        for chunk in reversed(search.chunks):  # The head is loaded first, so it is forgotten last.
            self._remember(chunk)
        with self._lock:
            self._gone.update((each[0], each) for each in reversed(search.gone))
            while len(self._gone) > _REMEMBERED_GONE:
                self._gone.popitem(last=False)
        return search.result()

    def _store_singly(self, pages: list[Page], parent: bytes | None, call: Call) -> int:
        keys = [page.key for page in pages]
        return self.pages.store(self.single, keys, [[page] for page in pages], parent, call)

    def _load_known(self, pages: list[Page], call: Call) -> int:
        done = 0
        while done < len(pages):
            done += self._load_chunks(pages[done:], call)
            keys, rest = [page.key for page in pages[done:]], [[page] for page in pages[done:]]
            if not (count := self.pages.load(self.single, keys, rest, call)):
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
        for key, own in groupby(places, lambda place: place[0][-1]):
            keys.append(key)
            slots.append({slot: page for _, slot, page in own})
        targets = [[each.get(slot) for slot in range(self.size)] for each in slots]
        return sum(map(len, slots[: self.pages.load(self.whole, keys, targets, call)]))

    def _remember(self, keys: PageList) -> None:
        """Notes the chunk and position of `keys`, which are the last pages of one chunk."""
        with self._lock:
            for slot, key in enumerate(keys, self.size - len(keys)):
                self._places[key] = keys, slot
                self._places.move_to_end(key)
            while len(self._places) > _REMEMBERED_PAGES:
                self._places.popitem(last=False)
