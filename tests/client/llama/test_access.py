"""The proxy lets a client do nothing that the plain server would refuse."""

import json
import os
import stat
from pathlib import Path

import openai
import pytest

from tests.client.llama.servers import reused, text

PROMPT = text(320, "access")


@pytest.mark.parametrize("source", ["flag", "variable", "file"])
def test_api_key_is_checked_before_any_restore(start_cached, start_plain, tmp_path, source):
    (tmp_path / "keys").write_text("\nfirst\n\nsecond\n")
    flags = {"flag": ["--api-key", "-x,first,second"], "file": ["--api-key-file", "keys"]}
    options = {"env": {"LLAMA_API_KEY": "first,second"}} if source == "variable" else {}
    server, plain = (x(*flags.get(source, []), **options) for x in (start_cached, start_plain))
    server.headers = {"X-Api-Key": "second"}
    server.complete(PROMPT)
    server.settle()
    for path in "/completion", "/slots/0?action=erase", "/lora-adapters", "/v1/messages":
        for headers in {}, {"Authorization": "Bearer wrong"}:
            request = path, {"prompt": PROMPT}, headers
            assert server.fetch(*request) == plain.fetch(*request)
    for method in "GET", "POST":  # The body is refused before it is sent.
        assert server.fetch("/props", b"", {"Content-Length": "999"}, method)[0] == 401
    assert server.fetch("/metrics", headers={})[0] == 401
    assert server.fetch("/health", headers={})[0] == 200
    with server.sdk("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a"}])
    assert server.metric("tierd_restored_tokens_total") == 0
    server.headers = {"Authorization": "Bearer first"}
    assert reused(server.complete(PROMPT + "#")) == 320


def test_keys_from_a_pipe_still_guard_the_server(start_cached):
    server = start_cached(started=False)
    server.command = ["bash", "-c", 'exec "$@" --api-key-file <(echo key)', "-", *server.command]
    assert server.start().fetch("/completion", {"prompt": "a"})[0] == 401
    server.headers = {"X-Api-Key": "key"}
    assert server.complete("a")["tokens_predicted"] == 8
    assert "caching is off, because tierd finds no API key" in server.log


def test_slot_actions_are_refused_however_the_path_is_written(start_cached):
    server = start_cached()
    server.complete(PROMPT[:15], id_slot=0, n_predict=1)  # It is too short to be stored.
    for path, status in [
        ("/slots/0", 501),
        ("/slots/0/", 501),
        ("/%73lots%2F0", 501),
        ("/x/../slots/0", 501),
        ("/%u0073lots/0", 404),
        ("/%2573lots/0", 404),
    ]:
        for action in "save", "restore", "erase":
            assert server.fetch(f"{path}?action={action}", {"filename": "mine"})[0] == status, path
    assert reused(server.complete(PROMPT, id_slot=0)) == 15
    assert not list(server.scratch.rglob("mine"))


def test_server_can_be_reached_only_through_the_proxy(cached):
    (folder,), (child,) = cached.scratch.iterdir(), cached.descendants()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    sockets = {os.readlink(each) for each in Path(f"/proc/{child}/fd").iterdir()}
    for table in Path("/proc/net").glob("tcp*"):
        inodes = {f"socket:[{line.split()[9]}]" for line in table.read_text().splitlines()}
        assert not inodes & sockets


def test_users_own_slot_files_work_and_are_never_stored(start_cached, start_plain, plain, tmp_path):
    (folder := tmp_path / "states").mkdir()
    other = start_plain("--slot-save-path", folder, "--rope-freq-base", "50")
    other.complete(PROMPT, id_slot=0)
    other.call("/slots/0?action=save", {"filename": "other kv"})

    server = start_cached("--slot-save-path", "states")
    assert server.call("/slots/1?action=restore", {"filename": "other kv"})["n_restored"] == 327
    assert reused(server.complete(PROMPT + text(32, 1), id_slot=1)) == 320
    assert server.call("/slots/1?action=save", {"filename": "mine"})["filename"] == "mine"
    assert server.call("/slots/1?action=erase", b"")["n_erased"] == 359
    for name in "../x", "..", "a\0", "x" * 300, "a:b", 5:
        status, answer = server.fetch("/slots/0?action=save", {"filename": name})
        assert (status, json.loads(answer)["error"]["message"]) == (400, "Invalid filename")
    assert server.fetch("/slots/x?action=erase", {})[0] == 400
    server.settle()
    assert sorted(each.name for each in folder.iterdir()) == ["mine", "other kv"]
    reply = server.restart().complete(PROMPT)
    assert reused(reply) == 0
    plain.assert_right(reply, PROMPT)
