"""tierd inside MultiConnector, beside a stand-in for a connector that fetches from a prefiller."""

import pytest

from tests.client.vllm.scheduler.driver import tokens
from tests.client.vllm.scheduler.fetcher_stand_in import FETCHER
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
