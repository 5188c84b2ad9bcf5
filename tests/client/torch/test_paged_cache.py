import time

import pytest
import torch

from tests.support.daemon import eventually
from tests.support.data import chain
from tierd_client import InvalidArgument, Unsupported
from tierd_client.torch import PagedCache, host
from tierd_client.torch.layout import WORDS, find_rows

BLOCKS = 24


def noise(*shape, dtype=torch.bfloat16, device):
    """Every bit pattern, NaNs included."""
    shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=device).view(dtype)


# Each gives the memory, and the layers as views of it.
LAYOUTS = {
    "packed": lambda d: (m := [noise(BLOCKS, 2, 16, 4, 32, device=d) for _ in range(3)], m),
    "padded": lambda d: (m := [noise(BLOCKS, 5000, device=d)], [m[0][:, 8:4104]]),
    "permuted": lambda d: (m := [noise(8, BLOCKS, 16, 32, device=d)], [m[0].permute(1, 3, 0, 2)]),
    "keys apart from values": lambda d: (
        m := [noise(2, BLOCKS, 16, 64, device=d)],
        [m[0].transpose(0, 1)],
    ),
    "layers inside blocks": lambda d: (m := [noise(BLOCKS, 3, 512, device=d)], m[0].unbind(1)),
    "mla": lambda d: (m := [noise(BLOCKS, 16, 576, dtype=torch.float8_e4m3fn, device=d)], m),
    "odd and mixed": lambda d: (
        m := [
            noise(BLOCKS, 3, dtype=torch.uint8, device=d),
            noise(BLOCKS, 5, dtype=torch.float32, device=d),
        ],
        m,
    ),
}


def raw(tensor):
    return tensor.contiguous().view(torch.uint8)


def paged(client, layers, **options):
    return PagedCache(
        client.namespace("m", sum(layer[0].nbytes for layer in layers)), layers, **options
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_return_to_other_ids_and_spare_their_neighbours(client, device, mode, layout):
    memory, layers = LAYOUTS[layout](device)
    cache, keys = paged(client, layers, mode=mode, window_bytes=1 << 18), chain("a", 9)
    source, target = [5, 0, 23, 7, 8, 9, 1, 12], [2, 22, 3, 4, 10, 11, 20, 6, 13]
    assert cache.store(keys[:8], source).result() == 8

    stored = bytearray(cache.blocks.block_bytes)
    assert cache.blocks.get(keys[:1], stored) == 1
    assert stored == b"".join(raw(layer[5]).cpu().numpy().tobytes() for layer in layers)

    before = [each.clone() for each in memory]
    assert cache.load(keys, target).result() == 8
    for layer in layers:
        assert torch.equal(raw(layer)[target[:8]], raw(layer)[source])
    loaded = [each.clone() for each in memory]
    for each, old in zip(memory, before):
        raw(each).copy_(raw(old))
    for layer in layers:
        for to, origin in zip(target, source):
            layer[to].view(WORDS[layer.itemsize]).copy_(layer[origin].view(WORDS[layer.itemsize]))
    assert all(torch.equal(raw(a), raw(b)) for a, b in zip(memory, loaded))


def test_long_load_stops_at_a_hole(client, device, mode):
    layers = [noise(512, 8192, device=device) for _ in range(4)]
    cache, keys = paged(client, layers, mode=mode, window_bytes=4 << 20), chain("a", 256)
    assert cache.store(keys[:100], range(100)).result() == 100
    assert cache.store(keys[101:], range(101, 256), keys[100]).result() == 155
    rest = [raw(layer)[356:].clone() for layer in layers]
    assert cache.load(keys, range(256, 512)).result() == 100
    for layer, untouched in zip(layers, rest):
        assert torch.equal(raw(layer)[256:356], raw(layer)[:100])
        assert torch.equal(raw(layer)[356:], untouched)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([torch.zeros(2, 8, 4)], "make 128 bytes a block, but the namespace has block_bytes=32"),
        ([torch.zeros(4, 4), torch.zeros(5, 4)], "tensor 1 has 5 blocks"),
        ([torch.zeros(1, 8).expand(4, 8)], "overlaps itself"),
        ([torch.zeros(4, 8).to_sparse()], "sparse"),
        ([torch.zeros(4, 8, device="meta")], "meta"),
        (torch.zeros(2, 4, 4), "a list of tensors"),
        ([], "no tensors"),
    ],
)
def test_unknown_layout_is_refused_by_name(client, tensors, cause):
    with pytest.raises(Unsupported, match=cause):
        PagedCache(client.namespace("m", 32), tensors)


@pytest.mark.parametrize("ids", [[0], [0, 4], [-1, 0], [1, 1], [0.0, 1.0]])
def test_bad_block_ids_are_an_error_not_a_miss(client, ids):
    with pytest.raises(InvalidArgument, match="block_ids"):
        paged(client, [torch.zeros(4, 8)]).load(chain("a", 2), ids)


def test_absent_frozen_or_dead_daemon_is_a_miss_and_hits_return(start_daemon, device, mode):
    daemon = start_daemon(started=False, disk_size="64Mi")
    layers = [noise(64, 32768, device=device)]
    cache = paged(daemon.client(timeout=3), layers, mode=mode, window_bytes=1 << 20)
    keys, source, target = chain("a", 32), range(32), range(32, 64)
    assert cache.store(keys, source).result() == 0
    daemon.start()
    eventually(lambda: cache.store(keys, source).result() == 32, 30)
    assert cache.blocks.demote(keys) == 32

    untouched = raw(layers[0]).clone()
    with daemon.frozen():
        assert cache.load(keys, target).result() == 0
        start = time.monotonic()
        assert [cache.load(keys, target).result() for _ in range(10)] == [0] * 10
        assert time.monotonic() - start < 3, "later calls must not wait"
    eventually(lambda: cache.load(keys[:1], [0]).result() == 1)
    assert torch.equal(raw(layers[0]), untouched), "the late get must not reach the tensors"

    daemon.kill()
    assert cache.load(keys, target).result() == 0
    daemon.start()
    eventually(lambda: cache.load(keys, target).result() == 32, 30)
    assert torch.equal(raw(layers[0])[32:], untouched[:32])


def test_store_outlives_a_cache_that_nobody_keeps(client, device, mode):
    store = paged(client, [noise(64, 65536, device=device)], mode=mode, window_bytes=1 << 20).store(
        chain("a", 64), range(64)
    )
    assert store.result() == 64
    eventually(lambda: client.status().clients[0].windows == 0)


def test_load_does_not_wait_behind_a_backlog_of_stores(client, device, mode):
    cache = paged(client, [noise(64, 32768, device=device)], mode=mode, window_bytes=1 << 18)
    assert cache.store(keys := chain("a", 4), range(4)).result() == 4
    stores = [cache.store(chain(turn, 32), range(32)) for turn in range(10)]
    assert cache.load(keys, range(60, 64)).result() == 4
    assert not stores[-1].done()
    assert [store.result() for store in stores] == [32] * 10


def test_cpu_layers_too_far_apart_for_one_array_still_move(client, monkeypatch):
    """One layer on the heap and one in a mapping are 46 TB apart."""
    monkeypatch.setattr(host, "find_rows", lambda layout: find_rows(layout)._replace(span=46 << 40))
    cache = paged(client, layers := [noise(2, 2 << 20, device="cpu")])
    assert cache.store(keys := chain("a", 1), [0]).result() == cache.load(keys, [1]).result() == 1
    assert torch.equal(*raw(layers[0]))
