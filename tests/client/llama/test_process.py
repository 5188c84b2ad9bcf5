"""`tierd llama` starts and ends like the server that it runs, and leaves nothing behind."""

import os
import signal
import socket
from contextlib import closing
from http.client import IncompleteRead
from pathlib import Path

import pytest
import yaml

from tests.client.llama.servers import ENDLESS, ROOMY, reused, script, text
from tests.support.daemon import TIERD, eventually, free_port, tierd
from tests.support.tools import EXAMPLES, program


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGHUP, 129)]
)
def test_signal_stops_the_server_after_its_last_reply_is_stored(start_cached, number, code):
    server, prompt = start_cached(), text(320, 1)
    (child,) = server.descendants()
    assert server.fetch("/completion", {"prompt": prompt, "n_predict": 1, "stream": True})[0] == 200
    server.process.send_signal(number)
    assert server.process.wait(30) == code
    assert is_gone(child) and not list(server.scratch.iterdir())
    assert reused(server.start().complete(prompt + "#")) == 320


def test_death_of_the_server_breaks_its_streams_and_gives_its_exit_code(start_cached):
    server = start_cached(*ROOMY)
    body = {"prompt": "a", **ENDLESS}
    with (
        closing(server.open("/completion", body | {"stream": True})) as streamed,
        closing(server.open("/completion", body)) as whole,
    ):
        response = streamed.getresponse()
        eventually(lambda: server.busy_slots() == 2)
        os.kill(*server.descendants(), signal.SIGKILL)
        with pytest.raises(IncompleteRead):
            response.read()
        assert whole.getresponse().status == 502
    assert server.process.wait(30) == 137 and not list(server.scratch.iterdir())


@pytest.mark.parametrize("wrapped", [False, True])
def test_sigkill_leaves_no_child_and_a_new_start_removes_its_files(start_cached, tmp_path, wrapped):
    neighbour = start_cached()
    (theirs,) = neighbour.scratch.iterdir()
    server = start_cached(server=script(tmp_path / "run") if wrapped else None)
    children = server.descendants()
    (left,) = set(server.scratch.iterdir()) - {theirs}
    (left / "states/unfinished").write_bytes(bytes(100))
    server.process.kill()
    server.process.wait()
    eventually(lambda: all(map(is_gone, children)))
    assert len(children) == 1 + wrapped
    server.start().stop()
    assert list(server.scratch.iterdir()) == [theirs]
    assert neighbour.complete("still there")["tokens_predicted"] == 8


def test_long_scratch_path_and_the_users_own_port(start_cached, tmp_path):
    (folder := tmp_path / ("x " * 100)).mkdir()
    port, prompt = free_port(), text(320, 1)
    server = start_cached("--host", "127.0.0.1", "--port", port, more=["--scratch", folder])
    server.complete(prompt)
    assert reused(server.restart().complete(prompt + "#")) == 320
    assert "--listen takes the place of" in server.log
    with socket.socket() as unused:
        assert unused.connect_ex(("127.0.0.1", port))


def test_kubernetes_examples_command_caches(start_cached, model, client):
    (container,) = yaml.safe_load((EXAMPLES / "llama.yaml").read_text())["spec"]["containers"]
    server = start_cached(started=False, env={"TIERD_ADDRESS": client.address})
    here = {
        "--listen=0.0.0.0:8080": f"--listen=127.0.0.1:{server.port}",
        "--scratch=/scratch": f"--scratch={server.scratch}",
        "/opt/llama/bin/llama-server": program("llama-server"),
        "/models/model.gguf": model(),
        "8": "1",
    }
    server.env["TIERD_TENANT"] = client.tenant
    server.command = [*TIERD, *(here.get(word, word) for word in container["args"]), "--offline"]
    server.start().complete(prompt := text(320, 1))
    assert reused(server.restart().complete(prompt + "#")) == 320


def test_router_is_served_without_a_cache(start_cached, tmp_path):
    (tmp_path / "models").mkdir()
    server = start_cached("--models-dir", "models", path=None, env={"LLAMA_CACHE": "cache"})
    assert server.call("/v1/models")["data"] == []
    assert "caching is off, because llama-server runs as a router" in server.log


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "Missing argument"),
        (["--listen", "8080", "--", "x"], 2, "HOST:PORT"),
        (["--lisen", "a:1", "--", "x"], 2, "did you mean --listen"),
        (["--prefill-tokens-per-second", "-1", "--", "x"], 1, "must be above 0"),
        (["--scratch", "/no/such", "--", "x"], 1, "not a folder"),
        (["--", "no-such-server"], 1, "cannot run no-such-server"),
        (["--", "SERVER", "--ssl-key-file", "a", "--ssl-cert-file", "b"], 1, "cannot load b"),
        (["--", "SERVER", "--slot-save-path", "/no/such"], 1, "not a folder"),
        (["--", "SERVER", "--offline", "-m", "no-such.gguf"], 1, "failed to load model"),
        (["--", "SERVER", "--no-such-flag"], 1, "invalid argument: --no-such-flag"),
        (["--", "SERVER", "--version"], 0, "built with"),
        (["--", "sh", "-c", "exit 42"], 42, ""),
    ],
)
def test_start_that_fails_says_why_and_leaves_nothing(tmp_path, words, code, message):
    words = [program("llama-server") if word == "SERVER" else word for word in words]
    own = ["--listen", f"127.0.0.1:{free_port()}", "--address", tmp_path / "none.sock"]
    result = tierd("llama", *own, *words, env={"TMPDIR": str(tmp_path)})
    assert (result.returncode, list(tmp_path.iterdir())) == (code, []), result.stderr
    assert message in result.stderr and "Traceback" not in result.stderr


def test_port_in_use_is_refused_before_the_server_starts(cached, tmp_path):
    words = ["--listen", f"127.0.0.1:{cached.port}", "--", "touch", tmp_path / "started"]
    result = tierd("llama", "--address", tmp_path / "none.sock", *words)
    assert result.returncode == 1 and "address already in use" in result.stderr
    assert not list(tmp_path.iterdir())
