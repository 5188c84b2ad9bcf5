"""The leases of `kv_hints`, which are pins."""

from importlib.metadata import version
from itertools import count

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.client.vllm.scheduler.configs import PAGE_BYTES
from tests.client.vllm.scheduler.driver import tokens
from tests.support.daemon import eventually

PROMPT, OTHER = tokens(1, 70), tokens(2, 100)
_IDS = map(str, count())


def hints(*actions):
    actions = [KvHintAction(next(_IDS), kind, "1.0", payload) for kind, payload in actions]
    return {"kv_hints": KvHintsEnvelope("0.1", next(_IDS), actions)}


def retain(lease, seconds=600):
    return "cpu.retain", {"lease_id": lease, "ttl_s": seconds}


def release(lease):
    return "cpu.release", {"lease_id": lease}


@pytest.fixture
def pinned(daemon):
    client = daemon.client()
    return lambda: client.status().pinned_bytes // (4 * PAGE_BYTES)


def test_a_release_ends_only_its_own_lease_from_any_engine(start, pinned):
    engine, odd = start(), "\ud800 " * 100
    engine.run(PROMPT, **hints(retain("a"), retain(odd)))
    engine.run(OTHER, **hints(retain("a")))
    eventually(lambda: pinned() == 2 + 3)
    start(options={"salted_only": True}).run([1], **hints(release("a")))
    eventually(lambda: pinned() == 2)
    engine.run([1], **hints(release(odd)))
    eventually(lambda: pinned() == 0)


def test_a_release_cancels_the_retain_of_a_running_request_but_not_its_own(start, pinned):
    engine = start()
    engine.add(PROMPT, **hints(retain("a")))
    engine.add(OTHER, reply=9, **hints(release("a"), retain("a")))
    engine.drain()
    eventually(lambda: pinned() >= 3)
    assert pinned() == 3


def test_a_second_retain_never_shortens_a_lease(start, pinned):
    engine = start()
    engine.run(PROMPT, **hints(retain("a")))
    engine.run(PROMPT, **hints(retain("a", 0.01)))
    engine.run(OTHER, **hints(retain("b", 2)))
    eventually(lambda: pinned() >= 3)
    eventually(lambda: pinned() < 3)
    assert pinned() == 2


def test_max_keep_seconds_caps_a_lease_and_a_wrong_action_is_ignored(start, pinned):
    engine = start(options={"max_keep_seconds": 2})
    engine.run(OTHER, **hints(retain("a", -1), retain(7), ("cpu.unknown", {})))
    engine.run(PROMPT, **hints(retain("a")))
    eventually(lambda: pinned() == 2)
    eventually(lambda: pinned() == 0)
    assert engine.run(OTHER) == 96


@pytest.mark.skipif(version("vllm").startswith("0.35."), reason="vLLM 0.35 has no such action")
def test_an_invalidate_ends_a_lease_or_keeps_a_request_from_being_stored(start, pinned):
    engine = start()
    engine.run(PROMPT, **hints(retain("a")))
    eventually(lambda: pinned() == 2)
    actions = [("cpu.invalidate", each) for each in ({"lease_id": "a"}, {"scope": "request"})]
    engine.run(OTHER, **hints(*actions))
    eventually(lambda: pinned() == 0)
    assert (engine.run(PROMPT), engine.run(OTHER)) == (64, 0)
