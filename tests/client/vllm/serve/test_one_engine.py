"""An engine with tierd beside one without. The first test starts the daemon; the last restarts."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

from tests.client.vllm.serve.cache import story
from tests.client.vllm.serve.engine import CHUNK_TOKENS, NAME
from tests.support.daemon import eventually, python
from tierd_client.router import stored_models


@pytest.fixture(scope="module")
def engines(start_engine, weights):
    started = [start_engine(weights), start_engine(weights, pod="first", PYTHONHASHSEED="1")]
    return [engine.ready() for engine in started]


@pytest.fixture
def plain(engines):
    return engines[0]


@pytest.fixture
def engine(engines, cache, request):
    if not cache.daemon.process and "absent" not in request.node.name:
        cache.daemon.start()
        engines[1].wait_until_connected()
    return engines[1]


def test_a_daemon_absent_at_start_costs_a_recompute_and_hits_begin_when_it_comes(
    engine, plain, cache, prompt
):
    expected = plain.generate(prompt)
    assert engine.generate(prompt) == expected
    assert engine.metric("tierd_connected") == 0
    assert engine.metric("tierd_skipped_loads_total", reason="unavailable") == 1
    assert "carrying on without the cache" in engine.log
    cache.daemon.start()
    engine.wait_until_connected()
    assert cache.generate(engine, prompt) == (expected, 0)
    cache.wait_for(prompt)
    assert cache.generate(engine, prompt) == (expected, 2)


def test_ram_and_disk_give_the_tokens_of_an_engine_without_tierd(engine, plain, cache, prompt):
    expected = plain.generate(prompt)
    assert cache.generate(engine, prompt) == (expected, 0)
    cache.wait_for(prompt)
    ram, disk = cache.served(tier="ram"), cache.served(tier="disk")
    assert engine.generate(prompt) == expected
    cache.demote(prompt)
    assert engine.generate(prompt) == expected
    assert (cache.served(tier="ram"), cache.served(tier="disk")) == (ram + 2, disk + 2)

    cache.replace_with_zeros(prompt)
    tokens, served = cache.generate(engine, prompt)
    assert served == 2 and tokens != expected


def test_a_reply_is_stored_for_the_next_turn(engine, plain, cache):
    first = story(engine, "reply", chunks=1, extra=CHUNK_TOKENS - 6)
    second = first + engine.generate(first) + engine.tokens(" And the boats")
    cache.wait_for(second)
    assert cache.generate(engine, second) == (plain.generate(second), 2)


def test_a_load_starts_inside_a_chunk_that_the_engine_has_part_of(engine, plain, cache):
    prompt = story(engine, "half a chunk", chunks=3, extra=0)
    engine.generate(prompt)
    cache.wait_for(prompt)
    engine.generate(prompt[:40])
    assert cache.generate(engine, prompt, forget=False) == (plain.generate(prompt), 3)


def test_salts_share_nothing(engine, cache, prompt):
    expected = engine.generate(prompt, cache_salt="alice")
    cache.wait_for(prompt, cache_salt="alice")
    assert cache.generate(engine, prompt, cache_salt="bob") == (expected, 0)
    assert cache.generate(engine, prompt) == (expected, 0)
    assert cache.generate(engine, prompt, cache_salt="alice") == (expected, 2)


def test_prompt_logprobs_cover_a_stored_prompt(engine, plain, cache, prompt):
    engine.generate(prompt)
    cache.wait_for(prompt)
    engine.forget()
    ours, theirs = (
        [position[str(token)]["logprob"] for token, position in zip(prompt[1:], found[1:])]
        for found in (
            each.complete(prompt, prompt_logprobs=0)["prompt_logprobs"] for each in (engine, plain)
        )
    )
    assert len(ours) == len(prompt) - 1 and ours == pytest.approx(theirs, abs=1e-3)


def test_hints_keep_a_prefix_for_a_time_or_keep_it_out(engine, cache, prompt):
    engine.generate(prompt, kv_transfer_params={"tierd": {"store": False}})
    hint = {"tierd": {"keep_seconds": 2}}
    assert cache.generate(engine, prompt, kv_transfer_params=hint)[1] == 0
    size = cache.chains(prompt)[0][0].block_bytes
    eventually(lambda: cache.client.status().pinned_bytes == 2 * size)
    eventually(lambda: cache.client.status().pinned_bytes == 0)


def test_a_router_without_vllm_locates_promotes_and_purges(engine, cache, prompt):
    def route(expression):
        script = f"""
            import json, sys
            sys.modules["vllm"] = sys.modules["torch"] = None
            from tierd_client import Client
            from tierd_client.router import stored_models
            (model,) = stored_models(Client(sys.argv[1]), sys.argv[2])
            tokens = json.load(sys.stdin)
            print(json.dumps({expression}))
        """
        router = python(script, cache.daemon.address, NAME)
        return json.loads(router.communicate(json.dumps(prompt))[0])

    locate = "[[each.pod, each.tier, each.prefix] for each in model.locate(tokens, 'alice')]"
    expected = engine.generate(prompt, cache_salt="alice")
    eventually(lambda: route(locate) == [["first", "gpu", 2], ["first", "ram", 2]])
    ((blocks, keys),) = cache.chains(prompt, cache_salt="alice")
    blocks.demote(keys)
    engine.generate([1])
    eventually(lambda: route(locate) == [["first", "disk", 2]])
    assert route("model.promote(tokens, 'alice')") == 2
    assert blocks.lookup(keys).tiers == ["ram", "ram"]
    assert route("model.purge()") >= 2
    assert cache.generate(engine, prompt, cache_salt="alice") == (expected, 0)


def test_the_prefetch_example_raises_a_conversation_to_ram(engine, cache):
    messages = [{"role": "user", "content": "Tell me about the boats. " * 20}]
    engine.call("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 1})
    prompt = json.loads(engine.call("/tokenize", {"messages": messages}))["tokens"]
    cache.wait_for(prompt)
    cache.demote(prompt)
    command = [sys.executable, "examples/prefetch.py", engine.url, cache.daemon.address]
    subprocess.run(command, input=json.dumps(messages), text=True, check=True)
    ((blocks, keys),) = cache.chains(prompt)
    assert blocks.lookup(keys).tiers == ["ram", "ram"]


def test_a_failed_load_recomputes_and_is_stored_again(engine, plain, cache, prompt):
    engine.generate(prompt)
    cache.wait_for(prompt)
    ((blocks, keys),) = cache.chains(prompt)
    chunk = bytearray(blocks.block_bytes)
    blocks.get(keys[1:], chunk)
    cache.demote(prompt)
    damaged = 0
    for path in cache.daemon.disk_path.iterdir():
        damaged += _damage(path, chunk[:4096])
    assert damaged

    # The lookup's promotion finds the damage first, but the lookup has answered by then.
    expected, errors = plain.generate(prompt), engine.metric("tierd_errors_total", operation="load")
    assert engine.generate(prompt) == expected
    assert engine.metric("tierd_errors_total", operation="load") == errors + 1
    cache.wait_for(prompt)
    assert cache.generate(engine, prompt) == (expected, 2)


def _damage(path, wanted):
    with path.open("r+b") as file:
        while page := file.read(len(wanted)):
            if page == wanted:
                file.seek(-1, 1)
                return file.write(bytes([page[-1] ^ 1]))
    return 0


def test_a_frozen_daemon_delays_one_request_and_hits_return(engine, plain, cache, prompt):
    expected = plain.generate(prompt)
    engine.generate(prompt)
    cache.wait_for(prompt)
    with cache.daemon.frozen():
        assert engine.generate(prompt) == expected
        waited = engine.metric("kv_offload_lookup_async_delay_seconds_sum")
        assert engine.generate(prompt) == expected
        assert engine.metric("kv_offload_lookup_async_delay_seconds_sum") < waited + 1
        assert engine.metric("tierd_timeouts_total", operation="lookup") == 1
    eventually(lambda: cache.generate(engine, prompt) == (expected, 2), 30)


@contextmanager
def loading(engine, cache, prompt):
    """The future of a request whose load the daemon is in the middle of copying."""
    engine.generate(prompt)
    cache.wait_for(prompt)
    cache.daemon.wait_until_written()
    engine.forget()
    with ThreadPoolExecutor() as threads, cache.daemon.fault("hung_copy"):
        answer = threads.submit(engine.generate, prompt, forget=False)
        cache.daemon.wait_until_hanging()
        assert not answer.done()
        yield answer


def test_a_daemon_frozen_in_a_load_costs_a_recompute_and_writes_nothing_late(
    engine, plain, cache, prompt
):
    expected = plain.generate(prompt)
    before = engine.metric("tierd_timeouts_total", operation="load")
    with loading(engine, cache, prompt) as answer, cache.daemon.frozen():
        assert answer.result() == expected
        assert engine.metric("tierd_timeouts_total", operation="load") == before + 1
        other = story(engine, "whoever has the blocks next")
        engine.generate(other)
    engine.wait_until_connected()
    assert engine.generate(other, forget=False) == plain.generate(other)
    eventually(lambda: cache.generate(engine, prompt) == (expected, 2), 30)


def test_a_daemon_killed_in_a_load_fails_no_request_and_hits_return(engine, plain, cache, prompt):
    other = story(engine, "meanwhile")
    expected, before = plain.generate(prompt), engine.metric("tierd_errors_total", operation="load")
    with loading(engine, cache, prompt) as answer:
        cache.daemon.kill()
        assert engine.generate(other, forget=False) == plain.generate(other)
        assert answer.result() == expected
    assert engine.metric("tierd_errors_total", operation="load") == before + 1
    assert engine.metric("tierd_connected") == 0
    cache.daemon.start()
    engine.wait_until_connected()
    assert cache.generate(engine, prompt) == (expected, 2)


@pytest.mark.parametrize(
    ("stop", "go"), [("/sleep?level=1", "/wake_up"), ("/pause?mode=keep", "/resume")]
)
def test_a_request_that_came_during_a_sleep_or_a_pause_hits(engine, cache, stop, go):
    prompt = story(engine, go)
    expected = engine.generate(prompt)
    cache.wait_for(prompt)
    with ThreadPoolExecutor() as threads:
        engine.call(stop, {})  # which empties the engine's own cache
        answer = threads.submit(cache.generate, engine, prompt, forget=False)
        with pytest.raises(TimeoutError):
            answer.result(2)
        engine.call(go, {})
        assert answer.result() == (expected, 2)


def test_a_sleep_during_a_load_ends_the_request_and_keeps_the_blocks(engine, plain, cache, prompt):
    with ThreadPoolExecutor() as threads:
        with loading(engine, cache, prompt) as answer:
            asleep = threads.submit(engine.call, "/sleep?level=1", {})
            assert not answer.result()
        asleep.result()
    engine.call("/wake_up", {})
    assert cache.generate(engine, prompt, forget=False) == (plain.generate(prompt), 2)


def test_blocks_follow_the_weights_across_engines_reloads_and_restarts(
    engine, plain, cache, prompt, start_engine, own_weights
):
    expected = plain.generate(prompt)
    plain.stop()
    engine.generate(prompt)
    cache.wait_for(prompt)
    second = start_engine(own_weights, pod="second", PYTHONHASHSEED="2").ready()
    assert cache.generate(second, prompt) == (expected, 2)

    file = own_weights / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in tensors:
        tensors[name] *= 0.5 if "v_proj" in name else 1
    save_file(tensors, file)
    engine.stop()
    restarted = start_engine(own_weights, pod="first")
    second.call("/collective_rpc", {"method": "reload_weights"})
    changed, served = cache.generate(second, prompt)
    assert served == 0 and changed != expected
    eventually(lambda: len(stored_models(cache.client, NAME)) == 2 and cache.has(prompt))
    second.stop()

    assert cache.generate(restarted.ready(), prompt) == (changed, 2)
    stored_models(cache.client, NAME)[0].purge()
    assert cache.generate(restarted, prompt) == (changed, 0)
