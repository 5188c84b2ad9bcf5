"""Says who holds the start of a chain: this node from its own index, others from the fleet's."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np

from tierd.core.blocks import NamespaceId, Tier
from tierd.index.fleet.holdings import Run
from tierd.index.fleet.layout import NodeRecord, fields, pod_number
from tierd.index.node import STORED
from tierd.runtime.tasks import paced
from tierd.store.call import Call
from tierd.store.lookups import Lookups
from tierd.store.tiers import Tiers
from tierd.v1 import wire

MAX_HOLDERS = 64


class Holder(NamedTuple):
    node: str
    address: str
    attached_pods: list[str]
    pod: str
    tier: Tier
    prefix: int
    load_seconds: float


async def locate(
    tiers: Tiers, lookups: Lookups, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes]
) -> list[Holder]:
    here, elsewhere = await asyncio.gather(
        _here(tiers, lookups, call, ids, keys), _elsewhere(tiers, call, ids, keys)
    )
    holders = [holder for holder in here + elsewhere if holder.prefix]
    holders.sort(key=lambda holder: (-holder.prefix, holder.tier, holder.load_seconds))
    return holders[:MAX_HOLDERS]


async def _here(
    tiers: Tiers, lookups: Lookups, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes]
) -> list[Holder]:
    engines, index = list(tiers.engines.of(call.tenant)), tiers.index
    node = tiers.node.name, tiers.node.address, sorted({each.pod for each in engines} - {""})
    prefixes = {each: len(keys) for each in engines if ids[0] in each.blocks}
    async for engine, id in paced(product(prefixes, ids), len(keys)):
        prefixes[engine] = min(prefixes[engine], engine.prefix(id, keys))
    holders = [Holder(*node, each.pod, Tier.GPU, prefix, 0.0) for each, prefix in prefixes.items()]
    sources, prefix, seconds = await lookups.find(call, ids, keys, peers=False)
    if prefix:
        last = index.find(ids[0], [keys[prefix - 1]])
        pod = index.owners.get(last)[0] if index.has(last, STORED)[0] else ""
        holders.append(Holder(*node, pod, Tier(sources[:prefix].max()), prefix, seconds))
    return holders


async def _elsewhere(
    tiers: Tiers, call: Call, ids: Sequence[NamespaceId], keys: Sequence[bytes]
) -> list[Holder]:
    """Two round trips for up to 4,096 keys, whatever the fleet's size."""
    if not (keys and (fleet := tiers.fleet) and fleet.link.answers):
        return []
    link, keys = fleet.link, keys[: wire.MAX_KEYS // len(ids)]
    with suppress(OSError):
        asked = np.concatenate([fields(id, keys) for id in ids])
        runs = (await link.holdings(asked, call.deadline)).runs(len(ids))
        lives = list({run.life for run in runs})
        records = await link.ask(link.server.records(lives), call.deadline)
        return [_holder(run, records[run.life], ids) for run in runs if run.life in records]
    return []


def _holder(run: Run, record: NodeRecord, ids: Sequence[NamespaceId]) -> Holder:
    attached, seconds = record.attached.get(ids[0].tenant, []), 0.0
    pod = next((pod for pod in attached + record.owners if pod_number(pod) == run.pod), "")
    if run.tier is not Tier.GPU:
        size = run.prefix * sum(id.block_bytes for id in ids)
        cold = sum(count * id.block_bytes for count, id in zip(run.on_disk, ids))
        seconds = max(size * record.ram_seconds, cold * record.disk_seconds)
    return Holder(record.node, record.address, attached, pod, run.tier, run.prefix, seconds)
