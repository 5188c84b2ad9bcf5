"""A stand-in for SGLang's cache controller, which checks every page that it loads."""

import random

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolName, PoolTransfer

from tests.client.sglang.pools import PAGE, contents, indices, page_keys, scramble

SIZE = 4  # pages in a chunk


def prompt(*runs):
    """Tokens, from pairs of a word and its number of pages."""
    return [word for word, pages in zip(runs[::2], runs[1::2]) for _ in range(pages * PAGE)]


class Engine:
    """Each page's bytes follow from its key. Reads get no prefix, since SGLang's is partial."""

    def __init__(self, backend, pool, name=PoolName.KV, **options):
        self.pool, self._name, self._bytes = pool, name, len(contents(pool)[0])
        self.storage = backend(pool, {"chunk_bytes": SIZE * self._bytes, **options})
        self.storage.register_mem_host_pool_v2(pool, name)

    def store(self, tokens, start=0, stop=None, before="right"):
        keys, transfer = self._call(tokens, start, stop)
        extra = HiCacheStorageExtraInfo(page_keys(tokens)[:start] if before == "right" else before)
        for key, at in zip(keys, transfer.host_indices[::PAGE].tolist()):
            page = torch.frombuffer(bytearray(self._page(key)), dtype=self.pool.dtype)
            self.pool.set_from_flat_data_page(at, page)
        return sum(self.storage.batch_set_v2([transfer], extra)[self._name])

    def exists(self, tokens, start=0, stop=None, before=None):
        extra = HiCacheStorageExtraInfo(before)
        return self.storage.batch_exists(page_keys(tokens)[start:stop], extra)

    def load(self, tokens, start=0, stop=None):
        keys, transfer = self._call(tokens, start, stop)
        expected = contents(scramble(self.pool, 7))
        count = sum(self.storage.batch_get_v2([transfer])[self._name])
        for key, at in zip(keys[:count], transfer.host_indices[::PAGE].tolist()):
            expected[at // PAGE] = self._page(key)
        assert contents(self.pool) == expected
        return count

    def _page(self, key):
        return random.Random(key).randbytes(self._bytes)

    def _call(self, tokens, start, stop):
        keys = page_keys(tokens)[start:stop]
        places = indices(self.pool, random.Random(start).sample(range(32), len(keys)))
        return keys, PoolTransfer(self._name, places, keys=keys)
