import json

import pytest

from tests.support.daemon import eventually, tierd
from tests.support.traffic import chat, jsonl, keys_of, play
from tierd.core.blocks import NamespaceId, fingerprints
from tierd.replay.trace import read
from tierd.store import uses
from tierd.store.uses import OpenRequests, Step

ID = NamespaceId("default", "m", 1)


def shape(path):
    return [chain.tolist() for chain in read(path).chains]


@pytest.mark.parametrize("how", [{}, {"whole": True}, {"with_ids": True}], ids=str)
def test_recording_has_a_line_for_each_request_and_replays_to_the_same_hits(
    start_daemon, tmp_path, how
):
    daemon, chains = start_daemon(record_path=(path := tmp_path / "recorded")), chat(45)
    hits = play(daemon.client().namespace("m", 1), chains, **how)
    assert daemon.stop() == 0
    (played := tmp_path / "played").write_text(jsonl(chains))
    assert shape(path) == shape(played)
    result = tierd("replay", path, "--policy=adaptive", "--blocks=9999", "--json")
    assert json.loads(result.stdout)["results"][0]["hits"] == hits > 45


def test_every_step_of_a_request_that_gives_its_id_is_one_use(start_daemon, tmp_path):
    daemon, keys = start_daemon(record_path=(path := tmp_path / "recorded")), keys_of([1, 2])
    blocks = daemon.client().namespace("m", 1)
    blocks.put(keys, b"ab", request_id="first")
    assert blocks.promote(keys, request_id="second") == blocks.pin(keys, request_id="second") == 2
    blocks.report("uses", keys, request_id="second")
    assert blocks.get(keys, bytearray(2), request_id="second") == 2
    assert daemon.stop() == 0
    assert shape(path) == [[1, 2], [1, 2]]


def test_each_run_appends_with_its_own_salt(start_daemon, tmp_path):
    path = tmp_path / "recorded"
    for _ in range(2):
        daemon = start_daemon(record_path=path, record_block_tokens=64, env={"PYTHONHASHSEED": "1"})
        play(daemon.client().namespace("m", 1), [[1, 2]])
        daemon.stop()
    assert shape(path) == [[1, 2], [3, 4]]
    assert (read(path).block_tokens, read(path).input_lengths) == (64, [128, 128])


def test_recording_stops_at_its_size_on_a_whole_line(start_daemon, tmp_path):
    daemon = start_daemon(record_path=(path := tmp_path / "recorded"), record_size="64Ki")
    blocks = daemon.client().namespace("m", 1)
    for name in range(600):  # enough to push the first requests out of the daemon's table
        blocks.lookup(keys_of(range(name, name + 1000)))
    eventually(lambda: daemon.metric("recorded_requests_total", result="dropped"))
    assert daemon.metric("recorded_requests_total", result="written") == len(shape(path)) == 3
    assert path.stat().st_size <= 64 << 10 and "record.size" in daemon.log


def test_path_that_cannot_be_written_stops_the_start(start_daemon, tmp_path):
    assert "record.path" in start_daemon(started=False).refusal(record_path=tmp_path / "no/file")


def join(table, step, ids, parent=None, request_id=""):
    above = int(fingerprints(ID, keys_of([parent]))[0]) if parent else 0
    return table.join(request_id, ID, step, fingerprints(ID, keys_of(ids)), above)


def test_interleaved_requests_are_told_apart():
    table = OpenRequests()
    first, second = join(table, Step.PUT, [1, 2]), join(table, Step.PUT, [1, 5])
    assert first is not second
    assert join(table, Step.PUT, [3], parent=2) is first
    assert join(table, Step.PUT, [6], parent=5) is second
    next_turn = join(table, Step.PREPARE, [1, 2, 3])
    assert next_turn is not first
    assert join(table, Step.GET, [1, 2]) is join(table, Step.GET, [3], parent=2) is next_turn
    assert join(table, Step.GET, [1, 2, 3]) is not next_turn
    named = join(table, Step.PUT, [7], parent=6, request_id="a")
    assert join(table, Step.GET, [9], request_id="a") is named is not second


def test_requests_close_in_order_when_there_are_too_many_or_they_are_idle(monkeypatch):
    monkeypatch.setattr(uses, "_MAX_OPEN", 3)
    table, closed = OpenRequests(), []
    table.on_closed = closed.append
    requests = [join(table, Step.PUT, [id]) for id in range(1, 6)]
    assert closed == requests[:2]
    monkeypatch.setattr(uses, "_IDLE_SECONDS", -1)
    table.expire()
    assert closed == requests
    assert join(table, Step.PUT, [9], parent=5) not in requests
