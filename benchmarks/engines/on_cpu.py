"""Starts a daemon and two engines on this machine's CPU, and runs a benchmark against them.

.venv-vllm/bin/python -m benchmarks.engines.on_cpu first_token|conversations [OPTIONS]
"""

import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.engines import conversations, first_token
from tests.engines.vllm_serve.engine import MODEL, Engine, connector
from tests.support.daemon import Daemon

_TOKEN_BYTES = 46_080
_SMALL_TALK = (
    "--conversations=10 --concurrency=4 --turns=4"
    " --first-words=280 --turn-words=24 --reply-tokens=16"
)


def main(name: str, *options: str) -> bool:
    talking = name == "conversations"
    # The engine has room for about five conversations of the ten, and so has the daemon's RAM.
    tokens, ram = (2560, "128Mi") if talking else (4608, "1Gi")
    flags = f"--max-model-len={tokens - 64}", f"--kv-cache-memory-bytes={tokens * _TOKEN_BYTES}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        daemon = stack.enter_context(closing(Daemon(folder, ram_size=ram, disk_size="2Gi")))
        daemon.start()
        engines = []
        for side, extra in ("plain", []), ("tierd", connector(address=daemon.address)):
            (folder / side).mkdir()
            engines.append(Engine(folder / side, MODEL, *flags, *extra))
            stack.callback(engines[-1].stop)
        urls = [engine.ready().url for engine in engines]
        if not talking:
            return first_token.main([*urls, *options])
        metrics = f"--metrics=http://{daemon.settings['http']}/metrics"
        conversations.main([*urls, metrics, *_SMALL_TALK.split(), *options])
        return True


if __name__ == "__main__":
    if sys.argv[1:2] not in (["first_token"], ["conversations"]):
        raise SystemExit(__doc__)
    raise SystemExit(not main(*sys.argv[1:]))
