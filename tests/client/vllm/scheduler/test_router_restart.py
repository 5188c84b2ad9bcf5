"""What a new llm-d router learns from an engine that has been running for a while."""

from contextlib import ExitStack, closing

import pytest
from vllm.config import KVEventsConfig

from tests.client.vllm.llm_d import Router, events_config
from tests.client.vllm.scheduler.configs import BLOCK
from tests.client.vllm.scheduler.driver import tokens
from tests.client.vllm.scheduler.test_events import GPU, PROMPT, RAM, Pod
from tests.support.daemon import eventually
from tierd_client.vllm.events import announcer


@pytest.fixture
def serve(start, daemon):
    """Starts an engine, and returns a function that connects a new router to it."""

    def engine(replay=False, keep_tokens=True):
        config = events_config(daemon.folder, "a", "model", replay)
        events = KVEventsConfig(**config, buffer_steps=4)
        driver = start(blocks=45, events=events, options={"keep_tokens": keep_tokens})

        def new_router():
            router = routers.enter_context(closing(Router(BLOCK)))
            router.subscribe(config)
            return Pod(driver, router, "a")

        return new_router

    with ExitStack() as routers:
        yield engine


@pytest.mark.parametrize("keep_tokens", [False, True])
def test_a_new_router_learns_a_chunk_when_the_engine_loads_it(serve, keep_tokens):
    new_router = serve(keep_tokens=keep_tokens)
    new_router().store()
    pod = new_router()
    assert pod.score() == 0
    pod.store()
    pod.scores(6 * RAM)


def test_a_new_router_learns_a_prefix_that_never_leaves_the_gpu(serve, monkeypatch):
    new_router = serve()
    old = new_router()
    old.store()
    old.run()
    old.scores(6 * GPU)
    pod = new_router()
    monkeypatch.setattr(announcer, "_REPEAT_SECONDS", 0)
    pod.run()
    pod.scores(6 * RAM)
    longer = PROMPT[: 6 * BLOCK] + tokens(2, 2 * BLOCK + 5)
    pod.run(longer)
    pod.scores(6 * RAM + 2 * GPU, longer)
    old.scores(8 * GPU, longer)  # A router that did not restart loses nothing by the repeats.


def test_a_chunk_in_use_is_not_repeated_at_every_request(serve):
    pod = serve()()

    def use(prompt):
        """Returns the chunks announced for the prompt. A later request's chunk marks their end."""
        seen, marker = len(pod.router.events), tokens(len(pod.router.events) + 2, 2 * BLOCK + 1)
        pod.run(prompt)
        pod.run(marker)

        def stored():
            pod.score()
            new = [each for each in pod.router.events[seen:] if each["type"] == "BlockStored"]
            return [each["token_ids"] for each in new if each["medium"] == "CPU"]

        eventually(lambda: marker[:-1] in stored())
        return [each for each in stored() if each != marker[:-1]]

    assert len(use(PROMPT)) == 3
    assert use(PROMPT) == []


def test_with_a_replay_socket_a_new_router_ignores_an_engine_past_its_buffer(serve):
    """This is why the example has no replay socket."""
    new_router = serve(replay=True)
    old = new_router()
    for seed in range(2, 7):
        old.run(tokens(seed, 2 * BLOCK + 1))
        old.scores(2 * GPU, tokens(seed, 2 * BLOCK + 1))
    new = new_router()
    old.run()
    old.scores(6 * GPU)
    assert new.score() == 0 and not new.router.events
