"""A fault of the daemon, of the scratch folder or of a restore costs only a recompute."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.llama.servers import reused, text
from tests.support.daemon import eventually
from tierd_client import block_keys

PROMPT = text(320, "faults")
IMPATIENT = ["--lookup-timeout", "200ms", "--timeout", "1s"]


def answers_rightly(server, plain, prompt=PROMPT):
    reply = server.complete(prompt)
    plain.assert_right(reply, prompt)
    return reused(reply)


def hits_again(server):
    eventually(lambda: server.metric("tierd_connected") == 1)
    before, prompt = server.metric("tierd_restored_tokens_total"), text(320, server.log)
    for _ in range(2):
        server.complete(prompt)
        server.settle()
    return server.metric("tierd_restored_tokens_total") == before + 320


def test_daemon_that_is_absent_or_killed(start_cached, start_daemon, plain):
    daemon = start_daemon(started=False)
    server = start_cached(address=daemon.address)
    for _ in range(2):
        before = server.metric("tierd_skipped_loads_total", reason="unavailable")
        answers_rightly(server, plain)
        assert answers_rightly(server, plain, PROMPT + "#") == 320  # The slot still has it.
        assert server.metric("tierd_skipped_loads_total", reason="unavailable") == before + 2
        assert server.metric("tierd_connected") == 0
        daemon.start()
        assert hits_again(server)
        daemon.kill()


def test_frozen_daemon_delays_no_request_for_long_and_scratch_stays_bounded(
    start_cached, start_daemon, plain
):
    daemon = start_daemon()
    server = start_cached(address=daemon.address, more=[*IMPATIENT, "--timeout", "3s"])
    with daemon.frozen():
        for number in range(8):
            answers_rightly(server, plain, text(320, number))
            assert len(server.state_files()) <= 4
        assert server.metric("tierd_timeouts_total", operation="lookup") >= 1
        eventually(lambda: not server.state_files())
    eventually(lambda: hits_again(server), 30)
    with daemon.frozen():
        answers_rightly(server, plain)
        assert server.stop() == 0
    assert not list(server.scratch.iterdir())


def test_daemon_that_is_killed_under_load(start_cached, start_daemon, plain):
    daemon = start_daemon(disk_size="64Mi")
    server = start_cached(address=daemon.address, more=IMPATIENT)
    prompts = [text(200, number % 5) + text(20, number) for number in range(40)]
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(server.complete, prompt) for prompt in prompts]
        for number in 8, 24:
            replies[number].result()
            daemon.crash_and_restart()
    for prompt, reply in zip(prompts, replies):
        plain.assert_right(reply.result(), prompt)


@pytest.mark.parametrize(("kind", "hit"), [("full", 160), ("hybrid", 0)])
def test_block_that_is_lost_after_the_lookup_ends_the_hit(
    start_cached, start_plain, volume, kind, hit
):
    writer = volume.node()
    server = start_cached(kind=kind, address=writer.address)
    server.complete(PROMPT, n_predict=1)
    tokens = server.call("/tokenize", {"content": PROMPT})["tokens"]
    assert server.stop() == writer.stop() == 0
    with volume.file_of(block_keys(tokens)[10]).open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    server, plain = start_cached(kind=kind, address=volume.node().address), start_plain(kind=kind)
    reply = server.complete(PROMPT + "#")
    assert reused(reply) == hit
    plain.assert_right(reply, PROMPT + "#")
    server.settle()  # The block is stored again.
    assert answers_rightly(server, plain, PROMPT + "#" + reply["content"] + "#") >= 320


@pytest.mark.parametrize("kind", ["full", "hybrid", "recurrent"])
def test_failed_restore_recomputes(start_cached, start_plain, kind):
    server = start_cached(kind=kind, fault="refused_restores")
    server.complete(PROMPT, n_predict=1)
    server.settle()
    assert answers_rightly(server, start_plain(kind=kind), PROMPT + "#") == 0
    assert server.metric("tierd_errors_total", operation="load") == 1


def test_full_scratch_folder_recomputes_and_recovers(start_cached, plain, tmp_path):
    server = start_cached(fault="full_scratch")
    server.complete(PROMPT)
    server.settle()
    (tmp_path / "full").touch()
    assert answers_rightly(server, plain, PROMPT + text(32, 1)) == 0
    server.settle()
    for operation in "load", "store":
        assert server.metric("tierd_errors_total", operation=operation) == 1
    (tmp_path / "full").unlink()
    assert hits_again(server)


def test_bug_in_the_adapter_still_answers(start_cached, plain):
    server = start_cached(fault="bug")
    server.complete(PROMPT)
    server.settle()
    for _ in range(3):  # There are more of these than slots, so none may keep its slot.
        answers_rightly(server, plain)
        server.displace()
    assert "unexpected error" in server.log
    server.log_path.write_text("")


def test_requests_are_served_while_a_large_model_is_hashed(start_cached, plain, tmp_path):
    (tmp_path / "slow").touch()
    server = start_cached(fault="slow_hash")
    answers_rightly(server, plain)
    (tmp_path / "slow").unlink()
    eventually(lambda: "tierd: caching" in server.log)
    assert hits_again(server)
