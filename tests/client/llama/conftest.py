import functools
import os
from contextlib import ExitStack

import pytest

from tests.client.llama.models import write_model
from tests.client.llama.servers import Llama

for name in [name for name in os.environ if name.startswith(("LLAMA_", "AIP_"))]:
    del os.environ[name]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Returns the file of a kind of model."""
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda kind="full": write_model(folder / f"{kind}.gguf", kind))


def _servers(folder, model, **defaults):
    with ExitStack() as stack:

        def start(*flags, kind="full", started=True, **options):
            path = options.pop("path") if "path" in options else model(kind)
            options = defaults | options
            options["options"] = [*defaults.get("options", ()), *options.pop("more", ())]
            server = Llama(folder, path, *flags, **options)
            stack.callback(server.close)
            return server.start() if started else server

        yield start


@pytest.fixture
def start_plain(tmp_path, model):
    yield from _servers(tmp_path, model)


@pytest.fixture
def start_cached(tmp_path, model, client):
    """Starts `tierd llama` as the test's own tenant, on the shared daemon or at `address`."""
    options = ["--tenant", client.tenant]
    yield from _servers(tmp_path, model, address=client.address, options=options)


@pytest.fixture(scope="session")
def plain(tmp_path_factory, model):
    for start in _servers(tmp_path_factory.mktemp("plain"), model):
        yield start()


@pytest.fixture(scope="module")
def cached(tmp_path_factory, model, roomy_daemon, request):
    """For tests that leave the server as it was, and use prompts of their own."""
    folder, options = tmp_path_factory.mktemp("cached"), ["--tenant", request.module.__name__]
    for start in _servers(folder, model, address=roomy_daemon.address, options=options):
        yield start()
