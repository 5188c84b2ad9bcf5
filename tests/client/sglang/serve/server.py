"""A real `python -m sglang.launch_server` on the CPU, seen through its HTTP API."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import sglang
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import eventually, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[4]
_POD = yaml.safe_load((ROOT / "examples/kubernetes/sglang.yaml").read_text())
_EXAMPLE = _POD["spec"]["containers"][0]
_EXTRA_CONFIG = "--hicache-storage-backend-extra-config"
# In float32, a prompt's KV does not depend on how much of it was computed at once.
_FLAGS = ("--host=127.0.0.1", "--dtype=float32", "--max-total-tokens=2048")
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def example_flags(**options):
    """The flags of the example pod, with `options` added to its extra config."""
    flags = [flag for flag in _EXAMPLE["args"] if "--host=" not in flag]
    at = flags.index(_EXTRA_CONFIG) + 1
    flags[at] = json.dumps(json.loads(flags[at]) | options)
    return flags


def _variables(folder):
    models = Path(sglang.__file__).with_name("srt") / "models"
    unused = {file.stem for file in models.glob("*.py")} - {"llama"}
    return {
        "PYTHONPATH": str(ROOT / "tests/engines/sglang_on_cpu"),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused),  # Importing them takes many seconds.
        # Otherwise SGLang asks the network for its address, and torch listens on every interface.
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "rendezvous").as_uri(),
        "TMPDIR": str(folder),
    }


class Reply(NamedTuple):
    """The generated tokens. Of the prompt's `cached` tokens, tierd supplied the `restored`."""

    tokens: list[int]
    logprobs: list[float]
    cached: int
    restored: int


class Server:
    """Owns the server's processes. `folder` gets its log and its sockets."""

    def __init__(self, folder, weights, *flags, **variables):
        port, self._log = free_port(), folder / "server.log"
        self._url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={weights}"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *_FLAGS, f"--port={port}", f"--nccl-port={free_port()}", *flags],
                stdout=log,
                stderr=log,
                env=os.environ | _variables(folder) | variables,
                process_group=0,
            )

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        """Waits for the warm-up, and then for the example pod's probe to pass in its time."""
        probe = _EXAMPLE["readinessProbe"]

        def warmed_up():
            assert self._process.poll() is None, self.log
            return "ready to roll" in self.log

        def probed():
            with suppress(OSError):
                self.call(probe["httpGet"]["path"], seconds=probe.get("timeoutSeconds", 1))
                return True

        eventually(warmed_up, 300)
        eventually(probed)
        return self

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def call(self, path, body=None, seconds=100):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + path, data, {"Content-Type": "application/json"}
        )
        with _HTTP.open(request, timeout=seconds) as response:
            return response.read().decode()

    def tokens(self, text):
        return json.loads(self.call("/tokenize", {"prompt": text}))["tokens"]

    def generate(self, prompt):
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        reply = json.loads(self.call("/generate", body))
        facts = reply["meta_info"]
        logprobs = [each[0] for each in facts["output_token_logprobs"]]
        restored = (facts.get("cached_tokens_details") or {}).get("storage", 0)
        return Reply(reply["output_ids"], logprobs, facts["cached_tokens"], restored)

    def forget(self):
        """Empties the server's own caches, which would hide what tierd does."""
        self.call("/flush_cache?timeout=30", {})

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.call("/metrics"))
            for sample in family.samples
            if sample.name == f"sglang:{name}" and labels.items() <= sample.labels.items()
        )
