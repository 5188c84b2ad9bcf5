"""Starts a daemon and two engines on this machine's CPU, and runs a benchmark against them.

.venv-vllm/bin/python -m benchmarks.engines.on_cpu first_token|conversations [OPTIONS]
"""

import json
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from benchmarks.engines import conversations, first_token
from tests.client.vllm.serve.engine import MODEL, Engine, connector
from tests.support.daemon import Daemon

_TOKEN_BYTES = 46_080
_SMALL_TALK = (
    "--conversations=10 --concurrency=4 --turns=4"
    " --first-words=280 --turn-words=24 --reply-tokens=16"
)


def clocks(engine: Engine, pids: list[int]) -> dict[str, float]:
    """The model's own time varies by more than a connector costs, so these tell them apart."""
    reply = engine.call("/collective_rpc", {"method": "model_seconds"})
    wall, cpu = json.loads(reply)["results"][0]
    roots = map(psutil.Process, pids)
    processes = [each for root in roots for each in (root, *root.children(recursive=True))]
    total = sum(sum(each.cpu_times()[:2]) for each in processes)
    return {first_token.IN_MODEL: wall, "CPU of the model": cpu, "all other CPU": total - cpu}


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
            pids = [[engines[0].pid], [engines[1].pid, daemon.process.pid]]
            sides = dict(zip(urls, zip(engines, pids)))
            return first_token.main([*urls, *options], lambda server: clocks(*sides[server.url]))
        metrics = f"--metrics=http://{daemon.settings['http']}/metrics"
        conversations.main([*urls, metrics, *_SMALL_TALK.split(), *options])
        return True


if __name__ == "__main__":
    if sys.argv[1:2] not in (["first_token"], ["conversations"]):
        raise SystemExit(__doc__)
    raise SystemExit(not main(*sys.argv[1:]))
