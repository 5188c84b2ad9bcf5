"""How the fleet index lies in Valkey.

Blocks are spread over 32 parts. Each part's keys share a hash tag, so a script may use them
together on a cluster, and a question about any number of blocks is at most 32 commands.

    tierd:{PART}:blocks      hash   field of a block -> flags, then a holder after another
                                    life -> the number of its last write to this part
    tierd:{PART}:leases      zset   life -> when its holders may be swept away
    tierd:{0}:node:LIFE      JSON   a NodeRecord, until the node's lease ends
    tierd:{0}:name:HASH             the latest life of a node, so that a restart retires the last
    tierd:{0}:heard:LIFE            how far that node has acted on the log of purges
    tierd:{0}:generations    hash   scope -> generation
    tierd:{0}:purges         zset   scope -> when its generation last rose

A life is a random number. A node takes a new one whenever it starts over, which disowns at one
stroke all that it said before.
"""

import json
from binascii import crc_hqx
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate, count
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tierd.core.blocks import Mask, NamespaceId, Tier, leading

PARTS = 32
FIELD = np.dtype([("namespace", "<u8"), ("key", "<u8")])
HOLDER = np.dtype([("life", "<u4"), ("pod", "<u4"), ("tier", "u1")])
CHANGE = np.dtype([("field", FIELD), ("holder", HOLDER), ("held", "u1")])
# Flags: more nodes, or more engines, hold the block than it lists.
CROWDED_STORED, CROWDED_GPU = 1, 2
_MAX_RUNS = 128  # that are worked out, of the holders that list the most


def _tag(part: int) -> str:
    """One whose slot lies in the part's 32nd of a cluster's, so that shards get equal shares."""
    tags = (f"{part}.{attempt}" for attempt in count())
    return next(tag for tag in tags if crc_hqx(tag.encode(), 0) % 16384 * PARTS // 16384 == part)


_PREFIXES = [f"tierd:{{{_tag(part)}}}:" for part in range(PARTS)]


def name(what: str, part: int = 0) -> str:
    return _PREFIXES[part] + what


def fields(id: NamespaceId, keys: Sequence[bytes]) -> NDArray[Any]:
    """Keys may collide, which costs a miss. No choice of key reaches into another namespace."""
    found = np.empty(len(keys), FIELD)
    found["namespace"] = _namespace_hash(id)
    found["key"] = np.fromiter(map(xxh3_64_intdigest, keys), np.uint64, len(keys))
    return found


def by_part(fields: NDArray[Any]) -> dict[int, NDArray[np.intp]]:
    """The positions of each part's fields, in order."""
    parts = (fields["key"] % PARTS).astype(np.uint8)
    order, ends = np.argsort(parts, kind="stable"), np.bincount(parts).cumsum().tolist()
    spans = enumerate(zip([0, *ends], ends))
    return {part: order[start:end] for part, (start, end) in spans if start < end}


def pod_number(pod: str) -> int:
    return crc32(pod.encode())


@lru_cache(4096)
def _namespace_hash(id: NamespaceId) -> int:
    return int.from_bytes(sha256(json.dumps(id).encode()).digest()[:8])


class NodeRecord(NamedTuple):
    node: str
    address: str  # of gRPC
    peer_address: str  # empty if it serves no peers
    attached: dict[str, list[str]]  # pods, by tenant
    owners: list[str]  # the latest pods that stored or loaded blocks
    ram_seconds: float  # to load a byte
    disk_seconds: float

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, value: bytes) -> Self | None:
        """None for a damaged one. Fields that a later version adds are ignored."""
        try:
            given = json.loads(value)
            record = cls(*(given[field] for field in cls._fields))
            lists = [list(record[:3]), record.owners, *record.attached.values()]
            for texts in lists:
                "".join(list.copy(texts)).encode()  # raises unless it is a list of text
            return record if min(record.ram_seconds, record.disk_seconds) >= 0 else None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None


class Run(NamedTuple):
    """The start of a chain, on one node or in one of its engines."""

    life: int
    pod: int
    tier: Tier  # the slowest in it
    prefix: int
    on_disk: list[int]  # how many blocks, in each namespace


class Holdings(NamedTuple):
    flags: NDArray[np.uint8]  # for each block
    holders: NDArray[Any]
    at: NDArray[np.intp]  # the block that each holder holds

    @classmethod
    def parse(
        cls,
        count: int,
        positions: Iterable[NDArray[np.intp]],
        replies: Iterable[Sequence[bytes | None]],
    ) -> Self:
        """A damaged value counts as none."""
        found = [
            (at, value)
            for some, values in zip(positions, replies)
            for at, value in zip(some.tolist(), values)
            if value and len(value) % HOLDER.itemsize == 1
        ]
        places, flags = np.array([at for at, _ in found], np.intp), np.zeros(count, np.uint8)
        flags[places] = [value[0] for _, value in found]
        holders = np.frombuffer(b"".join([value[1:] for _, value in found]), HOLDER)
        at = places.repeat([len(value) // HOLDER.itemsize for _, value in found])
        known = (holders["tier"] >= Tier.GPU) & (holders["tier"] <= Tier.DISK)
        return cls(flags, holders[known], at[known])

    @classmethod
    def joined(cls, parts: Sequence["Holdings"]) -> Self:
        """Of lists of blocks that follow one another."""
        flags, holders, at = zip(*parts)
        starts = accumulate(map(len, flags), initial=0)
        at = tuple(each + start for each, start in zip(at, starts))
        return cls(np.concatenate(flags), np.concatenate(holders), np.concatenate(at))

    def without(self, life: int) -> Self:
        others = self.holders["life"] != life
        return self._replace(holders=self.holders[others], at=self.at[others])

    def stores(self, wanted: Mask) -> list[int]:
        """The lives of the nodes that store any of the wanted blocks. Most first, then in RAM."""
        chosen = self.holders[wanted[self.at] & (self.holders["tier"] != Tier.GPU)]
        lives, which = np.unique(chosen["life"], return_inverse=True)
        score = np.bincount(which, 1 + (chosen["tier"] == Tier.RAM) / (len(wanted) + 1))
        luck = np.random.random(len(lives)) / (len(wanted) + 2)  # so that equals share the load
        return list(lives[np.argsort(-score - luck)].tolist())

    def runs(self, namespaces: int) -> list[Run]:
        """For blocks that are one chain in each of several namespaces, back to back."""
        holders = self.holders
        on_gpu = holders["tier"] == Tier.GPU
        engine = (holders["pod"] | np.uint32(1)) * on_gpu  # 0 for the node's own tiers
        who = holders["life"].astype(np.uint64) << np.uint64(32) | engine
        order = np.argsort(who)
        _, starts, counts = np.unique(who[order], return_index=True, return_counts=True)
        runs = (
            self._run(order[starts[each] : starts[each] + counts[each]], namespaces)
            for each in np.argsort(-counts)[:_MAX_RUNS]
        )
        return [run for run in runs if run]

    def _run(self, chosen: NDArray[np.intp], namespaces: int) -> Run | None:
        holders, at = self.holders[chosen], self.at[chosen]
        tiers = np.zeros((namespaces, len(self.flags) // namespaces), np.uint8)
        tiers.flat[at] = holders["tier"]
        # A crowded block lists only some holders. Leaves go before trunks, so a holder of a later
        # block is taken to have it too.
        flag = CROWDED_GPU if holders["tier"][0] == Tier.GPU else CROWDED_STORED
        crowded = (self.flags & flag != 0).reshape(tiers.shape)
        reach = leading(((tiers != Tier.NONE) | crowded).all(axis=0))
        if not len(listed := np.flatnonzero(tiers[:, :reach].any(axis=0))):
            return None
        tiers = tiers[:, : listed[-1] + 1]
        last = holders[at % crowded.shape[1] == listed[-1]][0]
        on_disk = (tiers == Tier.DISK).sum(axis=1).tolist()
        return Run(int(last["life"]), int(last["pod"]), Tier(tiers.max()), tiers.shape[1], on_disk)
