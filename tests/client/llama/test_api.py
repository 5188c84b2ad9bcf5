"""Clients get the plain server's answers."""

import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from tests.client.llama.models import TOKENS
from tests.client.llama.servers import ENDLESS, GREEDY, ROOMY, reused, text
from tests.support.daemon import eventually
from tests.support.valkey import make_certificate

VARYING = {"id", "created", "created_at", "completed_at", "timings", "id_slot", "cached_tokens"}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": text(200, "tool"),
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
        },
    },
}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "temperature": 0}
SHORT = {"prompt": "hello", "max_tokens": 4, "temperature": 0}
REQUESTS = [
    *[(path, SHORT) for path in ("/completion", "/completions", "/v1/completions")],
    *[(path, CHAT) for path in ("/chat/completions", "/v1/chat/completions", "/v1/messages")],
    ("/completion", SHORT | {"stream": True}),
    ("/v1/completions", SHORT | {"stream": True}),
    ("/v1/chat/completions", CHAT | {"stream": True}),
    ("/completion", SHORT | {"prompt": [5, "mixed", 6]}),
    ("/completion", SHORT | {"prompt": ["one", "two", "three"]}),
    ("/completion", SHORT | {"prompt": {"prompt_string": "hello"}}),
    ("/completion", SHORT | {"id_slot": 5, "lora": None}),
    ("/completion", SHORT | {"id_slot": "1", "n_cache_reuse": "x"}),
    ("/v1/completions", SHORT | {"n": 2}),
    ("/completion", b"\xef\xbb\xbf" + json.dumps(SHORT, indent=2).encode() + b"\r\n\r\n"),
    ("/tokenize", {"content": "hello"}),
    ("/v1/models", None),
    ("/lora-adapters", None),
    ("/health?a=%20b", None),
    # Each of these is an error.
    ("/completion", b"{"),
    ("/completion", b"[]"),
    ("/completion", b'{"prompt": "\\ud800"}'),
    ("/completion", {}),
    ("/completion", SHORT | {"prompt": [1 << 20]}),
    ("/completion", SHORT | {"prompt": [1, 1.5, None]}),
    ("/completion", SHORT | {"prompt": text(3000, 1)}),
    ("/completion", SHORT | {"grammar": "nonsense", "stream": True}),
    ("/v1/chat/completions", {"messages": 1}),
    ("/v1/embeddings", {"input": "hello"}),
    ("/slots/0?action=erase", {}),
    ("/no/such%0Aroute", None),
    ("/no/such/route", {}),
]


def stable(answer):
    """Returns each JSON object of an answer or a stream, without what differs between runs."""
    pieces = [each.removeprefix(b"data: ") for each in answer.split(b"\n\n") if each]
    drop = lambda fields: {k: v for k, v in fields.items() if k not in VARYING}  # noqa: E731
    return [json.loads(x, object_hook=drop) if x.startswith((b"{", b"[{")) else x for x in pieces]


@pytest.mark.parametrize(("path", "body"), REQUESTS, ids=lambda each: str(each)[:50])
def test_answer_is_the_plain_servers(cached, plain, path, body):
    answers = []
    for server in cached, plain:
        server.displace()
        with closing(server.open(path, body, {"Origin": "http://ui"})) as connection:
            response = connection.getresponse()
            headers = map(response.getheader, ("Content-Type", "Access-Control-Allow-Origin"))
            answers.append((response.status, *headers, stable(response.read())))
    assert answers[0] == answers[1]


@pytest.mark.parametrize("method", ["HEAD", "OPTIONS", "DELETE"])
def test_other_methods_pass_through(cached, plain, method):
    assert cached.fetch("/props", method=method) == plain.fetch("/props", method=method)


def test_connection_serves_one_request_after_another(cached):
    with closing(cached.connect()) as connection:
        for stream in (True, False, True):
            body = json.dumps(SHORT | {"stream": stream}).encode()
            connection.request("POST", "/completion", iter([body[:9], body[9:]]))  # Chunked.
            assert stable(connection.getresponse().read())[-1]["tokens_predicted"] == 4


def test_body_over_the_limit_is_refused_before_it_is_sent(cached):
    status, answer = cached.fetch("/completion", b"", {"Content-Length": str(1 << 30)})
    assert status == 413 and b"100 MiB" in answer


@pytest.mark.parametrize("stream", [False, True])
def test_openai_chat_with_tools_is_restored(cached, plain, stream):
    def ask(server, messages, **options):
        options |= {"model": "any", "messages": messages, "tools": [TOOL], "temperature": 0}
        with server.sdk() as client:
            if not stream:
                return client.chat.completions.create(**options)
            usage = {"include_usage": True}
            with client.chat.completions.stream(**options, stream_options=usage) as events:
                return events.until_done().current_completion_snapshot

    messages = [{"role": "user", "content": text(300, f"tools {stream}")}]
    eager = {TOKENS.index("<call>"): 50, TOKENS.index("<|endoftext|>"): 100}
    first = ask(cached, messages, tool_choice="required", max_tokens=400, logit_bias=eager)
    (call,) = first.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    cached.settle()
    messages += [
        {"role": "assistant", "tool_calls": [call.model_dump(include={"id", "type", "function"})]},
        {"role": "tool", "tool_call_id": call.id, "content": "rain"},
    ]
    ours, theirs = (ask(x, messages, max_tokens=4) for x in (cached, plain))
    assert ours.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
    assert ours.choices[0].message.content == theirs.choices[0].message.content


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The package says so of this route.
def test_openai_completion_is_restored_and_errors_keep_their_type(cached):
    options = {"model": "any", "prompt": text(320, "openai"), "max_tokens": 4, "temperature": 0}
    with cached.sdk() as client:
        first = "".join(
            x.choices[0].text for x in client.completions.create(**options, stream=True)
        )
        cached.settle()
        again = client.completions.create(**options)
        assert (again.choices[0].text, again.timings["cache_n"]) == (first, 319)
        with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
            client.completions.create(**options | {"prompt": text(3000, 1)})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/completion", "/v1/chat/completions", "/v1/responses"])
def test_client_that_hangs_up_cancels_its_request(start_cached, path, stream):
    server, prompt = start_cached(*ROOMY, "-np", "1"), text(320, 1)
    body = {"prompt": prompt, "input": prompt, "messages": [{"role": "user", "content": prompt}]}
    running = server.open(path, body | ENDLESS | {"stream": stream})
    eventually(lambda: server.busy_slots() == 1)
    waiting = server.open(path, body | ENDLESS)
    eventually(lambda: server.metric("requests_deferred") == 1)
    waiting.close()
    eventually(lambda: server.metric("requests_deferred") == 0)
    running.close()
    assert server.complete("next")["tokens_predicted"] == 8
    assert server.metric("n_decode_total") < 50_000
    if path == "/completion":  # A client that tries again does not pay for its prompt twice.
        assert reused(server.complete(prompt + "#")) >= 320


def test_client_that_stops_reading_is_dropped_after_the_servers_timeout(start_cached):
    server = start_cached(*ROOMY, "--timeout", "1")
    body = GREEDY | ENDLESS | {"prompt": "a", "n_probs": 90, "stream": True}
    with closing(server.open("/completion", body)):
        eventually(lambda: server.busy_slots() == 1)
        eventually(lambda: server.busy_slots() == 0, 60)
    assert server.metric("n_decode_total") < 50_000


def test_request_finds_the_idle_slot_without_the_slots_route(start_cached):
    server = start_cached(*ROOMY, "--no-slots")
    server.displace()
    with closing(server.open("/v1/responses", {"input": "hi", **ENDLESS})):
        eventually(lambda: server.metric("requests_processing") == 1)
        server.complete("next")
        assert server.metric("requests_processing") == 1


def test_no_save_is_left_waiting_behind_a_request_for_every_slot(start_cached):
    server, quiet = start_cached("-np", "4", "-c", "16384"), {"n_probs": 0, "n_predict": 300}
    server.displace(4)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(server.complete, text(100, n), **quiet) for n in range(3)]
        eventually(lambda: server.busy_slots() == 3 or replies[0].done())
        server.complete([text(50, n + 3) for n in range(4)], **quiet | {"n_predict": 500})
    assert all(reply.result()["tokens_predicted"] == 300 for reply in replies)
    server.displace(4)
    assert server.metric("requests_deferred") == 0


def test_requests_run_side_by_side_in_every_slot(start_cached):
    server = start_cached(*ROOMY, "-np", "3")
    with ExitStack() as stack:
        for number, path in enumerate(["/v1/responses", "/completion", "/completion"], 1):
            body = {"prompt": text(100, 1), "input": "hi", "stream": True} | ENDLESS
            stack.enter_context(closing(server.open(path, body)))
            eventually(lambda: server.busy_slots() == number)  # noqa: B023
        assert server.fetch("/no/such/route", {})[0] == 404  # It needs no slot.


def test_client_that_does_not_read_keeps_no_slot(start_cached):
    server = start_cached("-np", "1")
    with closing(server.connect()) as idle:
        idle.sock = socket.socket()
        idle.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        idle.sock.connect(("127.0.0.1", server.port))
        body = GREEDY | {"prompt": "a", "n_predict": 1500, "n_probs": 90, "stream": True}
        idle.request("POST", "/completion", json.dumps(body))
        eventually(lambda: server.metric("prompt_tokens_total") > 3)
        assert server.complete("next")["tokens_predicted"] == 8
        assert len(idle.getresponse().read()) > 8 << 20


@pytest.mark.parametrize(
    ("kind", "flags"), [("full", ["--kv-unified"]), ("hybrid", []), ("recurrent", [])]
)
def test_many_clients_with_mixed_requests_get_right_answers(start_cached, start_plain, kind, flags):
    server, plain = start_cached(*flags, "-np", "3", kind=kind), start_plain(*flags, kind=kind)

    def talk(number):
        prompt, replies = text(100, "system") + text(100, number), []
        for turn in range(5):
            if number == 0 and turn % 2:
                server.call("/completion", SHORT | {"prompt": [prompt, prompt[:150]]})
            elif number == 1:
                server.open("/completion", GREEDY | {"prompt": prompt, "stream": True}).close()
            replies.append((prompt, server.complete(prompt)))
            prompt += replies[-1][1]["content"] + text(30, turn)
        return replies

    with ThreadPoolExecutor(8) as pool:
        replies = [each for replies in pool.map(talk, range(8)) for each in replies]
    for prompt, reply in replies:
        plain.assert_right(reply, prompt)
    for number in range(8):  # Whatever was stored meanwhile is right too.
        prompt = replies[5 * number + 4][0] + replies[5 * number + 4][1]["content"] + "#"
        plain.assert_right(server.complete(prompt), prompt)
    assert server.metric("tierd_restored_tokens_total") > 0
    assert server.metric("tierd_errors_total") == server.metric("requests_deferred") == 0


def test_api_prefix(start_cached):
    server, prompt = start_cached(env={"LLAMA_ARG_API_PREFIX": "/llm"}), text(320, 1)
    server.prefix = "/llm"
    server.complete(prompt)
    assert reused(server.restart().complete(prompt + "#")) == 320
    assert server.fetch("/completion", SHORT)[0] == 404


def test_servers_certificate_is_served(start_cached, tmp_path):
    cert, key = make_certificate(tmp_path, "llama")
    server = start_cached("--ssl-key-file", key, "--ssl-cert-file", cert, started=False)
    server.tls = ssl.create_default_context(cafile=cert)
    server.start().complete(prompt := text(320, 1))
    server.settle()
    assert reused(server.complete(prompt + "#")) == 320


def test_metrics_are_those_of_the_other_engines(start_cached):
    server = start_cached()
    eventually(lambda: server.metric("tierd_connected") == 1)
    assert server.metric("tierd_key_scheme_mismatch") == 0
    for name in ("errors", "timeouts"):
        assert server.metric(f"tierd_{name}_total", operation="load") == 0
    assert server.metric("tierd_skipped_loads_total", reason="unavailable") == 0
