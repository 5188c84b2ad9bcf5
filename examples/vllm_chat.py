"""Starts tierd and `vllm serve`, replays a chat, and prints each turn's time to first token.

    python examples/vllm_chat.py MODEL [flags for vllm serve]

Between turns it empties vLLM's own cache, as other users' traffic would.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack

CONNECTOR = {
    "kv_connector": "TierdConnector",
    "kv_connector_module_path": "tierd_client.vllm",
    "kv_role": "kv_both",
}
LOG = "\n".join(f"Day {day}: {day * 7 % 11} boats left the harbour." for day in range(1, 41))
QUESTIONS = [
    f"Here is a harbour's log.\n{LOG}\nWhat is it about?",
    "How many boats left on day 3?",
    "And on day 12?",
    "Sum it up in a sentence.",
]


def post(url, body):
    headers = {"Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))


def ask(url, messages):
    """The reply, the seconds to its first token, and the token counts."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 24, "stream": True}
    body["stream_options"] = {"include_usage": True}
    started, reply, seconds = time.perf_counter(), "", None
    with post(f"{url}/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                for choice in event["choices"]:
                    seconds = seconds or time.perf_counter() - started
                    reply += choice["delta"].get("content") or ""
    return reply, seconds, event["usage"]


def chat(url):
    messages = []
    print("turn  prompt tokens  from tierd  first token")
    for turn, question in enumerate(QUESTIONS, 1):
        messages.append({"role": "user", "content": question})
        reply, seconds, usage = ask(url, messages)
        messages.append({"role": "assistant", "content": reply})
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        print(f"{turn:4}  {usage['prompt_tokens']:13}  {cached:10}  {seconds:9.3f} s")
        time.sleep(0.5)
        post(f"{url}/reset_prefix_cache", {}).close()


def wait_for(url, processes):
    while all(process.poll() is None for process in processes):
        try:
            return urllib.request.urlopen(f"{url}/health").close()
        except OSError:
            time.sleep(0.5)
    raise SystemExit("tierd or vLLM did not start: see above")


def main(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/tierd.sock"
        daemon = ["tierd", "serve", f"--socket={path}", "--http=off", "--ram-size=1Gi"]
        engine = ["vllm", "serve", model, "--kv-transfer-config", json.dumps(CONNECTOR), *flags]
        engine += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
        variables = {**os.environ, "TIERD_ADDRESS": path, "VLLM_SERVER_DEV_MODE": "1"}
        variables.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        variables.setdefault("VLLM_NO_USAGE_STATS", "1")
        processes = []
        for command, environment in (daemon, None), (engine, variables):
            process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        wait_for(f"http://127.0.0.1:{port}", processes)
        chat(f"http://127.0.0.1:{port}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
