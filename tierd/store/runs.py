"""Finds the leading run of a call's keys that some tier can load."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import compress

import numpy as np

from tierd.core.blocks import Handles, NamespaceId, Tier, leading
from tierd.core.errors import OverLimit
from tierd.index.node import ON_PEER, ON_SHARED, Namespace
from tierd.store.call import Call
from tierd.store.tiers import Tiers


async def loadable_run(
    tiers: Tiers, call: Call, id: NamespaceId, keys: Sequence[bytes]
) -> tuple[Namespace | None, Handles]:
    """The run's handles, retained for the caller. Blocks that are only elsewhere get some too."""
    index = tiers.index
    namespace, run = index.namespaces.get(id), index.find(id, keys)
    count = leading(tiers.best(run))
    if count < len(keys) and tiers.can_ask_elsewhere:
        with ExitStack() as stack, suppress(OverLimit):
            # Opened before asking, so that a purge during the question is seen.
            namespace = stack.enter_context(index.open(id))
            run = namespace.find(keys[: await _adopt(tiers, call, namespace, keys, stack)])
            index.retain(run := run[: leading(tiers.source(run))])
            return namespace, run
    index.retain(run := run[:count])
    return namespace, run


async def _adopt(
    tiers: Tiers, call: Call, namespace: Namespace, keys: Sequence[bytes], stack: ExitStack
) -> int:
    """Enters what peers and the shared tier have of the run in the index. Returns its length."""
    index, handles = tiers.index, namespace.find(keys)
    found = tiers.best(handles) != Tier.NONE
    # If one is evicted during the question, its entry still says where it came from.
    index.retain(local := handles[found])
    stack.callback(index.release, local)
    missing = np.flatnonzero(~found)[: index.max_blocks // 2]
    asked, id = [keys[at] for at in missing.tolist()], namespace.id
    lives = np.zeros(len(asked), np.uint32)
    if tiers.peers:
        lives = await tiers.peers.find(id, asked, call.deadline)
    there = lives != 0
    rest = list(compress(asked, ~there))
    there[~there] = await tiers.shared.find(id, rest, call.deadline, to_first_miss=True)
    count = leading(there) if namespace.generation else 0
    if count and await tiers.make_index_room(count, call.deadline):
        handles, on_peer = index.enter(namespace, asked[:count]), lives[:count] != 0
        stack.callback(index.release, handles)
        index.unmark(handles, ON_PEER)
        index.mark(handles[~on_peer], ON_SHARED)
        if tiers.peers:
            tiers.peers.remember(handles[on_peer], lives[:count][on_peer])
        index.owners.set(handles, call.pod)
        found[missing[:count]] = True
    return leading(found)
