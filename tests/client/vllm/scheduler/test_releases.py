"""The last release's connector and daemon, with this connector."""

import sys
from importlib.metadata import version

import pytest

from tests.client.vllm.scheduler.configs import PAGE_BYTES
from tests.client.vllm.scheduler.driver import tokens
from tests.client.vllm.scheduler.test_leases import hints, release, retain
from tests.releases import test_mixed_versions as releases
from tests.support.daemon import eventually, python

checkout = releases.release
PROMPT = tokens(1, 100)
_RUN = """
    import sys
    checkout, folder, address, chunk_bytes = sys.argv[1:]
    sys.path[:0] = checkout, f"{checkout}/clients"
    import tierd_client
    from tests.client.vllm.scheduler.configs import CONNECTOR, engine_config
    from tests.client.vllm.scheduler.driver import Driver, tokens

    options = {"address": address, "lookup_timeout": 10, "chunk_bytes": int(chunk_bytes)}
    config = engine_config(folder, CONNECTOR | {"kv_connector_extra_config": options}, 2, 0, False)
    engine = Driver(config, ["full", "window"], 200, 1)
    while engine.run([1]) or not engine.metrics["connected",]:
        pass
    print(tierd_client.__file__, engine.run(tokens(1, 100)), engine.run(tokens(2, 100)))
    engine.close()
"""


@pytest.fixture
def daemon(start_daemon, checkout):
    command = sys.executable, "-P", "-m", "tierd"
    return start_daemon(command=command, env=releases.using(checkout), ram_size="64Mi")


@pytest.mark.skipif(not version("vllm").startswith("0.35."), reason="the release needs vLLM 0.35")
def test_what_either_connector_stored_hits_in_the_other(start, daemon, checkout, model_folder):
    engine = start("full window", ranks=2)
    engine.run(PROMPT)
    said, _ = python(_RUN, checkout, model_folder, daemon.address, 2 * PAGE_BYTES).communicate()
    file, *reused = said.split()[-3:]
    assert file.startswith(str(checkout)) and reused == ["96", "0"]
    assert engine.run(tokens(2, 100)) == 96


def test_a_handoff_and_a_lease_work_on_the_releases_daemon(start, daemon):
    prefiller, decoder, client = start(), start(), daemon.client()
    prefiller.run(PROMPT, params={"do_remote_decode": True})
    assert decoder.run(PROMPT, params=prefiller.reply_params, **hints(retain("a"))) == 96
    eventually(lambda: client.status().pinned_bytes)
    decoder.run(PROMPT, **hints(release("a")))
    eventually(lambda: not client.status().pinned_bytes)
