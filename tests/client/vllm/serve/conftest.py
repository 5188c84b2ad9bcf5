import shutil
from contextlib import ExitStack

import pytest

from tests.client.vllm.serve.cache import Cache, story
from tests.client.vllm.serve.engine import FORKED, Engine, connector, download
from tests.support.faulty import FaultyDaemon

# Lookups get longer than by default, so that a busy machine does not turn a hit into a miss.
PATIENT = {"timeout": 4, "lookup_timeout": 2}


@pytest.fixture(scope="session")
def weights():
    return download()


@pytest.fixture(scope="module")
def own_weights(weights, tmp_path_factory):
    """A copy at another path, which a test may overwrite."""
    folder = shutil.copytree(weights, tmp_path_factory.mktemp("model") / "copy")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cache(start_shared_daemon):
    daemon = start_shared_daemon(
        started=False, kind=FaultyDaemon, ram_size="512Mi", disk_size="1Gi"
    )
    yield Cache(daemon)
    daemon.close()


@pytest.fixture(scope="module")
def start_engine(cache, tmp_path_factory):
    """Returns at once, so that engines start side by side. They end with the module."""
    with ExitStack() as stack:

        def start(model, *flags, pod=None, options=None, ranks=1, **variables):
            # Even an eager engine compiles a few small functions, which takes 20 seconds.
            variables["TORCHDYNAMO_DISABLE"] = "1"
            if ranks == 1:
                variables |= FORKED
            else:
                flags += (f"--tensor-parallel-size={ranks}",)
            if pod:
                flags += (*connector(**PATIENT, **options or {}),)
                variables |= {"TIERD_POD": pod, "TIERD_ADDRESS": cache.daemon.address}
            engine = Engine(tmp_path_factory.mktemp("engine"), model, *flags, **variables)
            stack.callback(engine.stop)
            return engine

        yield start


@pytest.fixture
def prompt(engine, request):
    """One that no other test has used."""
    return story(engine, request.node.name.removeprefix("test_").replace("_", " ")[:60])
