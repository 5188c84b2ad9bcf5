"""A real `vllm serve`, seen through its HTTP API."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import eventually, free_port

MODEL, NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "smol"
CHUNK_TOKENS = 64  # 2 of the engine's blocks, which make 2.8 MiB
_FLAGS = (
    f"--served-model-name {NAME} --host 127.0.0.1 --dtype float32 --enforce-eager --block-size 32"
    " --max-model-len 1024 --kv-cache-memory-bytes 100000000"
)
# These variables suit an engine with one rank. Its worker runs inside the engine core, as it does
# on a GPU. A worker in a process of its own would take one core to spin while the other computes.
ONE_RANK = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "PASSIVE",
}
# A forked engine core does not import vLLM a second time. The sharded engine and the chat example
# cover spawning, which is vLLM's default.
FORKED = ONE_RANK | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def download():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def transfer_config(**options):
    return {
        "kv_connector": "TierdConnector",
        "kv_connector_module_path": "tierd_client.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": options,
    }


def connector(**options):
    return ["--kv-transfer-config", json.dumps(transfer_config(**options))]


class Engine:
    def __init__(self, folder, model, *flags, **variables):
        self.port, self._log = free_port(), folder / "engine.log"
        self.url = f"http://127.0.0.1:{self.port}"
        variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                ["vllm", "serve", model, *_FLAGS.split(), f"--port={self.port}", *flags],
                stdout=log,
                stderr=log,
                env={**os.environ, **variables},
                process_group=0,
            )

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        eventually(self._healthy, 400)
        return self

    def stop(self):
        self._process.terminate()
        try:
            self._process.wait(60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)

    def call(self, path, body=None, headers=(), url=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            (url or self.url) + path, data, {"Content-Type": "application/json", **dict(headers)}
        )
        with _HTTP.open(request, timeout=400) as response:
            return response.read().decode()

    def tokens(self, text):
        return json.loads(self.call("/tokenize", {"prompt": text}))["tokens"]

    def reply(self, prompt, headers=(), url=None, **fields):
        """`url` is that of a proxy in front of this engine."""
        body = {"model": NAME, "prompt": prompt, "temperature": 0, "max_tokens": 8, **fields}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return json.loads(self.call("/v1/completions", body, headers, url))

    def complete(self, prompt, **fields):
        return self.reply(prompt, **fields)["choices"][0]

    def generate(self, prompt, forget=True, **fields):
        """The engine's own cache would hide what tierd does, so this empties it first."""
        if forget:
            self.forget()
        return self.complete(prompt, **fields)["token_ids"]

    def forget(self):
        eventually(lambda: json.loads(self.call("/reset_prefix_cache", {}))["success"])

    def metric(self, name, **labels):
        values = [
            sample.value
            for family in text_string_to_metric_families(self.call("/metrics"))
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series vllm:{name}{labels}"
        return sum(values)

    def wait_until_connected(self):
        """The engine publishes metrics only as it steps, hence the requests."""
        eventually(lambda: self.complete([1], max_tokens=1) and self.metric("tierd_connected"), 30)

    def _healthy(self):
        assert self._process.poll() is None, self.log
        with suppress(OSError):
            return self.call("/health") == ""
