"""Weights that change, or go away, while the engine has work."""

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from tests.client.vllm.scheduler.driver import continued, tokens
from tests.client.vllm.scheduler.rank import Rank
from tierd_client.vllm.worker.identity import LoadedWeights

PROMPT = tokens(1, 70)


def test_kv_from_an_unknown_adapter_is_not_stored_for_a_later_one(start, monkeypatch):
    engine, adapters, lora = start(), {}, LoRARequest("name", 1, "/path")
    monkeypatch.setattr(LoadedWeights, "adapters", lambda _: dict(adapters))
    engine.run(PROMPT, lora_request=lora)
    adapters[1] = "overwritten"
    assert engine.run(PROMPT + tokens(2, 70), forget=False, lora_request=lora) == 64
    assert not engine.started
    assert [engine.run(PROMPT, lora_request=lora) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize("reply", [1, 80])
def test_kv_that_was_loading_during_a_reload_is_not_stored(start, monkeypatch, reply):
    engine, longer = start(), PROMPT + tokens(2, 70)
    engine.run(PROMPT)
    engine.scheduler.reset_prefix_cache()
    loading = engine.add(PROMPT, reply)
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "forward", lambda *_: None)  # the engine mixes the two, as vLLM does
        with monkeypatch.context() as slow:
            slow.setattr(engine.ranks[0].connector._worker, "get_finished", list)
            while not engine.loads:
                engine.step()
            engine.reload(2)
            engine.add([1])
            engine.step()
        engine.step_until(lambda: loading.num_output_tokens)
        assert engine.run(longer, forget=False) == 64
    assert start(weight=2).run(longer) == 0


def test_a_block_that_was_part_filled_during_a_reload_is_not_stored(start, monkeypatch):
    engine, text = start(), continued([1, 2, 3], 70)[0] + tokens(2, 70)
    running = engine.add(text[:3], reply=70)
    engine.step_until(lambda: running.num_output_tokens)
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "forward", lambda *_: None)
        engine.reload(2)
        engine.run([1], forget=False)
        assert engine.run(text, forget=False) == 64
    assert start(weight=2).run(text) == 0


def test_a_hit_that_ends_inside_a_block_of_old_weights_is_not_stored(start, monkeypatch):
    engine = start("full mamba", match_unit=4)
    engine.run(PROMPT[:10])
    engine.reload(2)
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "forward", lambda *_: None)
        assert engine.run(PROMPT, forget=False) == 8
    assert start("full mamba", match_unit=4, weight=2).run(PROMPT) == 0


@pytest.mark.parametrize("shared", [8, 16])
def test_a_new_state_beside_an_old_attention_block_is_not_stored(start, monkeypatch, shared):
    engine = start("full mamba", match_unit=4)
    old = engine.add(PROMPT[:shared] + tokens(2, 54))
    engine.drain()
    if shared == 8:  # vLLM may give a full block a second hash, for a part of it.
        pool = engine.scheduler.kv_cache_manager.block_pool
        (block,) = pool.get_cached_block(old.block_hashes[3], [0])
        pool.cache_partial_block(old, block, 8, 0, 16)
    engine.reload(2)
    assert engine.run(PROMPT[:10], forget=False) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "forward", lambda *_: None)
        assert engine.run(PROMPT, forget=False) == 8
    assert start("full mamba", match_unit=4, weight=2).run(PROMPT) == 0


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_short_first_prompt_after_an_update_spoils_no_later_one(start, ahead, reset):
    engine = start()  # Its own cache is empty, so it needs no reset.
    engine.reload(2)
    for _ in range(ahead):
        engine.add([1])
    engine.run(PROMPT[:20], forget=reset)  # This fills a block, but no chunk.
    assert engine.run(PROMPT, forget=False) == 16
    assert engine.run(PROMPT) == 64


def test_a_reset_after_an_update_lets_an_engine_that_stopped_at_its_last_reply_store(start):
    engine = start()  # An engine in the caller's process takes no step after that reply.
    request = engine.add(PROMPT[:20])
    engine.step_until(request.is_finished)
    engine.reload(2)
    engine.run(PROMPT[:20])
    assert (engine.run(PROMPT, forget=False), engine.run(PROMPT)) == (16, 64)


@pytest.mark.parametrize("noticed", [False, True])
def test_a_reset_that_restarts_running_requests_lets_the_engine_store(start, monkeypatch, noticed):
    engine = start()
    running = engine.add(PROMPT[:20], reply=9)
    engine.step_until(lambda: running.num_output_tokens)
    engine.reload(2)
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "forward", lambda *_: None)
        if noticed:
            engine.add([1], reply=9)
            engine.step()
    engine.preempt_all(reset_connector=False)
    engine.drain()
    assert (engine.run(PROMPT, forget=False), engine.run(PROMPT)) == (16, 64)


def test_a_sleeping_engines_weights_are_not_read(start, monkeypatch):
    engine = start()
    engine.run(PROMPT)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    with monkeypatch.context() as patch:
        patch.setattr(LoadedWeights, "weights", lambda _: pytest.fail("read unmapped weights"))
        queued = engine.add(PROMPT)
        engine.scheduler.finish_requests(queued.request_id, RequestStatus.FINISHED_ABORTED)
        assert engine.scheduler.has_requests()
        engine.drain()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert engine.run(PROMPT) == 64


def test_blocks_follow_a_draft_models_weights(start):
    engine = start(drafts=3)
    assert [engine.run(PROMPT, reply=8) for _ in range(2)] == [0, 64]
    engine.ranks[0].draft.weight.data.fill_(1)
    assert [engine.run(PROMPT, reply=8) for _ in range(2)] == [0, 64]
    assert start(drafts=3).run(PROMPT, reply=8) == 64


def test_blocks_outlive_a_sleep_that_discards_the_weights_and_the_kv(start):
    engine = start()
    engine.run(PROMPT)
    rank = engine.ranks[0]
    for weight, reused in ((1, 64), (2, 0), (1, 64)):
        engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        engine.scheduler.reset_prefix_cache(reset_connector=True)
        rank.discard_memory()
        queued = engine.add(PROMPT)
        handshake = {(0, 0): rank.connector.get_handshake_metadata()}
        engine.connector.set_xfer_handshake_metadata_pp_aware(handshake)
        rank.model.weight.data.fill_(weight)
        engine.scheduler.set_pause_state(PauseState.UNPAUSED)
        engine.drain()
        assert engine.reused[queued.request_id] == reused
