"""A real daemon on the stand-in for bad hardware."""

import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import Daemon, eventually

_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("stand_in.py")))


class FaultyDaemon(Daemon):
    def __init__(self, folder, fault="", clock=None, command=_COMMAND, env=(), **settings):
        super().__init__(folder, command, dict(env, STAND_IN_FOLDER=str(folder)), **settings)
        self.set_fault(fault)
        if clock is not None:
            self.set_clock(clock)

    def set_clock(self, seconds_off):
        (self.folder / "next").write_text(str(seconds_off))
        (self.folder / "next").replace(self.folder / "clock")

    def set_fault(self, name):
        (self.folder / "hanging").unlink(missing_ok=True)
        (self.folder / "next").write_text(name)
        (self.folder / "next").replace(self.folder / "fault")

    @contextmanager
    def fault(self, name):
        self.set_fault(name)
        try:
            yield
        finally:
            self.set_fault("")

    def wait_until_hanging(self):
        eventually((self.folder / "hanging").exists, 30)
