"""The score that llm-d's rules give an engine's KV events."""

import time

import pytest
from vllm.config import KVEventsConfig
from vllm.v1.core.sched.interface import PauseState

from tests.client.vllm.llm_d import Router, events_config, example_weights
from tests.client.vllm.scheduler.configs import BLOCK
from tests.client.vllm.scheduler.driver import tokens
from tests.client.vllm.scheduler.test_transfers import namespaces
from tests.support.daemon import eventually
from tierd_client.engine_keys import engine_keys
from tierd_client.router import stored_models

PROMPT = tokens(1, 6 * BLOCK + 5)  # 3 chunks
GPU, RAM, DISK = (example_weights()[tier] for tier in ("gpu", "cpu", "storage"))
BOTH = pytest.mark.parametrize("keep_tokens", [False, True])


class Pod:
    def __init__(self, engine, router, name):
        self.engine, self.router, self._name = engine, router, name

    def score(self, prompt=PROMPT, salt=None):
        self.engine.drain()
        return self.router.score(self._name, prompt, "model", salt)

    def scores(self, expected, prompt=PROMPT, salt=None):
        eventually(lambda: self.score(prompt, salt) == round(expected, 6))
        assert self.router.most_references() <= 1

    def run(self, prompt=PROMPT, **fields):
        return self.engine.run(prompt, forget=False, **fields)

    def store(self, prompt=PROMPT, **fields):
        """Runs the prompt, and evicts it from the engine once tierd's copy is announced."""
        seen, chunks = len(self.router.events), len(prompt) // (2 * BLOCK)
        self.run(prompt, **fields)

        def announced():
            self.score()
            new = (each for each in self.router.events[seen:] if each["type"] == "BlockStored")
            return sum(each["medium"] != "GPU" for each in new) >= chunks

        eventually(announced)
        self.evict()

    def evict(self):
        for _ in range(3):
            self.run(tokens(time.time_ns(), 300), hints={"store": False})


@pytest.fixture
def pod(start, daemon):
    router, running = Router(BLOCK), {}

    def make(name="a", kinds="full full", ranks=1, drafts=0, **options):
        if name in running:
            running.pop(name).close()
        config = events_config(daemon.folder, name, "model")
        engine = start(kinds, ranks, 45, drafts, events=KVEventsConfig(**config), options=options)
        running[name] = engine
        router.subscribe(config)
        return Pod(engine, router, name)

    yield make
    router.close()


def demote(daemon, name, chunks):
    blocks = namespaces(daemon)[name]
    keys = engine_keys(PROMPT, blocks.namespace.key_scheme)[chunks]
    assert blocks.demote(keys) == len(keys)


@BOTH
def test_the_score_follows_a_prompt_down_the_tiers_and_up_again(pod, daemon, keep_tokens):
    assert GPU > RAM > DISK > 0
    engine = pod(keep_tokens=keep_tokens)
    engine.store()
    engine.scores(6 * RAM)
    demote(daemon, "0/w0/0of1", slice(1, 3))
    engine.scores(2 * RAM + 4 * DISK)
    for _ in range(3):
        assert engine.run() == 6 * BLOCK
        engine.scores(6 * GPU)
    engine.evict()
    engine.scores(6 * RAM)
    stored_models(daemon.client())[0].purge()
    engine.scores(0)
    assert not any(each.ram_bytes for each in daemon.client().status().namespaces)


def test_a_chunk_is_on_the_slowest_tier_of_its_shards(pod, daemon):
    engine = pod(ranks=2)
    engine.store()
    demote(daemon, "0/w0/1of2", slice(0, 1))
    engine.scores(2 * DISK + 4 * RAM)
    namespaces(daemon)["0/w0/0of2"].purge()
    engine.scores(0)
    engine.store()
    engine.scores(2 * DISK + 4 * RAM)


@pytest.mark.parametrize("model", [{"kinds": "window full"}, {"kinds": "mla mla"}, {"drafts": 3}])
def test_other_kinds_of_model_are_scored_by_their_full_layers(pod, model):
    engine = pod(**model, keep_tokens=True)
    engine.store()
    engine.scores(6 * RAM)


def test_what_the_daemon_evicts_is_withdrawn(pod, daemon):
    engine = pod()
    engine.store()
    engine.scores(6 * RAM)
    filler = daemon.client().namespace("filler", 1 << 20)
    for round in range(100):
        keys = [bytes([round, at]) * 8 for at in range(16)]
        filler.put(keys, bytes(16 << 20))
        filler.get(keys, bytearray(16 << 20))
        if not engine.score():
            break
    engine.scores(0)
    assert engine.run() == 0


@BOTH
def test_a_reset_of_the_engines_cache_leaves_tierds_blocks_scored(pod, keep_tokens):
    engine = pod(keep_tokens=keep_tokens)
    engine.store()
    engine.run()
    engine.scores(6 * GPU)
    assert engine.engine.scheduler.reset_prefix_cache()
    engine.run([1])
    engine.scores(6 * RAM)


@BOTH
def test_a_restarted_engine_and_a_neighbour_announce_what_they_never_saw(pod, keep_tokens):
    first, neighbour = (pod(name, keep_tokens=keep_tokens) for name in "ab")
    first.store(cache_salt="alice")
    neighbour.scores(6 * RAM, salt="alice")
    first.run(cache_salt="alice")
    first.scores(6 * GPU, salt="alice")
    restarted = pod(keep_tokens=keep_tokens)
    restarted.scores(6 * RAM, salt="alice")
    assert restarted.score() == restarted.score(salt="bob") == 0


@BOTH
def test_prompt_text_is_kept_only_on_request_and_a_new_router_needs_it(pod, daemon, keep_tokens):
    options = {"keep_tokens": True} if keep_tokens else {}
    pod(**options).store(cache_salt="alice")
    (notes,) = (blocks for name, blocks in namespaces(daemon).items() if "notes" in name)
    note = bytearray(notes.block_bytes)
    assert notes.get(engine_keys(PROMPT, notes.namespace.key_scheme, "alice")[:1], note)
    text = b"".join(token.to_bytes(4, "little") for token in PROMPT[:4])
    assert (text in note, b"alice" in note) == (keep_tokens, keep_tokens)

    restarted = pod(**options)
    restarted.router = Router(BLOCK)
    restarted.router.subscribe(events_config(daemon.folder, "a", "model"))
    eventually(lambda: restarted.score() == 0 and "CPU" in str(restarted.router.events))
    restarted.scores(6 * RAM if keep_tokens else 0, salt="alice")
    restarted.store(cache_salt="alice")
    restarted.scores(6 * RAM, salt="alice")
    restarted.router.close()


def test_a_dead_daemons_blocks_are_withdrawn_and_return_with_it(pod, daemon):
    engine = pod(keep_tokens=True, timeout=1)
    engine.store()
    daemon.wait_until_written()
    daemon.kill()
    engine.scores(0)
    daemon.start()
    engine.scores(6 * DISK)


def test_changes_lost_in_a_gap_are_made_up_without_withdrawing_the_rest(pod, daemon):
    engine = pod()
    engine.store()
    engine.scores(6 * RAM)
    announcer = engine.engine.connector._manager.announcer
    with announcer._edit():  # so that no new stream can begin yet
        blocks = namespaces(daemon)["0/w0/0of1"]
        stream, seen = announcer._follower._stream, len(engine.router.events)
        stream.cancel()
        assert blocks.demote(engine_keys(PROMPT, blocks.namespace.key_scheme)[2:]) == 1
    engine.scores(4 * RAM + 2 * DISK)
    assert announcer._follower._stream is not stream
    assert [each["medium"] for each in engine.router.events[seen:]] == ["STORAGE", "CPU"]


def test_other_weights_withdraw_the_blocks_of_the_old_ones(pod):
    engine = pod(keep_tokens=True)
    engine.store()
    for weight, expected in ((2, 0), (1, 6 * RAM)):
        engine.engine.reload(weight)
        engine.run([1])
        engine.scores(expected)


def test_past_its_limit_the_connector_withdraws_the_oldest_chunks(pod):
    engine, prompts = pod(announce_chunks=6), [tokens(seed, 6 * BLOCK) for seed in range(2, 6)]
    for prompt in prompts:
        engine.store(prompt)
    eventually(lambda: list(map(engine.score, prompts)) == pytest.approx([0, 0, 6 * RAM, 6 * RAM]))
    table = engine.engine.connector._manager.announcer._table
    assert len(table._chunks) == 6 and sum(map(len, table._children.values())) == 6
    engine.store(prompts[0])  # which tierd still has, so that Watch says nothing
    eventually(lambda: list(map(engine.score, prompts)) == pytest.approx([6 * RAM, 0, 0, 6 * RAM]))


def test_a_paused_engine_takes_no_steps_for_its_news(pod, daemon):
    engine = pod()
    engine.store()
    scheduler = engine.engine.scheduler
    demote(daemon, "0/w0/0of1", slice(0, 3))
    eventually(scheduler.has_requests)
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert not scheduler.has_requests()
    scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.scores(6 * DISK)
