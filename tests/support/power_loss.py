"""A stand-in for a drive's write cache, and for losing power.

As a script, it runs the real `tierd` command and keeps a journal of the tree $STAND_IN_FOLDER/live:
after each call that may change it, the pages and names that differ, and each sync. LMDB writes
from C, so a commit is recorded in the order that LMDB keeps: pages, a sync, the meta page, a sync,
less the syncs that the environment's flags turn off.
"""

import marshal
import os
import shutil
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import lmdb

from tierd.cli.main import main
from tierd.tiers.disk import drive

PAGE, SECTOR = 4096, 512
ROOT = 0  # stands for the tree's inode


def read_journal(path):
    """Events as (the journal's length after it, kind, inode, details)."""
    events = []
    with path.open("rb") as file:
        while file.peek(1):
            kind, inode, *details = marshal.load(file)
            events.append((file.tell(), kind, inode, details))
    return events


def build_image(events, chance, target):
    """What was synced, and a random part of the rest in a random order, some of it torn."""
    synced, cached = defaultdict(list), defaultdict(list)
    for _, kind, inode, details in events:
        if kind == "sync":
            synced[inode] += cached.pop(inode, [])
        else:
            cached[inode].append(details)
    share = chance.choice((0, 0.5, 0.9))
    for inode, changes in cached.items():
        for where, what in chance.sample(changes, len(changes)):
            if chance.random() < share:
                torn = isinstance(what, bytes) and chance.random() < 0.1
                synced[inode].append((where, what[:SECTOR] if torn else what))

    def build(path, inode, is_folder):
        if is_folder:
            path.mkdir()
            for name, entry in dict(synced[inode]).items():
                if entry:
                    build(path / name, *entry)
        else:
            with path.open("wb") as file:
                for offset, data in synced[inode]:
                    os.pwrite(file.fileno(), data, offset)

    shutil.rmtree(target, ignore_errors=True)
    build(target, ROOT, True)


class Recorder:
    def __init__(self, folder):
        self.lock = threading.RLock()
        self._root = folder / "live"
        self._journal = (folder / "journal").open("ab", buffering=0)
        self._known = {}  # by inode, a file's bytes or a folder's entries
        self._fds = []  # so that no inode's number is used again

    def inode(self, file):
        number = os.stat(file).st_ino
        return ROOT if number == self._root.stat().st_ino else number

    def note(self, *event):
        self._journal.write(marshal.dumps(event))

    def changes(self, path=None):
        inode = self.inode(path := path or self._root)
        if inode not in self._known:
            self._fds.append(os.open(path, os.O_RDONLY))
        if path.is_dir():
            new = {each.name: (self.inode(each), each.is_dir()) for each in path.iterdir()}
            old, self._known[inode] = self._known.get(inode, {}), new
            for name in sorted(old | new):
                if old.get(name) != new.get(name):
                    yield "name", inode, name, new.get(name)
            for name in new:
                yield from self.changes(path / name)
        else:
            old, self._known[inode] = self._known.get(inode, b""), (new := path.read_bytes())
            for at in range(0, len(new), PAGE) if old != new else ():
                if old[at : at + PAGE] != new[at : at + PAGE]:
                    yield "write", inode, at, new[at : at + PAGE]

    def change(self, real, *arguments):
        with self.lock:
            result = real(*arguments)
            for event in self.changes():
                self.note(*event)
            return result

    def sync(self, real, fd):
        with self.lock:
            self.change(real, fd)
            self.note("sync", self.inode(fd))


class Environment:
    def __init__(self, recorder, real, path, *arguments, **options):
        self._recorder = recorder
        self._real = recorder.change(partial(real, path, *arguments, **options))
        self._inode = recorder.inode(path)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def open_db(self, name):
        with self._committing():
            return self._real.open_db(name)

    @contextmanager
    def begin(self, write=False):
        committing = self._committing() if write else nullcontext()
        with committing, self._real.begin(write=write) as transaction:
            yield transaction

    @contextmanager
    def _committing(self):
        recorder, flags = self._recorder, self._real.flags()
        with recorder.lock:
            yield
            meta = []
            for event in recorder.changes():
                if event[1] == self._inode and event[2] < 2 * PAGE:
                    meta.append(event)
                else:
                    recorder.note(*event)
            sync = [("sync", self._inode)] * (bool(meta) and flags["sync"])
            for event in sync + meta + sync * flags["metasync"]:
                recorder.note(*event)


if __name__ == "__main__":
    recorder = Recorder(Path(os.environ["STAND_IN_FOLDER"]))
    for name in ("pwritev", "replace"):
        setattr(os, name, partial(recorder.change, getattr(os, name)))
    for name in ("fsync", "fdatasync"):
        setattr(os, name, partial(recorder.sync, getattr(os, name)))
    drive.punch_hole = partial(recorder.change, drive.punch_hole)
    lmdb.open = partial(Environment, recorder, lmdb.open)
    sys.exit(main())
