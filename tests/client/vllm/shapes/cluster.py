"""Starts engines on the nodes of a fleet, where a node is a daemon."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.client.vllm.serve.engine import FORKED, Engine, download, transfer_config
from tests.support.daemon import eventually, free_port
from tests.support.tools import ROOT

# Waits are longer than by default, so that a busy machine does not turn a hit into a miss.
PATIENT = {"timeout": 10, "lookup_timeout": 5, "prefill_wait": 3}
PREFILL = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


def tierd(**options):
    return transfer_config(**PATIENT | options)


def multi(*children, **outer):
    inner = {"connectors": children}
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    return config | {"kv_connector_extra_config": inner, **outer}


def loaded(engine):
    """How many prompt tokens the engine has taken from its connectors."""
    return engine.metric("external_prefix_cache_hits_total")


class Cluster(ExitStack):
    """Everything that it starts ends with it."""

    def __init__(self):
        super().__init__()
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "run this through scripts/on_loopback.sh"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))

    def engine(self, daemon=None, transfer=None, *flags, **variables):
        """Returns at once, so that engines start side by side."""
        variables = {"TORCHDYNAMO_DISABLE": "1", **FORKED, **variables}
        if any("parallel-size" in flag for flag in flags):
            variables["OMP_NUM_THREADS"] = "1"
        if daemon:
            variables["TIERD_ADDRESS"] = daemon.address
            flags += ("--kv-transfer-config", json.dumps(transfer or tierd()))
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        engine = Engine(folder, download(), *flags, **variables)
        self.callback(engine.stop)
        return engine

    def process(self, *command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.terminate)
        return process

    def proxy(self, prefiller, decoder):
        """Starts the example proxy, and returns its URL."""
        port, script = free_port(), ROOT / "examples/prefill_decode.py"
        command = sys.executable, script, prefiller.url, decoder.url, f"--port={port}"
        self.process(*command, stdout=subprocess.DEVNULL)
        wait_for_port(port)
        return f"http://127.0.0.1:{port}"


def wait_for_port(port):
    def accepts():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    eventually(accepts, 60)
