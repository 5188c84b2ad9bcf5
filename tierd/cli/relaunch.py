"""Starts the daemon's interpreter again, with settings that glibc reads only at launch."""

import os
import sys

_TUNABLES = (
    # Below this, memmove writes through the cache, and so first reads each line that it is about to
    # overwrite. The default can be hundreds of MiB. Blocks copy a third faster past the cache.
    "glibc.cpu.x86_non_temporal_threshold=0x80000",
    # Or each of the daemon's many threads keeps a heap as large as the messages that it once held.
    "glibc.malloc.arena_max=2",
)
_MARK = "_TIERD_RELAUNCHED"


def relaunch() -> None:
    """Returns if it has been done, or if another program is calling `main`."""
    arguments = sys.argv[1:]
    if _MARK not in os.environ and sys.orig_argv[-len(arguments) :] == arguments:
        variables = tuned_environment() | {_MARK: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def tuned_environment() -> dict[str, str]:
    own = os.environ.get("GLIBC_TUNABLES")  # last, so that it wins
    return os.environ | {"GLIBC_TUNABLES": ":".join(filter(None, (*_TUNABLES, own)))}
