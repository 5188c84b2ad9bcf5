"""The frames of a running `vllm serve`, scored by llm-d's rules."""

import json
from contextlib import closing

from tests.client.vllm.llm_d import Router, events_config, example_weights
from tests.client.vllm.serve.cache import story
from tests.client.vllm.serve.engine import NAME
from tests.support.daemon import eventually
from tierd_client.router import stored_models

GPU, RAM, DISK = (example_weights()[tier] for tier in ("gpu", "cpu", "storage"))


def test_the_score_after_a_gpu_eviction_and_after_a_restart(start_engine, weights, cache):
    def start():
        flags = ["--kv-events-config", json.dumps(config), "--max-model-len=256"]
        flags += [f"--kv-cache-memory-bytes={10 * 32 * 46_080}"]  # 10 blocks
        return start_engine(weights, *flags, pod="pod", options={"keep_tokens": True}).ready()

    def scores(router, expected):
        eventually(lambda: router.score("pod", prompt, NAME, "alice") == round(expected, 6), 30)
        assert router.most_references() <= 1

    cache.daemon.start()
    config = events_config(cache.daemon.folder, "pod", NAME, replay=False)  # as in the example
    engine = start()
    prompt = story(engine, "four blocks")
    with closing(Router(32)) as router:
        router.subscribe(config)
        expected = engine.generate(prompt, forget=False, cache_salt="alice")
        scores(router, 4 * GPU)
        for word in ("one", "two"):
            engine.generate(story(engine, word, chunks=3), forget=False, max_tokens=1)
        scores(router, 4 * RAM)
        for blocks, keys in cache.chains(prompt, cache_salt="alice"):
            blocks.demote(keys[1:])
        scores(router, 2 * RAM + 2 * DISK)  # from an idle engine

    engine.stop()
    engine = start()
    with closing(Router(32)) as router:  # which knows nothing either
        router.subscribe(config)
        engine.generate([1], forget=False, max_tokens=1)  # The announcements wait for a request.
        scores(router, 2 * RAM + 2 * DISK)

    engine.stop()
    config = events_config(cache.daemon.folder, "pod", NAME)  # With a replay socket, they do not.
    engine = start()
    with closing(Router(32)) as router:
        router.subscribe(config)
        scores(router, 2 * RAM + 2 * DISK)
        assert engine.generate(prompt, forget=False, cache_salt="alice") == expected
        scores(router, 4 * GPU)
        engine.generate([1])  # after a reset of the engine's cache
        scores(router, 4 * RAM)
        stored_models(cache.client, NAME)[0].purge()
        scores(router, 0)
