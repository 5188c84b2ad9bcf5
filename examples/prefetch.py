"""Raises a conversation from disk to RAM ahead of its next turn: when its user starts typing, say.

    python examples/prefetch.py VLLM_URL [TIERD_ADDRESS] < messages.json

It needs tierd_client, and neither vLLM nor a tokenizer.
"""

import json
import sys
import urllib.request

from tierd_client import Client
from tierd_client.router import stored_models


def prefetch(url, client, messages):
    with urllib.request.urlopen(f"{url}/v1/models") as response:
        name = json.load(response)["data"][0]["id"]
    body, headers = json.dumps({"messages": messages}), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/tokenize", body.encode(), headers)
    with urllib.request.urlopen(request) as response:
        tokens = json.load(response)["tokens"]
    # One name can stand for several sets of weights. The latest used is the one being served.
    return sum(model.promote(tokens) for model in stored_models(client, name)[:1])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        raise SystemExit(__doc__)
    with Client(*sys.argv[2:]) as client:
        print(prefetch(sys.argv[1], client, json.load(sys.stdin)), "blocks are in RAM")
