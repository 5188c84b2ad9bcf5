"""Stores and loads KV caches that are torch tensors, on a CPU or a GPU."""

from tierd_client.torch.paged import PagedCache
from tierd_client.torch.pool import Allocation, BlockPool, PoolFull

__all__ = ["Allocation", "BlockPool", "PagedCache", "PoolFull"]
