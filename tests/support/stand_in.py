"""A stand-in for bad hardware: patches system calls, then runs the real `tierd` command.

The file $STAND_IN_FOLDER/fault names the fault of the moment. A call that hangs creates the file
`hanging` beside it, and goes on once the fault has changed.
"""

import ctypes
import errno
import io
import os
import sys
import time
from functools import partial
from pathlib import Path

from tierd.cli.main import main
from tierd.settings import memory

FOLDER = Path(os.environ["STAND_IN_FOLDER"])


def fault():
    return (FOLDER / "fault").read_text()


def hang_while(name):
    if fault() == name:
        (FOLDER / "hanging").touch()
    while fault() == name:
        time.sleep(0.005)


def fail_if(name, code):
    if fault() == name:
        raise OSError(code, os.strerror(code))


def delay():
    hang_while("hung")
    if fault() == "slow":
        time.sleep(0.2)


def preadv(real, *arguments):
    delay()
    fail_if("read_error", errno.EIO)
    return real(*arguments)


def pwritev(real, fd, buffers, offset):
    delay()
    fail_if("write_error", errno.EIO)
    fail_if("full", errno.ENOSPC)
    fail_if("read_only", errno.EROFS)
    if fault() == "short_write":
        return real(fd, [buffers[0][:4096]], offset)
    if fault() == "torn_write":  # claims all, and writes one page
        real(fd, [buffers[0][:4096]], offset)
        return len(buffers[0])
    return real(fd, buffers, offset)


def open_file(real, path, flags, *arguments, **options):
    if Path(path).name.startswith("blocks-"):
        hang_while("hung")
        fail_if("read_only", errno.EROFS)
        if flags & os.O_DIRECT:
            fail_if("plain_file_system", errno.EINVAL)
    return real(path, flags, *arguments, **options)


def on_volume(real, path, *arguments, **options):
    if "/volume" in str(path):
        hang_while("hung_mount")
        if "/incoming/" in str(path):
            hang_while("hung_mount_writes")
            fail_if("full_mount", errno.ENOSPC)
    return real(path, *arguments, **options)


def posix_fallocate(real, *arguments):
    fail_if("plain_file_system", errno.EOPNOTSUPP)
    return real(*arguments)


def memmove(real, *arguments):
    hang_while("hung_copy")
    return real(*arguments)


if __name__ == "__main__":
    os.preadv, os.pwritev = partial(preadv, os.preadv), partial(pwritev, os.pwritev)
    os.open = partial(open_file, os.open)
    for module, name in ((os, "open"), (os, "stat"), (os, "lstat"), (os, "mkdir"), (io, "open")):
        setattr(module, name, partial(on_volume, getattr(module, name)))
    os.posix_fallocate = partial(posix_fallocate, os.posix_fallocate)
    ctypes.memmove = partial(memmove, ctypes.memmove)
    if (FOLDER / "proc").exists():
        memory.cgroup_limit = partial(memory.cgroup_limit, FOLDER)
    sys.exit(main())
