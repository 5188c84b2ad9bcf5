"""The logic above the CUDA driver, on a stand-in for it. tests/gpu has the real thing."""

import ctypes
import json
import sys
from contextlib import closing

import pytest
import torch

from tests.client.torch.test_paged_cache import LAYOUTS, raw
from tests.support import cuda_stand_in
from tests.support.daemon import eventually, tierd
from tests.support.data import MI, chain, content, get, put
from tierd.cli.doctor import check_transfers
from tierd.runtime import cuda
from tierd_client import CudaUnavailable, Timeout
from tierd_client._transport.cuda import BounceWindow, GpuWindows
from tierd_client._transport.pipeline import Pipeline
from tierd_client.torch.layout import Layout, find_rows

SIZE, SLOT, SLOTS = 300 * 4096, 4 * MI, 3
KEYS = chain("a", 12)


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    daemon = start_daemon(started=False, command=(sys.executable, cuda_stand_in.__file__))
    daemon.env["STAND_IN_FOLDER"] = str(daemon.folder)
    daemon.driver = cuda_stand_in.StandInDriver(daemon.folder, "engine")
    monkeypatch.setattr(cuda, "_driver", lambda: daemon.driver)
    return daemon.start()


def inject(daemon, role, fault):
    (daemon.folder / f"cuda-{role}").write_text(fault)


def allocations(daemon, suffix=""):
    return sum(path.suffix == suffix for path in daemon.folder.glob("gpu-*"))


class Engine:
    """Stages bytes through its GPU windows, as PagedCache does with kernels."""

    def __init__(self, daemon, mode="auto", gpu=0, **options):
        self.client = daemon.client(**options)
        self.blocks = self.client.namespace("m", SIZE)
        self.windows = GpuWindows(self.blocks.connection, gpu, mode, SLOT, SLOTS)
        self.pipeline = Pipeline(self.blocks.connection, self.windows.open, SLOT, SLOTS, True)

    def store(self, keys):
        def gather(window, start, stop):
            with closing(cuda.Stream(window.gpu)) as stream:
                stream.write(window.pointer, content(self.blocks, keys[start:stop]))
                if isinstance(window, BounceWindow):
                    stream.copy([(window.pointer, window.address, window.size)], to_gpu=False)

        return self.pipeline.store(self.blocks.batch(keys, None, None), gather)

    def load(self, keys):
        def scatter(window, start, stop):
            with closing(cuda.Stream(window.gpu)) as stream:
                if isinstance(window, BounceWindow):
                    stream.copy([(window.pointer, window.address, window.size)], to_gpu=True)
                loaded = stream.read(window.pointer, (stop - start) * SIZE)
            right_bytes = loaded == content(self.blocks, keys[start:stop])
            assert right_bytes

        return self.pipeline.load(self.blocks.batch(keys, None, None), scatter)

    def round_trip(self, keys=KEYS):
        return (
            self.store(keys).result()
            == self.load(keys).result()
            == get(self.blocks, keys)
            == len(keys)
        )


@pytest.mark.parametrize(
    ("mode", "transport"), [("auto", "auto"), ("ipc", "auto"), ("host", "auto"), ("ipc", "grpc")]
)
def test_blocks_cross_in_each_mode_and_closing_frees_everything(daemon, mode, transport):
    assert daemon.metric("page_locked_bytes") == 0
    engine = Engine(daemon, mode, transport=transport)
    assert engine.round_trip()
    assert daemon.metric("call_seconds_count", op="put") == (4 if transport == "grpc" else 1)
    assert bool(daemon.metric("windows", kind="cuda")) == (mode != "host")
    if mode != "host":
        eventually(lambda: daemon.metric("page_locked_bytes") == 32 * MI)
        assert engine.round_trip(chain("across the locked pieces", 12))
    assert daemon.metric("cuda_fallback_windows") == 0
    engine.pipeline.close()
    eventually(lambda: allocations(daemon) == 0 and not daemon.driver.locked)


def test_gpus_are_matched_by_uuid_not_by_ordinal(daemon):
    inject(daemon, "daemon", "reversed")
    first, second = Engine(daemon, "ipc", gpu=0), Engine(daemon, "ipc", gpu=1)
    assert first.round_trip(chain("a", 6)) and second.round_trip(chain("b", 6))
    assert second.load(chain("a", 6)).result() == 6


@pytest.mark.parametrize(
    ("role", "fault", "reason", "cause"),
    [
        ("engine", "cuIpcGetMemHandle", "export", "cuIpcGetMemHandle: CUDA_ERROR_NOT_SUPPORTED"),
        ("daemon", "cuInit", "daemon", "cuInit"),
        ("daemon", "cuIpcOpenMemHandle", "daemon", "cuIpcOpenMemHandle"),
        ("daemon", "cuMemHostRegister", "daemon", "cuMemHostRegister"),
        ("daemon", "one-gpu", "daemon", "cannot see GPU-62626262"),
        ("daemon", "one-way", "pattern", "pattern came back wrong"),
    ],
)
def test_auto_falls_back_with_one_reason_and_ipc_fails(daemon, caplog, role, fault, reason, cause):
    inject(daemon, role, fault)
    with pytest.raises(CudaUnavailable, match=cause):
        Engine(daemon, "ipc", gpu=1).windows.open()
    eventually(lambda: allocations(daemon) == 0)
    engine = Engine(daemon, gpu=1)
    assert engine.round_trip()
    assert engine.windows.mode == "host"
    assert [cause in record.message for record in caplog.records] == [True]
    assert daemon.metric("cuda_fallback_windows", reason=reason) > 0
    engine.client.close()
    eventually(lambda: daemon.metric("cuda_fallback_windows") == 0)


def test_auto_needs_room_for_the_daemons_context_only_once(daemon):
    inject(daemon, "engine", "full")
    modes = []
    for mode in ("auto", "ipc", "auto"):
        engine = Engine(daemon, mode)
        assert engine.round_trip(chain(len(modes), 3))
        modes.append(engine.windows.mode)
    assert modes == ["host", "ipc", "ipc"]
    assert daemon.metric("cuda_fallback_windows", reason="memory") == 1


def test_host_mode_needs_page_locking_unless_it_is_a_fallback(daemon):
    inject(daemon, "engine", "cuMemHostRegister cuIpcGetMemHandle")
    with pytest.raises(CudaUnavailable, match="cuMemHostRegister"):
        Engine(daemon, "host").windows.open()
    assert Engine(daemon).round_trip()


def test_ring_queues_the_next_copies_before_it_waits_for_one(daemon):
    daemon.crash_and_restart(ram_size="256Mi")  # so that the chain is one piece
    engine = Engine(daemon, "ipc")
    assert engine.round_trip()
    inject(daemon, "daemon", "count-queued")
    assert engine.load(KEYS).result() == 12
    queued = list(map(int, (daemon.folder / "queued").read_text().split()))
    assert len(queued) == 4 and max(queued) > 3 * SIZE  # more than the slot that it waits for


@pytest.mark.parametrize("fault", ["cuMemcpyHtoDAsync", "cuEventRecord", "cuEventSynchronize"])
def test_failed_gpu_copy_ends_a_ring_with_its_cause_and_holds_nothing(daemon, fault):
    engine = Engine(daemon, "ipc")
    assert engine.round_trip()
    inject(daemon, "daemon", fault)
    error = engine.load(KEYS).exception()
    assert (error.reason, error.count) == ("cuda", 0) and fault in str(error)
    inject(daemon, "daemon", "")
    put(whole := engine.client.namespace("whole", 32 * MI), KEYS[:1])
    assert get(whole, KEYS[:1]) == 1


@pytest.mark.parametrize(("transport", "threads"), [("auto", 1), ("grpc", SLOTS)])
def test_slots_are_in_flight_together_and_a_stalled_copy_keeps_its_window(
    daemon, transport, threads
):
    engine = Engine(daemon, "ipc", timeout=2, transport=transport)
    with (
        engine.pipeline.slots.borrow(),
        engine.pipeline.slots.borrow(),
        engine.pipeline.slots.borrow(),
    ):
        inject(daemon, "daemon", "stall")
    store = engine.store(KEYS)
    eventually(lambda: len(list(daemon.folder.glob("stalled-*"))) == threads)
    assert isinstance(store.exception(), Timeout)
    assert allocations(daemon) == allocations(daemon, ".open") == SLOTS
    inject(daemon, "daemon", "")
    eventually(lambda: allocations(daemon) == 0)
    assert engine.blocks.lookup(KEYS).tiers == [None] * 12
    assert engine.round_trip()


def test_daemon_unmaps_the_windows_of_an_engine_that_has_gone(daemon):
    engine = Engine(daemon, "ipc")
    assert engine.round_trip()
    assert allocations(daemon, ".open")
    engine.client.close()
    eventually(lambda: allocations(daemon, ".open") == 0, 2)


def test_windows_attach_again_after_a_restart_or_fall_back(daemon):
    engine = Engine(daemon)
    assert engine.round_trip()
    daemon.crash_and_restart()
    assert engine.round_trip() and engine.windows.mode == "ipc"
    daemon.kill()
    for mapped in daemon.folder.glob("*.open"):  # they die with the process
        mapped.unlink()
    inject(daemon, "daemon", "cuInit")
    daemon.start()
    eventually(lambda: not engine.store(KEYS).exception())
    eventually(lambda: not engine.load(KEYS).exception())
    assert engine.windows.mode == "host"


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"permuted", "odd and mixed"}))
def test_rows_for_the_gather_kernel_spell_out_each_block(layout):
    _, layers = LAYOUTS[layout]("cpu")
    rows = find_rows(Layout(layers))
    for block in (0, len(layers[0]) - 1):
        offsets = rows.word * (rows.starts + block * rows.steps)
        assert offsets.min() >= 0 and offsets.max() + rows.row_bytes <= rows.span
        found = b"".join(ctypes.string_at(rows.address + int(at), rows.row_bytes) for at in offsets)
        assert found == b"".join(raw(layer[block]).numpy().tobytes() for layer in layers)


@pytest.mark.parametrize(("fault", "state"), [("", "ok"), ("cuIpcOpenMemHandle", "warn")])
def test_doctor_tries_each_mode_and_leaves_nothing(daemon, fault, state):
    inject(daemon, "daemon", fault)
    client = daemon.client()
    found = {each.check: each for each in check_transfers(client, 0)}
    assert [found[f"mode {mode}"].state for mode in ("memfd", "ipc", "host")] == ["ok", state, "ok"]
    assert fault in found["mode ipc"].found
    assert not client.status().namespaces


def test_doctor_says_what_to_change(tmp_path):
    config = tmp_path / "tierd.yaml"
    config.write_text(
        f"socket: {tmp_path}/s\nram: {{size: 900Ti}}\ndisk: {{path: {tmp_path}/no/disk, size: 1Gi}}"
    )
    result = tierd("doctor", "--config", config, "--json")
    failed = {
        each["check"]: each["advice"]
        for each in json.loads(result.stdout)["findings"]
        if each["state"] == "fail"
    }
    assert (result.returncode, set(failed)) == (1, {"socket", "memory", "O_DIRECT"})
    assert all(failed.values())


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_cuda_commands_fail_without_a_gpu(command):
    result = tierd(command, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert f"needs an NVIDIA GPU, and torch {torch.__version__} finds none" in result.stderr
