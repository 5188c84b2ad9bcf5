import json
import subprocess
import sys

import pytest
import torch

from tests.support.daemon import eventually, tierd
from tests.support.data import MI, chain
from tierd.runtime.cuda import CONTEXT_BYTES
from tierd_client import CudaUnavailable
from tierd_client._transport.cuda import SLOTS
from tierd_client.torch import PagedCache

HALF_A_SECOND = 1_000_000_000  # in GPU clock cycles, or more
PAGE_TABLES = 8 * MI  # the driver takes some beside what is asked for

ENGINE = """
import sys, torch
from tests.support.data import chain
from tierd_client import Client
from tierd_client.torch import PagedCache

address, name = sys.argv[1:]
kv = torch.full((64, 1 << 20), int(name), dtype=torch.uint8, device="cuda")
cache = PagedCache(Client(address, timeout=60).namespace("m", 1 << 20), [kv], mode="ipc")
print(cache.store(chain(name, 64), range(64)).result(), flush=True)
while True:
    cache.load(chain(name, 64), range(64)).result()
"""


def pool(client, blocks=64, **options):
    kv = torch.zeros((blocks, MI), dtype=torch.uint8, device="cuda")
    return kv, PagedCache(client.namespace("m", MI), [kv], **options)


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def test_store_follows_the_engines_queued_work_without_waiting_for_it(client, mode):
    (kv, cache), keys = pool(client, mode=mode), chain("a", 32)
    kv.fill_(1)
    cache.store(chain("warm", 1), [0]).result()
    torch.cuda._sleep(HALF_A_SECOND)
    kv[:32].fill_(7)
    store = cache.store(keys, range(32))
    assert not torch.cuda.current_stream().query(), "store must return while the GPU is still busy"
    assert store.result() == cache.load(keys, range(32, 64)).result() == 32
    assert (kv == 7).all()


def test_load_does_not_overwrite_blocks_that_queued_work_still_reads(client, mode):
    (kv, cache), keys = pool(client, mode=mode), chain("a", 32)
    kv[:32].fill_(7)
    assert cache.store(keys, range(32)).result() == 32
    read = torch.ones_like(kv[32:])
    torch.cuda._sleep(HALF_A_SECOND)
    read.copy_(kv[32:])
    assert cache.load(keys, range(32, 64)).result() == 32
    assert (read == 0).all() and (kv == 7).all()


def test_copies_cross_the_pieces_that_ram_is_page_locked_in(start_daemon):
    client = start_daemon(ram_size="800Mi").client()
    kv = torch.randint(256, (400, 3 * MI + 4096), dtype=torch.uint8, device="cuda")
    cache, keys = PagedCache(client.namespace("m", kv.shape[1]), [kv], mode="ipc"), chain("a", 200)
    eventually(lambda: client.status().page_locked_bytes == 800 * MI)
    assert (
        cache.store(keys, range(200)).result() == cache.load(keys, range(200, 400)).result() == 200
    )
    assert torch.equal(kv[:200], kv[200:])


def test_window_takes_256_mib_and_gives_it_back(client):
    kv, first = pool(client, mode="ipc")  # so that the daemon has its context
    before = free_bytes()
    cache = PagedCache(first.blocks, [kv], mode="ipc")
    assert 0 < before - free_bytes() <= 256 * MI + PAGE_TABLES
    cache.close()
    eventually(lambda: free_bytes() >= before - PAGE_TABLES)


def test_engines_share_a_daemon_and_a_dead_ones_memory_is_released(start_daemon):
    daemon = start_daemon(ram_size="256Mi")
    kv, cache = pool(daemon.client(), mode="ipc")
    cache.store(chain("warm", 1), [0]).result()
    before = free_bytes()
    commands = [[sys.executable, "-c", ENGINE, daemon.address, name] for name in "12"]
    engines = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        assert [engine.stdout.readline() for engine in engines] == [b"64\n", b"64\n"]
        assert daemon.metric("windows", kind="cuda") == 3 * SLOTS
    finally:
        for engine in engines:
            engine.kill()
            engine.communicate()
    eventually(
        lambda: daemon.metric("windows", kind="cuda") == SLOTS and free_bytes() > before - 32 * MI,
        2,
    )
    for name in (1, 2):
        assert cache.load(chain(name, 64), range(64)).result() == 64
        assert (kv == name).all()


def test_daemon_that_cannot_see_the_gpu_means_host_mode(start_daemon, caplog):
    daemon = start_daemon(env={"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(CudaUnavailable, match="CUDA_ERROR_NO_DEVICE"):
        pool(daemon.client(), mode="ipc")
    (kv, cache), keys = pool(daemon.client()), chain("a", 8)
    kv[:8].fill_(7)
    assert cache.store(keys, range(8)).result() == cache.load(keys, range(8, 16)).result() == 8
    assert (kv[:16] == 7).all()
    assert (cache.mode, len(caplog.records)) == ("host", 1)
    assert daemon.metric("cuda_fallback_windows", reason="daemon") == SLOTS


def test_full_gpu_means_host_mode(start_daemon):
    daemon = start_daemon()
    kv = torch.zeros((1, MI), dtype=torch.uint8, device="cuda")
    ballast = torch.empty(free_bytes() - 600 * MI, dtype=torch.uint8, device="cuda")
    try:
        assert PagedCache(daemon.client().namespace("m", MI), [kv]).mode == "host"
    finally:
        del ballast
        torch.cuda.empty_cache()


def test_context_fits_the_room_that_auto_leaves_for_it(start_daemon):
    client, kv = start_daemon().client(), torch.zeros((1, MI), dtype=torch.uint8, device="cuda")
    before = free_bytes()
    with PagedCache(client.namespace("m", MI), [kv], mode="ipc"):
        taken = before - free_bytes() - 256 * MI
    print(f"the daemon's context takes {taken // MI} MiB")
    assert 0 < taken <= CONTEXT_BYTES


def test_doctor_passes_every_mode(roomy_daemon):
    result = tierd("doctor", "--address", roomy_daemon.address, "--json")
    states = {each["check"]: each["state"] for each in json.loads(result.stdout)["findings"]}
    assert [states[check] for check in ("driver", "mode ipc", "mode host")] == ["ok"] * 3
