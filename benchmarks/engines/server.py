"""An OpenAI-compatible server, timed from outside. It needs only the standard library."""

import json
import os
import re
import time
import urllib.request
from typing import Any, NamedTuple


class Reply(NamedTuple):
    text: str
    arrivals: list[float]  # of each piece, in seconds since the request
    prompt_tokens: int
    reply_tokens: int


class Server:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        with self.open("/v1/models") as response:
            self.model = json.load(response)["data"][0]["id"]

    def open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("BENCH_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        return urllib.request.urlopen(request, timeout=3600)

    def stream(self, path: str, tokens: int, **prompt: Any) -> Reply:
        body = {"model": self.model, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **prompt}
        started, text, arrivals, usage = time.perf_counter(), "", [], {}
        with self.open(path, body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line[6:])
                if "error" in event:
                    raise RuntimeError(f"{self.url}: {event['error']}")
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    piece = choice.get("text") or choice.get("delta", {}).get("content") or ""
                    if piece or (not arrivals and choice.get("finish_reason")):
                        text += piece
                        arrivals.append(time.perf_counter() - started)
        return Reply(text, arrivals, usage["prompt_tokens"], usage["completion_tokens"])


def counters(url: str) -> dict[str, float]:
    """Each series at a /metrics URL, or none if there is no such page."""
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            series = re.findall(r"^([^#\s].*) (\S+)$", response.read().decode(), re.M)
    except OSError:
        return {}
    return {name: float(value) for name, value in series}
