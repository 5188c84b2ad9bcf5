"""A real daemon that is forked with its imports done, for tests that start very many."""

import multiprocessing
import os
import runpy
import sys

from tests.support.daemon import Daemon, eventually
from tests.support.faulty import FaultyDaemon

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "tierd.cli.main", "tierd.cli.serve", "tierd.server.daemon"]
)


def _serve(command, flags, env, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.update(env)
    sys.argv = ["tierd", "serve", *flags]
    (runpy.run_module if "-m" in command else runpy.run_path)(command[-1], run_name="__main__")


class _Process(_CONTEXT.Process):
    """With the methods of a Popen."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


class ForkedDaemon(Daemon):
    def start(self, **settings):
        self.settings.update(settings)
        (log := self.folder / "log").touch()
        self.process = _Process(target=_serve, args=(self.command, self.flags, self.env, log))
        self.process.start()
        eventually(self._ready, 60)
        return self


class ForkedFaultyDaemon(ForkedDaemon, FaultyDaemon):
    pass
