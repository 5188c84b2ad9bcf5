"""Once a call has raised, tierd leaves the caller's memory alone, and the client still works."""

import itertools
import sys
import time

import numpy as np
import pytest
import torch

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.interrupts import hanging, settle, signal_when
from tierd_client import WindowRevoked, block_keys
from tierd_client._transport import pipeline
from tierd_client.torch import BlockPool, PagedCache

REFILL = 0xEE


def interrupted_at(step, call):
    """Raises at the step-th place where Python could run a signal handler, if there is one."""
    steps = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            in_finalizer = (
                "__del__" in frame.f_code.co_name or "weakref" in frame.f_code.co_filename
            )
            if not in_finalizer and next(steps) == step:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_buffer_refilled_after_an_interrupt_is_neither_stored_nor_written(
    start_faulty_daemon, transport
):
    daemon = start_faulty_daemon(ram_size="256Mi")
    blocks, keys = daemon.client(transport=transport).namespace("m", 2 * MI), chain("a", 32)
    memory = np.frombuffer(bytearray(content(blocks, keys)), np.uint8)
    for call in (blocks.put, blocks.get):
        with daemon.fault("hung_copy"):
            with signal_when(hanging(daemon)):
                call(keys, memory)
            memory[:] = REFILL
        settle(daemon)
        get(blocks, keys)  # which checks the bytes of whatever was stored
        put(blocks, keys)
        assert (memory == REFILL).all()
    assert get(blocks, keys) == 32


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_any_handlers_exception_gets_through_and_revokes_a_lent_window(
    start_faulty_daemon, transport
):
    daemon = start_faulty_daemon(ram_size="256Mi")
    client = daemon.client(transport=transport)
    blocks = client.namespace("m", 2 * MI)
    for kind in (KeyboardInterrupt, TimeoutError, ValueError):
        keys, window = chain(kind, 4), client.window(8 * MI)
        window.buffer[:] = content(blocks, keys)
        with daemon.fault("hung_copy"):
            with signal_when(hanging(daemon), kind):
                blocks.put(keys, window.buffer)
            window.buffer[:] = bytes(8 * MI)
        settle(daemon)
        assert get(blocks, keys) == 0
        with pytest.raises(WindowRevoked):
            blocks.get(keys, window.buffer)


@pytest.mark.parametrize("path", ["one slot", "ring", "window"])
def test_interrupt_at_every_step_of_a_put_and_a_get(client, monkeypatch, path):
    monkeypatch.setattr(pipeline, "SLOT_BYTES", 8 * KI if path == "ring" else 64 * KI)
    blocks, stored = client.namespace("m", 4 * KI), chain("stored", 6)
    put(blocks, stored)
    for op in ("put", "get"):
        for step in itertools.count():
            keys = chain(step, 6) if op == "put" else stored
            window = client.window(24 * KI) if path == "window" else None
            memory = np.frombuffer(window.buffer if window else bytearray(24 * KI), np.uint8)
            memory[:] = np.frombuffer(content(blocks, keys), np.uint8)
            call = getattr(blocks, op)
            interrupted = interrupted_at(step, lambda: call(keys, memory))  # noqa: B023
            memory[:] = REFILL
            assert get(blocks, stored) == 6
            get(blocks, keys)
            assert (window and window.revoked) or (memory == REFILL).all()
            if window:
                window.close()
            if not interrupted:
                break
        assert step > 30
    eventually(lambda: client.status().clients[0].windows <= 4)


def test_interrupted_wait_for_a_paged_transfer_frees_its_tensors(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="64Mi")
    blocks, keys = daemon.client().namespace("m", 64 * KI), chain("a", 32)
    data = torch.frombuffer(bytearray(content(blocks, keys)), dtype=torch.uint8).view(32, -1)
    cache = PagedCache(blocks, [data], window_bytes=512 * KI)
    for start in (cache.store, cache.load):
        with daemon.fault("hung_copy"):
            with signal_when(hanging(daemon)):
                (transfer := start(keys, range(32))).result()
            data.fill_(REFILL)
        assert transfer.result() < 32
        get(blocks, keys)
        put(blocks, keys)
        assert (data == REFILL).all()


def test_wait_that_runs_out_leaves_a_paged_transfer_running(start_faulty_daemon):
    daemon = start_faulty_daemon()
    cache = PagedCache(daemon.client().namespace("m", MI), [torch.ones(12, MI, dtype=torch.uint8)])
    with daemon.fault("hung_copy"), pytest.raises(TimeoutError):
        (store := cache.store(chain("a", 12), range(12))).result(0.05)
    assert store.result() == 12


def test_interrupted_acquire_gives_its_blocks_back_untouched(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="64Mi")
    blocks, data = daemon.client().namespace("m", MI), torch.zeros(13, MI, dtype=torch.uint8)
    pool, tokens = BlockPool(PagedCache(blocks, [data]), 1), list(range(13))
    put(blocks, block_keys(tokens, 1))
    with daemon.fault("hung_copy"), signal_when(hanging(daemon)):
        pool.acquire(tokens)
    settle(daemon)
    time.sleep(0.1)
    assert pool.used_blocks == 0 and not data.any()
    assert pool.acquire(tokens).loaded_tokens == 12
