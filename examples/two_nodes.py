"""Starts a fleet on this machine: Valkey, two daemons and two engines. Then it runs the same chats
through router.py, round-robin and prefix-aware, and prints where the blocks came from.

    python examples/two_nodes.py MODEL [flags for vllm serve]

It needs valkey-server and tierd[valkey]. Both engines share the GPU, so give each less than half,
with --gpu-memory-utilization. Between turns it empties vLLM's own cache, as other traffic would.
"""

import json
import os
import re
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from router import Engine, Router
from vllm_chat import CONNECTOR, QUESTIONS, ask, post, wait_for

from tierd_client import Client

CHATS, TURNS = 3, 3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_fleet(stack, model, flags):
    """The engines, and each daemon's metrics page."""
    folder, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []

    def start(*command, **variables):
        process = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)
        processes.append(stack.enter_context(process))
        stack.callback(process.terminate)

    (folder / "secret").write_text(secrets.token_hex())
    index, engines, pages = free_port(), [], []
    start("valkey-server", "--bind", "127.0.0.1", "--port", str(index), "--save", "")
    for node in "ab":
        path, http, port = f"{folder}/{node}.sock", f"127.0.0.1:{free_port()}", free_port()
        start(
            *("tierd", "serve", f"--socket={path}", f"--http={http}", f"--cluster-node={node}"),
            *(f"--cluster-index=valkey://127.0.0.1:{index}", "--cluster-listen=127.0.0.1:0"),
            f"--cluster-secret-file={folder}/secret",
        )
        start(
            *("vllm", "serve", model, "--kv-transfer-config", json.dumps(CONNECTOR), *flags),
            *("--host=127.0.0.1", f"--port={port}"),
            TIERD_ADDRESS=path,
            VLLM_SERVER_DEV_MODE="1",
            VLLM_LOGGING_LEVEL="WARNING",
            VLLM_NO_USAGE_STATS="1",
        )
        engines.append(Engine(f"http://127.0.0.1:{port}", stack.enter_context(Client(path))))
        pages.append(f"http://{http}/metrics")
    for engine in engines:
        wait_for(engine.url, processes)
    return engines, pages


def served(pages):
    blocks = Counter()
    for page in pages:
        with urllib.request.urlopen(page) as response:
            text = response.read().decode()
        for tier, count in re.findall(r'^tierd_served_blocks_total{tier="(\w+)"} (.+)', text, re.M):
            blocks[tier] += int(float(count))
    return blocks


def run_chats(engines, round_robin):
    """The replies, and the seconds to the first token of every turn but the first."""
    with Router(0, engines, round_robin) as router:
        threading.Thread(target=router.serve_forever, daemon=True).start()
        chats, replies, waits = [[] for _ in range(CHATS)], [], []
        for turn, question in enumerate(QUESTIONS[:TURNS]):
            for number, messages in enumerate(chats):
                messages.append({"role": "user", "content": f"Sailor {number} asks: {question}"})
                reply, seconds, _ = ask(f"http://127.0.0.1:{router.server_port}", messages)
                messages.append({"role": "assistant", "content": reply})
                replies.append(reply)
                waits += [seconds] * bool(turn)
            time.sleep(1)
            for engine in engines:
                post(f"{engine.url}/reset_prefix_cache", {}).close()
        router.shutdown()
    return replies, waits


def main(model, *flags):
    with ExitStack() as stack:
        (engines, pages), answers = start_fleet(stack, model, flags), []
        print("router        blocks from ram  from a peer  first token")
        for name in "round-robin", "prefix-aware":
            before = served(pages)
            replies, waits = run_chats(engines, name == "round-robin")
            blocks, wait = served(pages) - before, statistics.median(waits)
            print(f"{name:12}  {blocks['ram']:15}  {blocks['peer']:11}  {wait:9.3f} s", flush=True)
            answers.append(replies)
            engines[0].client.purge_tenant()  # on both nodes
        print("the replies are", "the same" if answers[0] == answers[1] else "different")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
