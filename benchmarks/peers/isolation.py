"""Moves the benchmark into namespaces of its own, since Mooncake binds ports to every address.

Inside, only loopback is up and /dev/shm is empty. Every process there ends with the benchmark.
"""

import os
import sys

_MARK = "_TIERD_PEERS_ISOLATED"
_UNSHARE = ("unshare", "-rnmpf", "--kill-child", "--mount-proc")
_SET_UP = f'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && {_MARK}=1 exec "$@"'


def is_isolated() -> bool:
    return _MARK in os.environ


def isolate() -> None:
    """Starts this program again inside the namespaces, and returns only there."""
    if not is_isolated():
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execvp("unshare", [*_UNSHARE, "sh", "-c", _SET_UP, "sh", *command])
