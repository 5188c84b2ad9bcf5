import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.client.sglang.serve.server import MODEL, Server, example_flags

# Calls get longer than by default, so that a busy machine does not turn a hit into a miss.
PATIENT = {"timeout": 10, "lookup_timeout": 4}


@pytest.fixture(scope="module")
def start_server():
    """Starts a server in place of the last one, with the example's flags if it has a daemon."""
    weights = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with ExitStack() as stack:

        def start(daemon, *flags, **options):
            stack.close()
            folder = Path(tempfile.mkdtemp(prefix="sglang-", dir="/var/tmp"))  # A short path.
            stack.callback(shutil.rmtree, folder)
            if daemon:
                flags = (*example_flags(**PATIENT, **options), *flags)
            variables = {"TIERD_ADDRESS": daemon.address} if daemon else {}
            server = Server(folder, weights, *flags, **variables)
            stack.callback(server.kill)
            return server.ready()

        yield start
