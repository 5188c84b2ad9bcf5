"""A real llama-server, by itself or behind `tierd llama`, and ways to compare the two."""

import http.client
import json
import os
import random
import string
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import TIERD, eventually, free_port
from tests.support.tools import program

BASE_FLAGS = ("--offline", "--no-webui", "--metrics", "-t", "1", "-np", "2", "-c", "4096")
# The CPU's flash attention rounds so differently with each shape of a batch that a wrong block
# could hide behind it. So it is off, except in the tests that are about it.
NO_FLASH = {"LLAMA_ARG_FLASH_ATTN": "off"}
ROUNDING = 0.003
GREEDY = {"temperature": 0, "n_predict": 8, "n_probs": 5, "ignore_eos": True}
ENDLESS = {"n_predict": 60_000, "ignore_eos": True}
ROOMY = ("-c", "131072")


def text(length, seed):
    """It has one token for each character."""
    return "".join(random.Random(seed).choices(string.ascii_letters, k=length))


def logprobs(reply):
    """The likeliest first tokens of a reply, which depend on all of the prompt's KV."""
    return {x["id"]: x["logprob"] for x in reply["completion_probabilities"][0]["top_logprobs"]}


def distance(one, other):
    one, other = logprobs(one), logprobs(other)
    both = one.keys() & other.keys()
    return max(abs(one[id] - other[id]) for id in both) if len(both) > 2 else float("inf")


def reused(reply):
    return reply["timings"]["cache_n"]


def script(path, *flags):
    """Writes a command that adds flags, and does not replace itself with the server."""
    path.write_text(f'#!/bin/sh\n{program("llama-server")} {" ".join(flags)} "$@"\nexit $?\n')
    path.chmod(0o755)
    return [path]


class Llama:
    """With an `address` it runs behind `tierd llama`, which takes the `options`."""

    def __init__(
        self, folder, model, *flags, address=None, options=(), env=None, server=None, fault=None
    ):
        self.folder, self.port, self.headers, self.prefix = folder, free_port(), {}, ""
        self.scratch = folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        self.log_path = folder / f"llama-{self.port}.log"
        self.env = {"XDG_CACHE_HOME": str(folder / "cache"), **NO_FLASH, **(env or {})}
        self.command = [*(server or [program("llama-server")]), *BASE_FLAGS]
        self.command += ["-m", model] * bool(model) + list(flags)
        if address:
            ours = ["--listen", f"127.0.0.1:{self.port}", "--address", address]
            ours += ["--scratch", self.scratch, "--lookup-timeout", "20s", "--timeout", "20s"]
            # A tiny model computes about as fast as it loads, so a real one's speed is given.
            ours += ["--prefill-tokens-per-second", "200", *options]
            tierd = (
                [sys.executable, Path(__file__).with_name("faulty.py"), fault] if fault else TIERD
            )
            self.command = [*tierd, "llama", *ours, "--", *self.command]
        else:
            self.command += ["--host", "127.0.0.1", "--port", self.port]
        self.process = self.tls = None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def start(self, wait=True):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
                cwd=self.folder,
            )
        if wait:
            eventually(self._ready, 60)
        return self

    def stop(self):
        """`tierd llama` has stored every reply by the time that it exits."""
        self.process.terminate()
        return self.process.wait(60)

    def restart(self):
        assert self.stop() == 0, self.log
        return self.start()

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            assert "Traceback" not in self.log, self.log

    def connect(self):
        if self.tls:
            return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=self.tls)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def sdk(self, key="none"):
        url, http = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http)

    def open(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection. A `body` of bytes is sent as it is."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = self.headers if headers is None else headers
        connection = self.connect()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def fetch(self, *arguments, **options):
        """Returns the status and the body."""
        with closing(self.open(*arguments, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, path, body=None):
        status, answer = self.fetch(self.prefix + path, body)
        assert status == 200, answer
        return json.loads(answer)

    def complete(self, prompt, **fields):
        return self.call("/completion", {"prompt": prompt, **GREEDY, **fields})

    def assert_right(self, reply, prompt, **fields):
        """Checks another server's reply against what this one computes from nothing."""
        fresh = self.complete(prompt, **fields | {"cache_prompt": False, "n_predict": 1})
        assert reused(fresh) == 0
        assert distance(reply, fresh) < ROUNDING, distance(reply, fresh)

    def displace(self, slots=2):
        """Fills every slot with something else, which is too short to be stored."""
        for slot in range(slots):
            self.complete("#", id_slot=slot, n_predict=1)

    def metric(self, name, **labels):
        page = self.fetch(f"{self.prefix}/metrics")[1].decode()
        samples = [x for family in text_string_to_metric_families(page) for x in family.samples]
        values = [
            each.value
            for each in samples
            if each.name == f"llamacpp:{name}" and labels.items() <= each.labels.items()
        ]
        assert values, f"no series {name}{labels}"
        return sum(values)

    def busy_slots(self):
        return sum(slot["is_processing"] for slot in self.call("/slots"))

    def state_files(self):
        return list(self.scratch.glob("*/states/*"))

    def settle(self):
        """Waits until the replies so far are stored."""
        self.displace()
        eventually(lambda: not self.state_files())

    def descendants(self, pid=None):
        files = Path(f"/proc/{pid or self.process.pid}/task").glob("*/children")
        children = [int(each) for file in files for each in file.read_text().split()]
        return [each for child in children for each in (child, *self.descendants(child))]

    def _ready(self):
        assert self.process.poll() is None, self.log
        try:
            return self.fetch("/health")[0] != 503
        except OSError:
            return False
