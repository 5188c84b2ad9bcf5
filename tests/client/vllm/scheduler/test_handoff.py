"""A prefiller and a decoder, which the test steps in turn."""

import time

import pytest

from tests.client.vllm.scheduler.driver import tokens
from tests.client.vllm.scheduler.rank import Rank

PROMPT, PREFILL = tokens(1, 260), {"do_remote_decode": True}


def prefill(engine, params=PREFILL):
    """Stops at the reply, when the last chunks are still to be stored."""
    request = engine.add(PROMPT, params=params)
    engine.step_until(request.is_finished)
    return engine.reply_params


def gave_up(engine):
    return engine.metrics["skipped_loads", "prefiller"]


@pytest.mark.parametrize("kinds", ["full full", "full window"])
def test_the_decoder_waits_for_chunks_that_are_still_being_stored(start, kinds):
    prefiller, decoder = start(kinds), start(kinds, options={"prefill_wait": 30})
    request = decoder.add(PROMPT, params=prefill(prefiller))
    for _ in range(100):
        decoder.step()
    assert not request.num_computed_tokens
    prefiller.drain()
    decoder.drain()
    assert (decoder.reused[request.request_id], gave_up(decoder)) == (256, 0)


@pytest.mark.parametrize("kinds", ["full full", "full window", "full window mamba"])
def test_the_prefiller_promises_what_it_stores(start, kinds):
    prefiller, decoder = start(kinds), start(kinds)
    for length in 1, 31, 32, 33, 95, 96, 97, 112, 200:
        prefiller.run(prompt := tokens(length, length), params=PREFILL)
        reused = decoder.run(prompt, params=prefiller.reply_params)
        assert reused <= prefiller.reply_params["tierd"]["prefilled"]["tokens"]
        # Where there are windows, vLLM loads no chunk that ends the prompt.
        assert length - reused <= {"full full": 31, "full window": 32}.get(kinds, 16)
    assert not gave_up(decoder)


def test_the_decoder_loads_what_a_dead_prefiller_left_and_computes_the_rest(start):
    prefiller, decoder = start(), start(options={"prefill_wait": 0.3})
    prefiller.run(PROMPT[:70])
    with pytest.MonkeyPatch.context() as dead:
        dead.setattr(prefiller.ranks[0].connector._worker, "submit_store", lambda *_: True)
        params = prefill(prefiller)
    assert (decoder.run(PROMPT, params=params), gave_up(decoder)) == (64, 1)


def test_a_step_that_outlasts_the_wait_does_not_end_it(start):
    prefiller, decoder = start(), start(options={"prefill_wait": 0.2})
    with pytest.MonkeyPatch.context() as dead:
        dead.setattr(prefiller.ranks[0].connector._worker, "submit_store", lambda *_: True)
        request = decoder.add(PROMPT, params=prefill(prefiller))
    while decoder.connector._manager._requests[request.request_id].wait.tokens < 0:
        decoder.step()
    start().run(PROMPT)
    time.sleep(0.3)
    decoder.drain()
    assert decoder.reused[request.request_id] == 256


@pytest.mark.parametrize("change", [{"weight": 2}, {"options": {"chunk_bytes": 1}}])
def test_the_decoder_does_not_wait_for_blocks_that_it_cannot_use(start, change):
    prefiller, decoder = start(**change), start(options={"prefill_wait": 100})
    assert (decoder.run(PROMPT, params=prefill(prefiller)), gave_up(decoder)) == (0, 0)


def test_a_request_that_is_not_stored_is_neither_awaited_nor_stored_by_the_decoder(start):
    prefiller, decoder = start(), start(options={"prefill_wait": 100})
    params = prefill(prefiller, PREFILL | {"tierd": {"store": False}})
    assert decoder.run(PROMPT, params=params) == 0
    assert not prefiller.started and not decoder.started


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("weight", [1, 2])
@pytest.mark.parametrize(("length", "computed"), [(20, 0), (110, 95)])
def test_a_prefiller_names_its_weights_unless_it_has_replaced_them(
    start, monkeypatch, overlap, weight, length, computed
):
    """The engine is busy, and its weights are set just before the prefill's last step."""
    prefiller = start(overlap=overlap)
    old = prefill(prefiller)["tierd"]["prefilled"]["weights"]
    monkeypatch.setattr(Rank, "forward", lambda *_: None)  # vLLM mixes the old KV and the new
    busy = prefiller.add([1], reply=400)
    prefiller.step_until(lambda: busy.num_output_tokens >= 5)
    request = prefiller.add(tokens(2, length), params=PREFILL | {"tierd": {"store": False}})
    prefiller.step_until(lambda: request.num_computed_tokens >= computed)
    prefiller.reload(weight)
    prefiller.step_until(request.is_finished)
    named = prefiller.reply_params["tierd"].get("prefilled", {}).get("weights")
    assert named == (old if weight == 1 else None)


def test_only_a_prefill_gets_params_in_its_reply(start):
    assert prefill(start(), params=None) is None


@pytest.mark.parametrize(
    "wrong",
    [
        *({"nodes": nodes} for nodes in ("a", [1], ["a"] * 65, ["\ud800"], ["a" * 254])),
        *({"tokens": tokens} for tokens in ("1", -1, 10**18)),
        {"model": None},
        {"later": 1},
    ],
)
def test_a_handoff_that_makes_no_sense_costs_no_hit(start, wrong):
    engine = start(options={"prefill_wait": 100})
    engine.run(PROMPT, params=PREFILL)
    handoff = engine.reply_params["tierd"]["prefilled"] | wrong
    assert engine.run(PROMPT, hints={"prefilled": handoff}) == 256
