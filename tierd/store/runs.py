"""Finds the leading run of a call's keys that some tier can load."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress

import numpy as np

from tierd.blocks import Handles, NamespaceId, Tier, leading
from tierd.errors import OverLimit
from tierd.index.node import ON_SHARED, Namespace
from tierd.store.call import Call
from tierd.store.tiers import Tiers


@asynccontextmanager
async def loadable_run(
    tiers: Tiers, call: Call, id: NamespaceId, keys: Sequence[bytes]
) -> AsyncIterator[tuple[Namespace | None, Handles]]:
    """The run's handles stay valid meanwhile. Blocks that only the shared tier has get some too."""
    index = tiers.index
    with ExitStack() as stack:
        namespace, run = index.namespaces.get(id), index.find(id, keys)
        count = leading(tiers.best(run) != Tier.NONE)
        if count < len(keys) and tiers.shared.link.readable:
            with suppress(OverLimit):
                # Opened before asking, so that a purge during the question is seen.
                namespace = stack.enter_context(index.open(id))
                count = await _adopt_shared(tiers, call, namespace, keys, stack)
                run = namespace.find(keys[:count])
                count = leading(tiers.source(run) != Tier.NONE)
        index.retain(run := run[:count])
        stack.callback(index.release, run)
        yield namespace, run


async def _adopt_shared(
    tiers: Tiers, call: Call, namespace: Namespace, keys: Sequence[bytes], stack: ExitStack
) -> int:
    """Enters the shared tier's part of the run in the index, and returns the run's length."""
    index, found = tiers.index, tiers.best(namespace.find(keys)) != Tier.NONE
    missing = np.flatnonzero(~found)[: index.max_blocks // 2]
    asked = [keys[at] for at in missing.tolist()]
    there = await tiers.shared.find(namespace.id, asked, call.deadline, to_first_miss=True)
    count = leading(there) if namespace.generation else 0
    if count and await tiers.make_index_room(count, call.deadline):
        handles = index.enter(namespace, asked[:count])
        stack.callback(index.release, handles)
        index.mark(handles, ON_SHARED)
        index.owners.set(handles, call.pod)
        found[missing[:count]] = True
    return leading(found)
