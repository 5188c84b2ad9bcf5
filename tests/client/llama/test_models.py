"""Each kind of model gives the plain server's logprobs after a restore."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.llama.servers import ROUNDING, distance, reused, text
from tests.support.daemon import eventually

QUANTISED = ("-fa", "on", "-ctk", "q8_0", "-ctv", "q4_0")
PAGED = {
    "flash attention": ("full", "-fa", "on"),
    "no flash attention": ("full", "-fa", "off"),
    "quantised": ("full", *QUANTISED),
    "shared cells": ("full", "--kv-unified", "-fa", "off"),
    "M-RoPE": ("mrope",),
    "MLA": ("latent",),
    "MLA, no flash attention": ("latent", "-fa", "off"),
    "whole windows": ("sliding", "--swa-full"),
}
WITH_TAIL = {
    "sliding": ("sliding", "-ub", "32"),
    "sliding, no flash attention": ("sliding", "-ub", "32", "-fa", "off", "--kv-unified"),
    "recurrent": ("recurrent",),
    "hybrid": ("hybrid",),
    "hybrid and sliding": ("hybrid_sliding", "-ub", "32"),
}


def cases(*tables):
    table = {name: row for each in tables for name, row in each.items()}
    return pytest.mark.parametrize("row", table.values(), ids=table)


@cases(PAGED, WITH_TAIL)
def test_conversation_outlives_the_server(start_cached, start_plain, row):
    """Each turn ends with a block, so both servers go on from the same KV in the same batches."""
    kind, flags = row[0], ["-fa", "auto", *row[1:]]
    server, plain = start_cached(*flags, kind=kind), start_plain(*flags, kind=kind)
    # A restore puts a window's cells in other places, which changes the order of a sum.
    rounding = 10 * ROUNDING if "sliding" in kind else ROUNDING
    prompt = text(400, 1)
    for turn, hit in enumerate([0, 416, 448]):
        if turn:
            server.restart()
        reply, uninterrupted = (each.complete(prompt, n_predict=17) for each in (server, plain))
        assert reused(reply) == hit and distance(reply, uninterrupted) < rounding
        asked, prompt = prompt, prompt + reply["content"] + text(15, turn + 2)
    # The comparison can fail: two blocks of other tokens show.
    assert distance(reply, plain.complete(asked[:-48] + text(32, 9) + asked[-16:])) > 3 * rounding


@cases(WITH_TAIL)
def test_tail_is_restored_only_for_a_longer_prompt_that_starts_with_its_tokens(
    start_cached, start_plain, row
):
    kind, *flags = row
    server, plain = start_cached(*flags, kind=kind), start_plain(*flags, kind=kind)
    stored = text(300, 1)
    server.complete(stored, n_predict=1)
    for prompt, hit in [
        (stored, 0),
        (stored[:-1] + "#more", 0),
        (stored[:200] + "#more", 0),
        (stored + "#", 300),
        (stored + "#more", 301),
    ]:
        server.settle()
        reply = server.complete(prompt, n_predict=1)
        assert reused(reply) == hit
        plain.assert_right(reply, prompt)


def test_checkpoints_of_a_slots_earlier_conversation_are_not_used(start_cached, start_plain):
    server, plain = start_cached(kind="recurrent"), start_plain(kind="recurrent")
    ours, other = text(400, 1), text(200, 2)
    server.complete(ours, n_predict=1, id_slot=0)
    server.complete(other, id_slot=0)  # It leaves a checkpoint near its end.
    assert reused(server.complete(ours + "#", id_slot=0)) == 400
    branch = ours[:210] + "#"
    plain.assert_right(server.complete(branch, id_slot=0), branch)


@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_prompt_that_a_slot_holds_exactly_does_not_abort_the_server(start_cached, kind):
    """The plain server aborts here, as it tries to take the last token out of the state."""
    server, prompt = start_cached(kind=kind), text(100, 1)
    first, again = (server.complete(prompt, n_predict=1) for _ in range(2))
    assert distance(first, again) < ROUNDING


def test_checkpoints_of_an_unpinned_request_are_not_used(start_cached, start_plain):
    server, plain = start_cached(kind="recurrent"), start_plain(kind="recurrent")
    server.complete(ours := text(400, 1), n_predict=1)
    server.settle()
    others = [text(200 - 31 * (number % 3), number + 2) for number in range(6)]
    with ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(server.complete, others, n_predict=200, n_probs=0)
        eventually(lambda: server.busy_slots() == 2 or crowd.done())
        slot = server.complete(ours + "#", n_predict=1)["id_slot"]
    branch = ours[:210] + "#"
    plain.assert_right(server.complete(branch, id_slot=slot), branch)


def test_short_tail_does_not_replace_a_later_checkpoint(start_cached):
    server, first = start_cached(kind="hybrid"), text(100, 1)
    second = first + server.complete(first)["content"] + text(1000, 2)
    server.complete(second)
    assert reused(server.complete(second)) > 1000
    assert reused(server.complete(second[:-100] + "#")) > 500


def test_servers_own_checkpoints_still_serve_a_prompt_that_drops_the_reply(start_cached):
    server, first = start_cached(kind="hybrid"), text(400, 1)
    server.complete(first)
    assert reused(server.complete(first + "#more")) > 390


@pytest.mark.parametrize("kind", ["full", "sliding", "hybrid"])
def test_blocks_serve_a_server_with_other_slots(start_cached, start_plain, kind):
    first = text(300, 1)
    writer = start_cached("-np", "3", "-c", "6144", kind=kind)
    prompt = first + writer.complete(first, id_slot=2)["content"] + "more"
    writer.stop()
    reply = start_cached("--kv-unified", "-c", "2048", "-t", "2", kind=kind).complete(prompt)
    assert reused(reply) >= 304
    start_plain(kind=kind).assert_right(reply, prompt)


def test_cells_out_of_order_are_stored_by_position(start_cached, plain):
    server, prompt = start_cached("--kv-unified", "-c", "1024"), text(320, 1)
    server.complete(text(300, 2), id_slot=0)
    server.complete(prompt[:100], id_slot=1, n_predict=1)
    server.complete("#", id_slot=0)  # The rest of the prompt goes into the cells that this frees.
    assert reused(server.complete(prompt, id_slot=1)) == 100
    for length in 320, 160:
        server.settle()
        reply = server.complete(branch := prompt[:length] + "#")
        assert reused(reply) == length
        plain.assert_right(reply, branch)


def test_restore_makes_room_in_shared_cells(start_cached, plain):
    server, prompt = start_cached("--kv-unified", "-c", "1024"), text(800, 1)
    server.complete(prompt, id_slot=0)
    for crowd in text(800, 2), ["#", text(800, 3)]:  # The first is pinned, and the second is not.
        server.settle()
        server.complete(crowd, id_slot=1)
        reply = server.complete(prompt + "#", id_slot=0)
        assert reused(reply) == 800
        plain.assert_right(reply, prompt + "#")


def test_speculation_without_a_draft_model_is_cached(start_cached, plain):
    server, first = start_cached("--spec-type", "ngram-simple"), text(20, 1) * 10
    prompt = first + server.complete(first, n_predict=200)["content"] + "#"
    reply = server.restart().complete(prompt)
    assert reused(reply) >= 384
    plain.assert_right(reply, prompt)
