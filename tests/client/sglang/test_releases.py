"""A release's backend and this one hit each other's pages, on either one's daemon."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.client.sglang import pools
from tests.client.sglang.engine import Engine, prompt
from tests.releases.test_mixed_versions import ROOT, release, using  # noqa: F401
from tests.support.daemon import eventually

# It loads the prompts that start with the word 1, and stores the same shapes with the word 5.
_RELEASES_SERVER = """
import sys
from functools import partial
from types import SimpleNamespace

import tierd_client
from tests.client.sglang import pools
from tests.client.sglang.engine import Engine, prompt

for address in sys.argv[1:]:
    backend = partial(pools.backend, SimpleNamespace(address=address), model_name="m")
    engine = Engine(backend, pools.mha_pool())
    for tokens, pages in ((prompt(1, 14), 14), (prompt(1, 6, 2, 1), 7)):
        assert engine.exists(tokens) == engine.load(tokens) == pages
    assert engine.store(prompt(5, 14)) == 14 and engine.store(prompt(5, 6, 2, 1), 6) == 1
    engine.storage.close()
print(tierd_client.__file__)
"""


def test_what_either_version_stored_hits_in_the_other(start_daemon, release):  # noqa: F811
    old = start_daemon(command=(sys.executable, "-P", "-m", "tierd"), env=using(release))
    daemons = [old, start_daemon()]
    with ExitStack() as stack:

        def engine(daemon):
            made = Engine(partial(pools.backend, daemon, model_name="m"), pools.mha_pool())
            stack.callback(made.storage.close)
            return made

        for writer in map(engine, daemons):
            assert writer.store(prompt(1, 14)) == 14 and writer.store(prompt(1, 6, 2, 1), 6) == 1
        addresses = [daemon.address for daemon in daemons]
        result = subprocess.run(
            [sys.executable, "-P", "-c", _RELEASES_SERVER, *addresses],
            env=os.environ | {"PYTHONPATH": f"{using(release)['PYTHONPATH']}:{ROOT}"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert Path(result.stdout.strip()).is_relative_to(release)

        for daemon in daemons:
            assert engine(daemon).exists(prompt(5, 10)) == 8  # The release wrote no page lists.
            for tokens, pages in ((prompt(5, 14), 14), (prompt(5, 6, 2, 1), 7)):
                assert engine(daemon).exists(tokens) == engine(daemon).load(tokens) == pages
            eventually(lambda daemon=daemon: engine(daemon).exists(prompt(5, 10)) == 10)
