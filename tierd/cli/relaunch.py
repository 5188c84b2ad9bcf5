"""Starts the daemon's interpreter again, with a setting that glibc reads only at launch.

Below a threshold, memmove writes through the cache, and so first reads each line that it is about
to overwrite. That threshold follows the size of the cache, and can be hundreds of MiB. Blocks are
not read again soon enough to gain from the cache, and copy about a third faster past it.
"""

import os
import sys

_TUNABLE = "glibc.cpu.x86_non_temporal_threshold=0x80000"
_MARK = "_TIERD_RELAUNCHED"


def relaunch() -> None:
    """Returns if it has been done, or if another program is calling `main`."""
    arguments = sys.argv[1:]
    if _MARK not in os.environ and sys.orig_argv[-len(arguments) :] == arguments:
        tunables = ":".join(filter(None, (_TUNABLE, os.environ.get("GLIBC_TUNABLES"))))  # last wins
        variables = os.environ | {"GLIBC_TUNABLES": tunables, _MARK: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)
