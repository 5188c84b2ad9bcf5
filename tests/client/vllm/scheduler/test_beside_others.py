"""tierd inside MultiConnector, beside a stand-in for a connector that fetches from a prefiller."""

import pytest

from tests.client.vllm.scheduler.driver import continued, tokens
from tests.client.vllm.scheduler.fetcher_stand_in import FETCHER, Fetcher
from tests.client.vllm.scheduler.rank import Rank

PROMPT, FETCH = tokens(1, 70), {"do_remote_prefill": True}


@pytest.fixture(params=[[None, FETCHER], [FETCHER, None]], ids=["tierd first", "tierd last"])
def children(request):
    return request.param


@pytest.fixture
def unchecked(monkeypatch):
    """The model writes no KV, and so what tierd stores of it is wrong."""
    return lambda: monkeypatch.setattr(Rank, "forward", lambda *_: None)


def test_tierd_leaves_a_remote_prefill_to_the_other(start, children, unchecked):
    engine = start(children=children)
    assert [engine.run(PROMPT) for _ in range(2)] == [0, 64]
    unchecked()
    assert engine.run(PROMPT, params=FETCH) == 69
    assert engine.loads == 1
    assert engine.connector.sub_connectors[children.index(FETCHER)].fetched == [69]


def test_tierd_alone_loads_a_remote_prefill(start):
    engine = start(children=[None])
    assert [engine.run(PROMPT, params=FETCH) for _ in range(2)] == [0, 64]


def test_a_failed_load_recomputes_whatever_the_outer_policy(start, daemon, children):
    engine = start(children=children)
    assert engine.scheduler.vllm_config.kv_transfer_config.kv_load_failure_policy == "fail"
    engine.run(PROMPT)
    engine.scheduler.reset_prefix_cache()
    request = engine.add(PROMPT)
    tierd = engine.connector.sub_connectors[children.index(None)]
    tierd._manager._requests[request.request_id].keyed.lookup.future.result()
    daemon.client().purge_tenant()
    engine.drain()
    assert (engine.loads, engine.reused[request.request_id], request.num_output_tokens) == (1, 0, 1)


@pytest.mark.parametrize("at_once", [False, True])
def test_what_another_loaded_is_not_stored_nor_what_builds_on_it(
    start, children, unchecked, at_once
):
    engine, longer = start(children=children), PROMPT + tokens(2, 100)
    engine.run(PROMPT[:33])
    unchecked()
    engine.add(PROMPT, reply=40, params=FETCH | {"at_once": at_once})
    engine.add(longer)  # It may be admitted in the same step.
    for _ in range(20):
        engine.step()
    before = sum(engine.started.values())
    engine.add(longer + tokens(3, 40))
    engine.drain()
    assert engine.run(longer + tokens(4, 40), forget=False) >= 160
    assert sum(engine.started.values()) == before
    assert not at_once or start().run(longer) == 32
    engine.run(branch := PROMPT[:32] + tokens(5, 40), forget=False)  # on the engine's own KV
    assert engine.run(branch) == 64


@pytest.mark.parametrize(
    ("weight", "trusted", "stored"), [(1, False, 64), (2, False, 0), (2, True, 64)]
)
def test_a_prefillers_kv_is_stored_if_it_names_the_same_weights(
    start, daemon, children, unchecked, weight, trusted, stored
):
    prefiller = start(weight=weight)
    prefiller.run(PROMPT, params={"do_remote_decode": True})
    daemon.client().purge_tenant()
    decoder = start(children=children, options={"trust_other_connectors": trusted})
    unchecked()
    assert decoder.run(PROMPT, params=prefiller.reply_params | FETCH) == 69
    assert decoder.run(PROMPT) == stored


def handoff_of(prefiller, daemon):
    prefiller.run(PROMPT, params={"do_remote_decode": True})
    daemon.client().purge_tenant()
    return prefiller.reply_params


def test_a_decoder_stores_its_first_fetch_after_an_update(start, daemon, children, unchecked):
    params, decoder = handoff_of(start(weight=2), daemon), start(children=children)
    decoder.reload(2)
    unchecked()
    assert (decoder.run(PROMPT, params=params | FETCH), decoder.run(PROMPT)) == (69, 64)


def test_the_engines_own_hit_inside_a_block_is_not_taken_for_a_load(start, children):
    engine = start("full mamba", children=children, match_unit=4)
    engine.run(PROMPT[:26])
    assert (engine.run(PROMPT, forget=False), engine.run(PROMPT)) == (24, 64)


def test_anothers_load_that_ends_in_the_same_block_is_not_stored(start, children, unchecked):
    engine = start("full mamba", children=children, match_unit=4)
    engine.run(PROMPT[:22])
    unchecked()
    before, at_once = sum(engine.started.values()), FETCH | {"at_once": True}
    assert engine.run(PROMPT[:27], reply=40, forget=False, params=at_once) == 26
    assert sum(engine.started.values()) == before


def test_a_request_that_vllm_admits_without_asking_tierd_is_checked_too(start, unchecked):
    engine = start(children=[FETCHER, None])
    unchecked()
    engine.run(PROMPT, params=FETCH)
    request = engine.add(PROMPT + tokens(2, 40), params={"undecided": True})
    request.prefix_cache_hit_limit = 80  # as `prompt_logprob_start` sets it
    engine.drain()
    assert (engine.reused[request.request_id], engine.started) == (64, {})


def test_a_request_that_recomputes_anothers_load_is_stored(start, children, monkeypatch):
    engine = start(children=children)
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "forward", lambda *_: None)
        request = engine.add(PROMPT, reply=9, params=FETCH)
        engine.step_until(lambda: request.num_output_tokens)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0)
    pool = engine.scheduler.kv_cache_manager.block_pool
    pool.free_blocks(pool.get_new_blocks(pool.get_num_free_blocks()))  # This evicts them all.
    engine.drain()
    assert engine.run(longer := PROMPT + tokens(2, 70), forget=False) == 64
    assert engine.run(longer) == 128


def test_a_prefiller_with_another_config_is_not_trusted(start, daemon, children, unchecked):
    params = handoff_of(start(model={"hf_overrides": {"rms_norm_eps": 0.5}}), daemon)
    decoder = start(children=children)
    unchecked()
    assert (decoder.run(PROMPT, params=params | FETCH), decoder.run(PROMPT)) == (69, 0)


@pytest.mark.parametrize(
    ("children", "fetch"), [([None, FETCHER], {"cached": True}), ([FETCHER, None, FETCHER], FETCH)]
)
def test_a_prefiller_does_not_vouch_for_a_cache(start, daemon, unchecked, children, fetch):
    params = handoff_of(start(), daemon)
    decoder = start(children=children, options={"prefill_wait": 0.05})
    unchecked()
    assert (decoder.run(PROMPT, params=params | fetch), decoder.run(PROMPT)) == (69, 0)


def test_a_load_within_a_step_is_never_trusted_since_it_may_fail(start, children, unchecked):
    engine = start(children=children, options={"trust_other_connectors": True})
    unchecked()
    assert (engine.run(PROMPT, params=FETCH | {"at_once": True}), engine.run(PROMPT)) == (69, 0)


def test_kv_that_builds_on_anothers_stays_unstored_once_that_is_evicted(start, unchecked):
    engine = start("window window", blocks=24, children=[None, FETCHER])
    longer = PROMPT + tokens(2, 200)
    unchecked()
    engine.run(PROMPT, params=FETCH)
    engine.run(longer, forget=False)
    for seed in range(2, 40, 2):  # In time, only the last window stays in the engine's cache.
        engine.run(tokens(50 + seed, 33), forget=False, hints={"store": False})
        engine.run(longer + tokens(seed, 3), forget=False)
    assert engine.run(longer + tokens(77, 100), forget=False) == 256
    assert not engine.started


def cut_prompts(engine):
    def cut(request):  # as NixlConnector does to a prefiller's, for some models
        if request.kv_transfer_params:
            del request.prompt_token_ids[-1], request._all_token_ids[-1]
            request.num_prompt_tokens -= 1
            request.block_hashes.clear()
            request.update_block_hashes()
            engine.truth[request.request_id] = continued(request.prompt_token_ids, 12)

    fetchers = [each for each in engine.connector.sub_connectors if isinstance(each, Fetcher)]
    fetchers[-1].on_new_request = cut


def test_keys_follow_a_prompt_that_another_connector_cuts(start, children):
    engine, prompt = start(children=children, drafts=2), tokens(1, 65)
    cut_prompts(engine)
    engine.add(list(prompt), params={"do_remote_decode": True})
    engine.drain()
    assert engine.run(prompt + tokens(2, 20)) == 32  # The second chunk looks at the last token.


def test_a_cut_prompt_that_tierd_was_not_asked_about_is_not_stored(start):
    engine, prompt = start(children=[FETCHER, None, FETCHER]), tokens(1, 64)
    cut_prompts(engine)
    engine.add(list(prompt), reply=4, params={"undecided": True}).prefix_cache_hit_limit = 0
    engine.drain()
    assert engine.run(prompt + tokens(2, 20)) == 0
