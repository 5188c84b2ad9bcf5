"""Runs each system's client in a process of its own, in that system's virtual environment."""

import os
import pkgutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.rounds import Rounds
from benchmarks.peers.rows import Operation, Shape

_ROOT = Path(__file__).resolve().parents[2]
_LOG_LINES = 30


class System(NamedTuple):
    """A `Store` class, which only its worker can import, and the environment that it needs."""

    store: str
    venv: Path
    variables: dict[str, str]


_MOONCAKE_VENV = _ROOT / ".venv-mooncake"
_MOONCAKE = {"LD_LIBRARY_PATH": str(_MOONCAKE_VENV / "rdma" / "lib"), "MC_STORE_MEMCPY": "1"}
_LMCACHE = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "WARNING"}
SYSTEMS = {
    "tierd": System("tierd_store:Tierd", Path(sys.prefix), {}),
    "mooncake": System("mooncake_store:SharedMemory", _MOONCAKE_VENV, _MOONCAKE),
    "mooncake-tcp": System("mooncake_store:Tcp", _MOONCAKE_VENV, _MOONCAKE),
    "lmcache": System("lmcache_store:LMCache", _ROOT / ".venv-lmcache", _LMCACHE),
}


class Worker:
    """The driver's handle on a worker, which is idle except inside `run_round`."""

    def __init__(self, system: str) -> None:
        self.system = system
        store, venv, variables = SYSTEMS[system]
        if not (python := venv / "bin" / "python").exists():
            raise SystemExit(f"{system} has no environment in {venv}: run `make bench-peers`")
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._pipe, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [python, "-m", __name__, store, str(far_end.fileno())],
                env=os.environ | variables,
                pass_fds=[far_end.fileno()],
                stdout=self._log,
                stderr=self._log,
            )
        self._receive()

    def run_round(self, shape: Shape) -> dict[Operation, float]:
        with suppress(ConnectionError):  # `_receive` says why the worker has gone.
            self._pipe.send(shape)
        return self._receive()

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()
        self._log.close()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.wait()
            self._log.seek(0)
            tail = "".join(self._log.readlines()[-_LOG_LINES:])
            raise SystemExit(f"{self.system} failed. Its log ends with:\n{tail}") from None


def _work(store_class: str, pipe: Connection) -> None:
    """Answers each shape with a round's seconds, until the driver closes the pipe."""
    with ExitStack() as stack, suppress(EOFError):
        store = pkgutil.resolve_name(f"{__package__}.{store_class}")(stack)
        pipe.send("ready")
        rounds = None
        while shape := pipe.recv():
            if not rounds or rounds.shape != shape:
                rounds = Rounds(store, shape)
            pipe.send(rounds.run())


if __name__ == "__main__":
    _work(sys.argv[1], Connection(int(sys.argv[2])))
