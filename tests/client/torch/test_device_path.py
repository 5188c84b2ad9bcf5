"""PagedCache's CUDA path on CPU tensors, with stand-ins for the driver and for torch's streams.

These tests check its indexing and the order of its steps. tests/gpu runs the real kernels.
"""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.client.torch import test_paged_cache as on_cpu
from tests.support import cuda_stand_in
from tests.support.daemon import eventually
from tests.support.data import chain
from tierd.runtime import cuda
from tierd_client.torch import device, paged

pytestmark = pytest.mark.parametrize("mode", ["ipc", "host"])


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    daemon = start_shared_daemon(started=False, command=(sys.executable, cuda_stand_in.__file__))
    daemon.env["STAND_IN_FOLDER"] = str(daemon.folder)
    daemon.driver = cuda_stand_in.StandInDriver(daemon.folder, "engine")
    yield daemon.start()
    daemon.close()


@pytest.fixture
def steps(monkeypatch):
    """Replaces torch's streams and events, and lists what is asked of them."""
    steps = []
    stream = SimpleNamespace(wait_event=lambda event: steps.append(f"wait for {event}"))
    engine = SimpleNamespace(record_event=lambda: "the engine")
    done = SimpleNamespace(record=lambda _: None, synchronize=lambda: steps.append("finish"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: done)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: engine)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    return steps


@pytest.fixture
def client(daemon, steps, monkeypatch):
    """A client whose every PagedCache takes the CUDA path."""
    paths = []

    def open_path(blocks, layout, mode, window_bytes):
        paths.append(device.DevicePath(blocks, torch.device("cpu", 0), mode, window_bytes))
        return paths[-1]

    def tensor_at(address, size, _):
        memory = (ctypes.c_uint8 * size).from_address(daemon.driver.host_address(address))
        return torch.frombuffer(memory, dtype=torch.uint8)

    monkeypatch.setattr(cuda, "_driver", lambda: daemon.driver)
    monkeypatch.setattr(paged, "_open_path", open_path)
    monkeypatch.setattr(device, "_tensor_at", tensor_at)
    with daemon.client() as client:
        yield client
        client.purge_tenant()
        for path in paths:
            path.pipeline.close()
        eventually(lambda: not any(daemon.folder.glob("gpu-*")))


@pytest.mark.parametrize("layout", on_cpu.LAYOUTS)
def test_blocks_return_in_every_layout(client, mode, layout):
    on_cpu.test_blocks_return_to_other_ids_and_spare_their_neighbours(client, "cpu", mode, layout)


def test_long_load_stops_at_a_hole(client, mode):
    on_cpu.test_long_load_stops_at_a_hole(client, "cpu", mode)


def test_blocks_return_in_deterministic_mode(client, mode, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    on_cpu.test_blocks_return_to_other_ids_and_spare_their_neighbours(client, "cpu", mode, "packed")


def test_each_slot_follows_the_engines_work_and_ends_before_the_next(
    client, mode, steps, monkeypatch
):
    monkeypatch.setattr(device.DeviceTensors, "_move", lambda *_: steps.append("kernel"))
    layers = [on_cpu.noise(8, 2048, device="cpu")]
    cache, keys = on_cpu.paged(client, layers, mode=mode, window_bytes=3 * 8192), chain("a", 8)
    assert cache.store(keys, range(8)).result() == cache.load(keys, range(8)).result() == 8
    assert steps == ["wait for the engine", "kernel", "finish"] * 8
