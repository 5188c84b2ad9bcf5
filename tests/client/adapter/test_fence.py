import torch

from tests.support.data import chain
from tierd_client.adapter.transfers import TransferFence
from tierd_client.torch import PagedCache


def paged(daemon):
    pool = torch.arange(8, dtype=torch.int64).repeat_interleave(512).view(8, 512)
    blocks = daemon.client().namespace("fenced", 2 * 4096)
    cache = PagedCache(blocks, [pool], blocks_per_key=2)
    assert cache.store(chain("first", 1), [3, 1]).result() == 1
    return pool, cache


def test_a_gathered_store_frees_its_blocks_before_the_daemon_answers(start_daemon):
    daemon, fence, keys = start_daemon(), TransferFence(), chain("second", 1)
    pool, cache = paged(daemon)
    with daemon.frozen():
        storing = cache.store(keys, [5, 2], fence=fence)
        fence.close(60)
        assert not storing.done()
        pool.zero_()
    assert storing.result() == 1 and cache.load(keys, [0, 1]).result() == 1
    assert pool[:, 0].tolist() == [5, 2, 0, 0, 0, 0, 0, 0]


def test_a_load_that_was_cut_off_writes_nothing_when_the_daemon_wakes(start_daemon):
    daemon, fence = start_daemon(), TransferFence()
    pool, cache = paged(daemon)
    with daemon.frozen():
        loading = cache.load(chain("first", 1), [6, 7], fence=fence)
        fence.close(0.1)
    assert loading.result() == 0 and fence.error.reason == "timeout"
    assert pool[:, 0].tolist() == list(range(8))
