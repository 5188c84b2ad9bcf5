"""A stand-in for bad hardware: patches system calls, then runs the real `tierd` command.

The file $STAND_IN_FOLDER/fault names the faults of the moment, joined by `+`. A call that hangs
creates the file `hanging` beside it, and goes on once its fault has ended. A drive's fault may go
on with a space and the name of the only folder that has it. If the file `clock` is there at the
start, the wall clock is off by the seconds that it holds.
"""

import ctypes
import errno
import io
import os
import sys
import time
from functools import partial, partialmethod
from pathlib import Path

import lmdb

from tierd.cli.main import main
from tierd.index.fleet.member import Changes
from tierd.index.node import NodeIndex
from tierd.settings import memory
from tierd.tiers.disk import drive
from tierd.tiers.ram.holds import PrefetchHolds

FOLDER = Path(os.environ["STAND_IN_FOLDER"])


def faults(file=None):
    for fault in (FOLDER / "fault").read_text().split("+"):
        name, _, folder = fault.partition(" ")
        if folder and isinstance(file, int):
            file = os.readlink(f"/proc/self/fd/{file}")
        if not folder or (file and Path(file).parent.name == folder):
            yield name


def hang_while(name, file=None):
    if name in faults(file):
        (FOLDER / "hanging").touch()
    while name in faults(file):
        time.sleep(0.005)


def fail_if(name, code, file=None):
    if name in faults(file):
        raise OSError(code, os.strerror(code))


def odd_error_if(name, file=None):
    if name in faults(file):
        raise ValueError("nobody expected this")


def shifted(real, unit):
    return real() + int((FOLDER / "clock").read_text()) * unit


def expire(holds, real):
    odd_error_if("odd_bug")
    return real(holds)


def note(changes, real, *arguments):
    if "unlisted" not in faults():  # The fleet index is far behind.
        real(changes, *arguments)


def scan(index, real, *arguments):
    if "log_scans" in faults():
        print("scanning the index", file=sys.stderr, flush=True)
    return real(index, *arguments)


def delay(fd):
    odd_error_if("odd_disk", fd)
    hang_while("hung", fd)
    if "slow" in faults(fd):
        time.sleep(0.2)


def preadv(real, fd, *arguments):
    delay(fd)
    fail_if("read_error", errno.EIO, fd)
    return real(fd, *arguments)


def pwritev(real, fd, buffers, offset):
    delay(fd)
    fail_if("write_error", errno.EIO, fd)
    fail_if("full", errno.ENOSPC, fd)
    fail_if("read_only", errno.EROFS, fd)
    if "short_write" in faults(fd):
        return real(fd, [buffers[0][:4096]], offset)
    if "torn_write" in faults(fd):  # claims all, and writes one page
        real(fd, [buffers[0][:4096]], offset)
        return len(buffers[0])
    return real(fd, buffers, offset)


def open_file(real, path, flags, *arguments, **options):
    if Path(path).name.startswith("blocks-"):
        hang_while("hung", path)
        fail_if("read_only", errno.EROFS, path)
        if flags & os.O_DIRECT:
            fail_if("plain_file_system", errno.EINVAL, path)
    return real(path, flags, *arguments, **options)


class Environment:
    """LMDB's, but the file whose inode the fault `bad_catalog:INODE` names takes no commit."""

    def __init__(self, real, path, *arguments, **options):
        self.real = real(path, *arguments, **options)
        self.fault = f"bad_catalog:{os.stat(path).st_ino}"

    def __getattr__(self, name):
        return getattr(self.real, name)

    def begin(self, write=False):
        if write and self.fault in faults():
            raise lmdb.Error("mdb_txn_commit: MDB_PROBLEM: Unexpected problem")
        return self.real.begin(write=write)


def on_volume(real, path, *arguments, **options):
    if "/volume" in str(path):
        hang_while("hung_mount")
        odd_error_if("odd_mount")
        if "/incoming/" in str(path):
            hang_while("hung_mount_writes")
            fail_if("full_mount", errno.ENOSPC)
            if "slow_mount_writes" in faults():
                time.sleep(0.02)
    return real(path, *arguments, **options)


def forget_old_keys(blocking, real):
    hang_while("hung_format")
    return real(blocking)


def posix_fallocate(real, *arguments):
    fail_if("plain_file_system", errno.EOPNOTSUPP)
    return real(*arguments)


def punch_hole(real, fd, *arguments):
    hang_while("hung_wipe", fd)
    fail_if("plain_file_system", errno.EOPNOTSUPP, fd)
    fail_if("wipe_error", errno.EIO, fd)
    return real(fd, *arguments)


def memmove(real, *arguments):
    hang_while("hung_copy")
    return real(*arguments)


if __name__ == "__main__":
    os.preadv, os.pwritev = partial(preadv, os.preadv), partial(pwritev, os.pwritev)
    os.open = partial(open_file, os.open)
    for module, name in ((os, "open"), (os, "stat"), (os, "lstat"), (os, "mkdir"), (io, "open")):
        setattr(module, name, partial(on_volume, getattr(module, name)))
    os.posix_fallocate = partial(posix_fallocate, os.posix_fallocate)
    drive.punch_hole = partial(punch_hole, drive.punch_hole)
    drive.Drive.forget_old_keys = partialmethod(forget_old_keys, drive.Drive.forget_old_keys)
    lmdb.open = partial(Environment, lmdb.open)
    ctypes.memmove = partial(memmove, ctypes.memmove)
    PrefetchHolds.expire = partialmethod(expire, PrefetchHolds.expire)
    Changes.note = partialmethod(note, Changes.note)
    NodeIndex.scan = partialmethod(scan, NodeIndex.scan)
    if (FOLDER / "clock").exists():
        time.time = partial(shifted, time.time, 1)
        time.time_ns = partial(shifted, time.time_ns, 10**9)
    if (FOLDER / "proc").exists():
        memory.cgroup_limit = partial(memory.cgroup_limit, FOLDER)
    sys.exit(main())
