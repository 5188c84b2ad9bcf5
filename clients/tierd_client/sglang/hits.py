"""Where a request can resume, given which pages each of a hybrid model's pools has stored."""

from collections.abc import Mapping, Sequence

from sglang.srt.mem_cache.hicache_storage import (
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from tierd_client.blocks import Found


def resumable(found: Mapping[str, Found], transfers: Sequence[PoolTransfer]) -> PoolTransferResult:
    pages = found[PoolName.KV].prefix
    ends, reach = set(range(1, pages + 1)), {PoolName.KV: pages}
    for transfer in transfers:
        if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:  # which never limits the hit
            continue
        trailing = transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
        window = max(1, len(transfer.keys or ())) if trailing else pages
        own, run = [], 0
        for end, tier in enumerate(found[transfer.name].tiers[:pages], 1):
            run = run + 1 if tier else 0
            if run >= min(window, end):
                own.append(end)
        reach[transfer.name] = max(own, default=0)
        ends.intersection_update(own)
    hits = {name: count for name, count in reach.items() if count}
    return PoolTransferResult(max(ends, default=0), hits, sorted(ends))
