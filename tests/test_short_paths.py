"""A newcomer can follow a get or a put: each enters at most 25 of the daemon's files.

Run as a script, this file is the `tierd` command under a tracer. It counts every thread but those
that serve the test's scrapes, and so also a put's write-behind and the timers that run meanwhile.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

import tierd
from tests.support.daemon import eventually
from tests.support.data import MI, chain, get, put
from tierd.cli.main import main

MAX_FILES = 25


def files_since_last_time(daemon):
    (report := daemon.folder / "entered").unlink(missing_ok=True)
    daemon.process.send_signal(signal.SIGUSR1)
    eventually(report.exists)
    return set(json.loads(report.read_text()))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_put_and_gets_enter_few_files(start_daemon, monkeypatch, transport):
    monkeypatch.setenv("TIERD_TRANSPORT", transport)
    command, env = (sys.executable, "-m", __name__), {"PYTHONPATH": os.pathsep.join(sys.path)}
    daemon = start_daemon(command=command, env=env, ram_size="64Mi", disk_size="128Mi")
    blocks, keys = daemon.client().namespace("m", MI), chain("a", 16)
    put(blocks, chain("first", 16))  # The client attaches, and opens its slots.
    assert get(blocks, chain("first", 16)) == blocks.demote(chain("first", 16)) == 16

    files_since_last_time(daemon)
    put(blocks, keys)
    daemon.wait_until_written()
    entered = files_since_last_time(daemon)
    assert {"store/put.py", "tiers/disk/catalog.py"} <= entered
    assert len(entered) <= MAX_FILES, sorted(entered)

    for tier, proof in ("ram", "store/get.py"), ("disk", "tiers/disk/drives.py"):
        assert tier == "ram" or blocks.demote(keys) == 16
        assert blocks.lookup(keys).tiers == [tier] * 16
        files_since_last_time(daemon)
        assert get(blocks, keys) == 16
        entered = files_since_last_time(daemon)
        assert proof in entered and len(entered) <= MAX_FILES, sorted(entered)


if __name__ == "__main__":
    root, seen = f"{Path(tierd.__file__).parent}/", set()
    folder = Path(next(each for each in sys.argv if "--socket=" in each).partition("=")[2]).parent

    def trace(frame, event, _):
        name = threading.current_thread().name
        if name != "http" and "process_request" not in name:
            seen.add(frame.f_code.co_filename)

    def report(*_):
        names = [seen.pop() for _ in range(len(seen))]
        ours = [name.removeprefix(root) for name in names if name.startswith(root)]
        (folder / "next").write_text(json.dumps(ours))
        (folder / "next").replace(folder / "entered")

    signal.signal(signal.SIGUSR1, report)
    threading.settrace(trace)
    sys.settrace(trace)
    sys.exit(main())
