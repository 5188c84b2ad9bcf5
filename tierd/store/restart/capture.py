"""Takes a snapshot of a running node, a few blocks at a time."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from tierd.core.blocks import RAM_RANK, Handles, Mask
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import PurgeLog
from tierd.policy.order import hottest_first
from tierd.runtime.tasks import pause
from tierd.store.restart.snapshot import (
    About,
    Columns,
    SavedNamespace,
    Snapshot,
    key_columns,
    policy_group,
)
from tierd.tiers.hierarchy import Hierarchy
from tierd.tiers.residency import UNLISTED

_BATCH = 2048


class Capture:
    """One snapshot in the making. It holds no block, so that calls go on as if it were not there.

    A sealing snapshot also says where each block lies in RAM, and who its parent and owner are.
    """

    def __init__(self, index: NodeIndex, tiers: Hierarchy, log: PurgeLog, sealing: bool) -> None:
        self._index, self._tiers, self._ram, self._log = index, tiers, tiers.ram, log
        self._sealing = sealing
        self._namespaces = {each: at for at, each in enumerate(index.namespaces.values())}
        self._owners: dict[str, int] = {}

    async def run(self, awaited: Mask, with_history: bool) -> Snapshot:
        """`awaited` marks the blocks that RAM has yet to read back since the last start.

        `with_history` adds the chains that RAM's policies have seen to the odds that they learned.
        """
        index, ram, tiers = self._index, self._ram, self._tiers

        def in_order() -> Handles:
            handles = np.union1d(index.where(ram.here), index.where(awaited))
            return hottest_first(handles, index.parent, ram.ages(handles))[0]

        owed_since = min([tier.owed_since for tier in tiers.writable], default=time.time())
        handles, batches = await asyncio.to_thread(in_order), []
        for start in range(0, len(handles) or 1, _BATCH):
            batch = handles[start : start + _BATCH]
            batch = batch[ram.here[batch] | awaited[batch]]
            if purged := index.purged_namespaces():  # Their keys must not reach the drive again.
                numbers = [each.number for each in purged]
                batch = batch[~np.isin(index.namespace_numbers(batch), numbers)]
            batches.append(self._blocks(batch))
            await pause()
        labels, pins = await self._pins()
        groups = {"blocks": await asyncio.to_thread(_joined, batches), "pins": pins}
        tenants: list[str | None] = [None, *index.tenants]
        for at, number in enumerate([UNLISTED, *index.tenants.values()]):
            for rank, residency in enumerate(tiers.residencies, start=RAM_RANK):
                # A lower tier's blocks have no marks here, so its history would be of no use.
                learned = residency.policies[number].save(with_history and residency is ram)
                groups[policy_group(rank, at)] = dict(learned)
                await pause()
        namespaces = [None if each.purged else _saved(each) for each in self._namespaces]
        about = About(
            time.time(), owed_since, tiers.last_purge, ram.policy_name, tenants, namespaces, labels
        )
        if self._sealing:
            about.owners, about.generations = list(self._owners), self._log.generations()
        return Snapshot(about, groups)

    def _number(self, namespace: Namespace) -> int:
        return self._namespaces.setdefault(namespace, len(self._namespaces))

    def _blocks(self, handles: Handles) -> Columns:
        index, ram = self._index, self._ram
        numbers, marks = np.zeros(len(handles), np.int32), np.zeros(len(handles), np.int64)
        own, splits = index.namespace_numbers(handles), []
        for namespace, mine in index.by_namespace(handles):
            rows = own == namespace.number
            numbers[rows], marks[rows] = self._number(namespace), ram.marks(namespace, mine)
            if self._sealing:
                split = ram.places(namespace, mine[ram.here[mine]]).splits
                splits += [(at, *extent) for at, extents in split.items() for extent in extents]
        columns: Columns = {"namespaces": numbers, "ages": ram.ages(handles), "marks": marks}
        columns |= key_columns("keys", index.keys(handles))
        if self._sealing:
            parents = index.parent[handles]
            follows = parents == np.append(-1, handles)[:-1]  # Most come right after their parent.
            columns |= key_columns("parents", index.keys(parents * ~follows)) | {
                "follows": follows,
                "offsets": np.where(ram.here[handles], ram.offsets(handles), -1),
                "splits": np.array(splits, np.int64).reshape(-1, 3),
                "owners": index.owners.numbered(handles, self._owner).astype(np.int32),
            }
        return columns

    def _owner(self, pod: str) -> int:
        return self._owners.setdefault(pod, len(self._owners))

    async def _pins(self) -> tuple[list[tuple[int, str, int]], Columns]:
        pins, labels = self._ram.pins, []
        parts = [key_columns("keys", []) | {"ends": np.zeros(0)}]
        for namespace, label in list(pins.groups):
            if not namespace.purged and (group := pins.groups.get((namespace, label))):
                labels.append((self._number(namespace), label, len(group.handles)))
                ends = group.expiries + (time.time() - time.monotonic())
                parts.append(key_columns("keys", self._index.keys(group.handles)) | {"ends": ends})
                await pause()
        return labels, _joined(parts)


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _saved(namespace: Namespace) -> SavedNamespace:
    labels = namespace.model, namespace.key_scheme, dict(namespace.traits)
    last_use = namespace.used_at + time.time() - time.monotonic()
    birth = namespace.born, namespace.generation
    return SavedNamespace(namespace.id, namespace.salt, *labels, *birth, last_use)
