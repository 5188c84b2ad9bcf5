"""The node's index: from a key to its block's handle, parent and owner.

A block is an integer handle into columns, found through its namespace's sharded dicts. An object
per block would take twice the memory, and one large dict would stall the loop as it resizes. Each
tier keeps what it knows about a block in columns of its own, under the same handle.

An entry lives while a tier of this node stores its block, something holds it, or a child names it
as its parent. So a held handle, and the parent of a stored block, are never reused.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tierd.core.blocks import (
    ONE,
    Fingerprints,
    Generation,
    Handles,
    Mask,
    NamespaceId,
    distinct,
    every,
    fingerprints,
    integers,
    lasting_fingerprints,
    lasting_seed,
    microseconds,
    padded,
    runs,
    unique,
)
from tierd.core.columns import column
from tierd.core.errors import OverLimit, StartError
from tierd.runtime.tasks import Signal
from tierd.v1 import wire

MAX_NAMESPACES = 4096  # Past this, those that were used longest ago are evicted.
MAX_NAMESPACES_AT_ONCE = 16_384  # This also counts those that are pinned or on their way out.
SHARDS = 64
_SCAN_KEYS = 1024
_SCAN_HANDLES = 1 << 18
_MAX_ANCESTORS = 1 << 17  # One `link` follows this many parents at most, which takes about 5 ms.

MAX_PODS = 4096


class Holds(ABC):
    """The daemon's one way to keep a block: a count of those who need it.

    A hold on the index keeps the block's entry, so that its handle stays valid across an `await`.
    A hold on a tier's `Residency` also keeps its bytes from eviction. Copies, reads, write-behind,
    pins and prefetches all keep blocks like this. Use `holding` where the hold ends in the function
    that takes it, and `hold` and `release` where it passes to a queue or to another task.
    """

    @abstractmethod
    def hold(self, handles: Handles) -> None: ...

    @abstractmethod
    def release(self, handles: Handles) -> None: ...

    @contextmanager
    def holding(self, handles: Handles) -> Iterator[None]:
        self.hold(handles)
        try:
            yield
        finally:
            self.release(handles)


class Namespace:
    """A namespace until its purge. After that, the name gets a new object with a new salt.

    The salt is a random number that goes into the disk's checksums, so that blocks from before a
    purge can never pass for later ones.
    """

    def __init__(self, index: "NodeIndex", id: NamespaceId, number: int, salt: int) -> None:
        self._index = index
        self.id = id
        self.number = number
        # A reload can change this number. Whoever counts something under it across an `await` must
        # take that off the number that it was added to.
        self.tenant = index.tenant_number(id.tenant)
        self.salt = salt
        self.block_bytes = id.block_bytes
        self.stride = padded(id.block_bytes)
        self.model = self.key_scheme = ""
        self.traits: dict[str, str] = {}  # What its name stands for, such as the dtype. A label.
        self.created_at = self.used_at = time.monotonic()
        self.purged = False
        self.born = microseconds()
        self.generation: Generation | None = None  # Its blocks' generation, once that is known.
        self.blocks = defaultdict[object, int](int)  # How many each tier's residency has.
        # Not a list: the garbage collector would walk the dicts of thousands of namespaces.
        self._shards = np.array([{} for _ in range(SHARDS)], object)
        self.uses = 0  # Its entries, plus the calls that may add some.
        self.calls = 0  # Only those calls.

    @property
    def is_empty(self) -> bool:
        """Whether it has no entries, so that only open calls keep it."""
        return self.uses == self.calls

    def find(self, keys: Sequence[bytes]) -> Handles:
        shards, mask = self._shards.tolist(), SHARDS - 1
        return integers([shards[hash(key) & mask].get(key, 0) for key in keys], len(keys))

    def shards_of(self, prints: Fingerprints) -> list[dict[bytes, int]]:
        """The dict of each key that has one of these fingerprints."""
        hashes = prints ^ hash(self.id)  # of the keys alone
        shards: list[dict[bytes, int]] = self._shards[hashes & (SHARDS - 1)].tolist()
        return shards

    def scan(self) -> Iterator[list[bytes]]:
        """All keys, in the batches of `NodeIndex.scan`."""
        return (self._index.keys(handles) for _, handles in self._index.scan([self]))


class NodeIndex(Holds):
    """All of this node's entries and namespaces, at most `max_blocks` entries."""

    def __init__(self, max_blocks: int, tenants: Sequence[str] = ()) -> None:
        self.tenants = {name: number for number, name in enumerate(tenants, start=1)}
        self.max_blocks = max_blocks
        # `enter` borrows a handle for every key, known or not.
        self.length = length = max_blocks + wire.MAX_KEYS + 2
        self.count = 0
        self.copies = column(np.uint8, length)  # How many of this node's tiers store the block.
        self.parent = column(np.int32, length)
        self.stride = column(np.int32, length)
        self.fingerprint = column(np.int64, length)
        self.owners = Owners(length)
        self.freed = Signal()  # It fires when entries have gone.
        self.namespaces: dict[NamespaceId, Namespace] = {}
        self._numbered: dict[int, Namespace] = {}  # Purged ones stay here until they are empty.
        # Hears of a tenant that has just added a namespace, and has more than its part of them.
        self.on_crowded: Callable[[int], None] = lambda _: None
        self._tenant_namespaces = Counter[int]()  # How many of `_numbered` each has.
        self._free_numbers: list[int] = []
        self._number = column(np.uint16, length)  # The block's namespace, or 0 for a free handle.
        self._seeds = column(np.int64, 1 << 16)  # Each namespace's seed, by its number.
        self._holds = column(np.int32, length)
        self._children = column(np.int32, length)
        self._keys = [b""]
        self._free = column(np.int32, length)
        self._free_count = 0
        self._cleared = [self._number]

    @contextmanager
    def open(self, id: NamespaceId, salt: int | None = None) -> Iterator[Namespace]:
        """The namespace, created if need be. It lasts while it is open or has entries.

        Only the disk's recovery gives a `salt`, the one with which it stored the blocks.
        """
        known = self.namespaces.get(id)
        if known and salt not in (None, known.salt):  # The blocks would all fail their checksums.
            raise StartError("a tier opened a namespace before the disk had recovered it")
        namespace = known or self._create(id, salt)
        namespace.uses += 1
        namespace.calls += 1
        try:
            yield namespace
        finally:
            namespace.calls -= 1
            self._leave(namespace, 1)
            if not known and salt is None and namespace.uses:
                count = self._tenant_namespaces[namespace.tenant]
                if count > self.per_tenant(MAX_NAMESPACES):
                    self.on_crowded(namespace.tenant)

    def tenant_number(self, name: str) -> int:
        """0 for every tenant that the settings do not list."""
        return self.tenants.get(name, 0)

    def serves(self, tenant: str) -> bool:
        """Whether callers can reach this tenant's blocks: it is listed, or no tenant is."""
        return not self.tenants or tenant in self.tenants

    def list_tenants(self, names: Sequence[str]) -> dict[Namespace, int]:
        """Numbers a new list of tenants. Returns the namespaces that now belong to other numbers.

        Before the loop runs again, the caller must move their blocks, and then call `renumber`.
        """
        kept = {name: number for name, number in self.tenants.items() if name in names}
        free = (number for number in range(1, len(names) + 1) if number not in kept.values())
        self.tenants = {name: kept.get(name) or next(free) for name in names}
        numbers = ((each, self.tenant_number(each.id.tenant)) for each in self._numbered.values())
        return {each: number for each, number in numbers if number != each.tenant}

    def renumber(self, namespace: Namespace) -> None:
        self._tenant_namespaces[namespace.tenant] -= 1
        namespace.tenant = self.tenant_number(namespace.id.tenant)
        self._tenant_namespaces[namespace.tenant] += 1

    def per_tenant(self, limit: int) -> int:
        """An equal part of a limit, so that no listed tenant can use it up for the others."""
        return limit // (len(self.tenants) or 1)

    def find(self, id: NamespaceId, keys: Sequence[bytes]) -> Handles:
        namespace = self.namespaces.get(id)
        return namespace.find(keys) if namespace else np.zeros(len(keys), np.int64)

    def retire(self, namespace: Namespace) -> None:
        """Makes the namespace unreachable at once. Its blocks can be dropped at leisure."""
        namespace.purged = True
        del self.namespaces[namespace.id]

    def purged_namespaces(self) -> list[Namespace]:
        """Those that are retired, and still have entries or calls."""
        return [each for each in self._numbered.values() if each.purged]

    def enter(self, namespace: Namespace, keys: Sequence[bytes]) -> Handles:
        """Finds or adds the keys, and holds them. The caller has made room."""
        offered, prints = self._take(len(keys)), fingerprints(namespace.id, keys)
        spares, known = offered.tolist(), self._keys
        for key, spare in zip(keys, spares):
            known[spare] = key
        found = list(map(dict.setdefault, namespace.shards_of(prints), keys, spares))
        handles = new = offered
        if found != spares:
            handles = integers(found, len(found))
            new = handles[is_new := handles == offered]
            for spare in (unused := offered[~is_new]).tolist():
                known[spare] = b""
            self._give_back(unused)
        self._number[new] = namespace.number
        self.stride[new] = namespace.stride
        self.fingerprint[handles] = prints
        self.count += len(new)
        namespace.uses += len(new)
        self.hold(handles)
        return handles

    def link(self, handles: Handles, parents: Handles, checked: bool = True) -> None:
        """Gives parents to blocks that have none. A stored block's is fixed: policies count it.

        A link that would close a cycle is left out: a cycle has no leaf for eviction to start at.
        Unless `checked`, the caller must call `cut_cycles` before it stores the blocks.
        """
        taken = self.parent[handles].astype(bool) | self.is_stored(handles)
        chosen = ~taken & distinct(handles) & (handles != parents)
        if not every(chosen):
            handles, parents = handles[chosen], parents[chosen]
        self.parent[handles] = parents
        np.add.at(self._children, parents, ONE)
        # Blocks whose only children are the blocks right after them cannot be in a cycle.
        follows = parents[1:] == handles[:-1]
        if checked and self._children[handles].sum() > np.count_nonzero(follows):
            self._cut_links_back(handles[np.append(True, ~follows)])

    def cut_cycles(self) -> None:
        """Unlinks each block that is in a cycle and not stored yet. It blocks."""
        far = self.parent[: len(self._keys)]
        for _ in range(len(far).bit_length()):  # Each round doubles the distance.
            if not (far := far[far]).any():
                return
        members = unique(far[far != 0])
        members = members[~self.is_stored(members)]
        np.subtract.at(self._children, self.parent[members], ONE)
        self.parent[members] = 0

    def hold(self, handles: Handles) -> None:
        np.add.at(self._holds, handles, ONE)

    def release(self, handles: Handles) -> None:
        np.subtract.at(self._holds, handles, ONE)
        self.collect(handles)

    def collect(self, handles: Handles) -> None:
        """Removes those entries that nothing needs any more."""
        if every(self.is_stored(handles)) or not len(idle := self._idle(handles)):
            return
        idle = unique(idle)
        parents = self.parent[idle].astype(np.int64)
        parents = parents[parents != 0]
        self.parent[idle] = 0
        np.subtract.at(self._children, parents, ONE)
        gone = unique(np.concatenate((idle, self._idle(parents))))
        gone, keys = gone[self._children[gone] == 0], self._keys
        for namespace, mine in self.by_namespace(gone):
            shards = namespace.shards_of(self.fingerprint[mine])
            for handle, shard in zip(mine.tolist(), shards):
                del shard[keys[handle]]
                keys[handle] = b""
            self._leave(namespace, len(mine))
        for each in self._cleared:
            each[gone] = 0
        self.count -= len(gone)
        self._give_back(gone)
        self.freed.fire()

    def is_stored(self, handles: Handles) -> Mask:
        """Which blocks are on some tier of this node."""
        return self.copies[handles].astype(bool)

    def new_column(self, dtype: DTypeLike) -> NDArray[Any]:
        """A column for a tier's own use. A block's row goes back to zero when its entry goes."""
        self._cleared.append(new := column(dtype, self.length))
        return new

    def keys(self, handles: Handles) -> list[bytes]:
        """The key of handle 0 is empty."""
        keys = self._keys
        return [keys[handle] for handle in handles.tolist()]

    def lasting_fingerprints(self, handles: Handles) -> Fingerprints:
        """Like the `fingerprint` column, but the same after a restart, and slower."""
        prints = lasting_fingerprints(self.keys(handles))
        prints ^= self._seeds[self._number[handles]]
        return prints

    def scan(self, namespaces: Iterable[Namespace]) -> Iterator[tuple[Namespace, Handles]]:
        """All their entries, in batches that may be empty. The index may change between two.

        They come by handle, which keeps blocks that were stored together together. A purge in hash
        order would shred the free space, and rewrite each page of a catalog many times.
        """
        wanted = {each.number: each for each in namespaces if each.uses}
        for first in range(0, len(self._keys) * bool(wanted), _SCAN_HANDLES):
            numbers = self._number[first : min(first + _SCAN_HANDLES, len(self._keys))]
            found = np.flatnonzero(np.isin(numbers, list(wanted)))
            found = found[np.argsort(numbers[found], kind="stable")]
            numbers, handles = numbers[found], first + found
            if not len(found):
                yield next(iter(wanted.values())), handles
            for start, stop in runs(numbers[1:] == numbers[:-1]) if len(found) else ():
                namespace = wanted[numbers.item(start)]
                for at in range(start, stop, _SCAN_KEYS):
                    if namespace.uses:  # Otherwise its number may be another's by now.
                        batch = handles[at : min(stop, at + _SCAN_KEYS)]
                        yield namespace, batch[self._number[batch] == namespace.number]

    def where(self, marked: NDArray[Any]) -> Handles:
        """The handles that a column marks, in rising order. Any thread may call this."""
        return np.flatnonzero(marked[: len(self._keys)])

    def where_in(self, marked: NDArray[Any], numbers: list[int]) -> Handles:
        """Like `where`, but only the blocks of the namespaces with these numbers."""
        handles = self.where(marked)
        return handles[np.isin(self._number[handles], numbers)]

    def namespace_numbers(self, handles: Handles) -> NDArray[np.uint16]:
        """Each block's `Namespace.number`, or 0 for a free handle."""
        return self._number[handles]

    def by_namespace(self, handles: Handles) -> list[tuple[Namespace, Handles]]:
        numbers = self._number[handles]
        if len(numbers) and every(numbers == numbers[0]):
            return [(self._numbered[numbers.item(0)], handles)]
        return [(self._numbered[n], handles[numbers == n]) for n in unique(numbers).tolist()]

    def by_tenant(self, handles: Handles) -> Iterable[tuple[int, Handles]]:
        if not self.tenants:
            return ((0, handles),)
        return [(each.tenant, mine) for each, mine in self.by_namespace(handles[handles != 0])]

    def _create(self, id: NamespaceId, salt: int | None) -> Namespace:
        """Only recovery gives a `salt`, and recovered namespaces all count as within the limit."""
        tenant, limit = self.tenant_number(id.tenant), self.per_tenant(MAX_NAMESPACES_AT_ONCE)
        if self._tenant_namespaces[tenant] >= limit and salt is None:
            self.on_crowded(tenant)
            raise OverLimit(f"the limit of {limit} namespaces at once is reached: try again")
        number = self._free_numbers.pop() if self._free_numbers else len(self._numbered) + 1
        namespace = Namespace(self, id, number, secrets.randbits(64) if salt is None else salt)
        self.namespaces[id] = self._numbered[number] = namespace
        self._seeds[number] = lasting_seed(id)
        self._tenant_namespaces[tenant] += 1
        return namespace

    def _cut_links_back(self, heads: Handles) -> None:
        """Takes the new parent from each of these blocks that would be its own ancestor."""
        parent_of, steps = self.parent.data, _MAX_ANCESTORS
        parents = self.parent[heads].tolist()
        self.parent[heads] = 0  # Every cycle has one of them, so each walk below now ends.
        for head, parent in zip(heads.tolist(), parents):
            root = parent
            while steps and (above := parent_of[root]):
                root, steps = above, steps - 1
            if root == head or parent_of[root]:  # A walk that was cut short proves nothing.
                self._children[parent] -= 1
            else:
                parent_of[head] = parent

    def _idle(self, handles: Handles) -> Handles:
        """Those that are neither stored nor held."""
        needed: Mask = self.is_stored(handles) | self._holds[handles].astype(bool)
        return handles[~needed]

    def _leave(self, namespace: Namespace, uses: int) -> None:
        namespace.uses -= uses
        if not namespace.uses:
            del self._numbered[namespace.number]
            self._free_numbers.append(namespace.number)
            self._tenant_namespaces[namespace.tenant] -= 1
            if not namespace.purged:
                del self.namespaces[namespace.id]

    def _take(self, count: int) -> Handles:
        reused = min(count, self._free_count)
        self._free_count -= reused
        old = self._free[self._free_count : self._free_count + reused]
        if reused == count:
            return old.astype(np.int64)
        first_new = len(self._keys)
        self._keys.extend([b""] * (count - reused))
        return np.concatenate((old, np.arange(first_new, len(self._keys))))

    def _give_back(self, handles: Handles) -> None:
        self._free[self._free_count : self._free_count + len(handles)] = handles
        self._free_count += len(handles)


class Owners:
    """Which pod last stored or loaded each block.

    Pods come and go for weeks, so only the latest are remembered. Older blocks have no owner.
    """

    def __init__(self, length: int) -> None:
        self._number = column(np.uint32, length)
        self._numbers: dict[str, int] = {}  # The pod that was seen longest ago comes first.
        self._names: dict[int, str] = {}
        self._last = 0

    def set(self, handles: Handles, pod: str) -> None:
        number = self._numbers.pop(pod, None)
        if number is None:
            number = self._last = (self._last + 1) % (1 << 32)
            self._names[number] = pod
            if len(self._numbers) >= MAX_PODS:
                del self._names[self._numbers.pop(next(iter(self._numbers)))]
        self._numbers[pod] = number
        self._number[handles] = number

    def get(self, handles: Handles) -> list[str]:
        return [self._names.get(number, "") for number in self._number[handles].tolist()]

    def numbered(self, handles: Handles, number_of: Callable[[str], int]) -> NDArray[np.int64]:
        """Like `get`, with each name turned into a number."""
        own, which = np.unique(self._number[handles], return_inverse=True)
        numbers = [number_of(self._names.get(each, "")) for each in own.tolist()]
        return np.array(numbers, np.int64)[which]

    def latest(self, count: int) -> list[str]:
        return list(islice(reversed(self._numbers), count))
