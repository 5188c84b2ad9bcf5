"""A small prefix-aware router for OpenAI-style requests, in front of vLLM engines on several nodes.

    python examples/router.py PORT ENGINE_URL=TIERD_ADDRESS ... [--round-robin]

It sends a request to the node that holds most of its prompt, unless that one is much busier than
another. Then it has that node promote the prompt, from its disk or from a peer, while the request
is on its way. It listens on loopback, and needs tierd_client but neither vLLM nor a tokenizer.
"""

import json
import sys
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from tierd_client import Client, TierdError
from tierd_client.router import stored_models

SLACK = 4  # requests by which a node may be busier than the idlest, and still be picked for a hit


@dataclass
class Engine:
    url: str
    client: Client
    running: int = 0

    def post(self, path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request)


class Router(ThreadingHTTPServer):
    def __init__(self, port, engines, round_robin=False):
        super().__init__(("127.0.0.1", port), Handler)
        self.engines, self.round_robin = engines, round_robin
        self.lock, self._turns = threading.Lock(), count()

    def pick(self, body):
        turn = next(self._turns) % len(self.engines)
        in_turn = self.engines[turn:] + self.engines[:turn]
        if self.round_robin:
            return in_turn[0]
        idlest = min(in_turn, key=lambda engine: engine.running)
        with suppress(TierdError, OSError):  # the cache never fails a request
            return self._by_prefix(body, idlest)
        return idlest

    def _by_prefix(self, body, idlest):
        nodes, models = {}, []
        for engine in self.engines:  # a real router would remember these for a while
            with suppress(TierdError):
                nodes[engine.client.status().node] = engine
                models += stored_models(engine.client, body.get("model"))
        if not models:
            return idlest
        model, salt = max(models, key=lambda model: model.last_use), body.get("cache_salt")
        tokens = tokenize(idlest, body)
        holders = [nodes[each.node] for each in model.locate(tokens, salt) if each.node in nodes]
        chosen = next((each for each in holders if each.running <= idlest.running + SLACK), idlest)
        if holders:
            threading.Thread(target=promote, args=(chosen.client, model, tokens, salt)).start()
        return chosen


def tokenize(engine, body):
    asked = {
        field: body[field] for field in ("model", "messages", "prompt", "tools") if field in body
    }
    with engine.post("/tokenize", asked) as response:
        return json.load(response)["tokens"]


def promote(client, model, tokens, salt):
    there = [
        client.namespace(each.name, each.block_bytes, key_scheme=each.namespace.key_scheme)
        for each in model.namespaces
    ]
    with suppress(TierdError):
        replace(model, namespaces=there).promote(tokens, salt)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            body = dict(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (TypeError, ValueError):
            return self.send_error(400, "the body must be a JSON object")
        engine = self.server.pick(body)
        with self.server.lock:
            engine.running += 1
        try:
            self.forward(engine, body)
        finally:
            with self.server.lock:
                engine.running -= 1
        return None

    def forward(self, engine, body):
        try:
            response = engine.post(self.path, body)
        except urllib.error.HTTPError as refusal:
            response = refusal
        except OSError:
            self.send_error(502, "the engine does not answer")
            return
        with response:
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            for line in response:
                self.wfile.write(line)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    pairs = [each.split("=", 1) for each in sys.argv[2:] if each != "--round-robin"]
    if not (pairs and sys.argv[1].isdecimal() and all(len(pair) == 2 for pair in pairs)):
        raise SystemExit(__doc__)
    engines = [Engine(url.rstrip("/"), Client(address, timeout=1)) for url, address in pairs]
    Router(int(sys.argv[1]), engines, "--round-robin" in sys.argv).serve_forever()
