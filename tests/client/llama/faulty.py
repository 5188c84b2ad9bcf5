"""A stand-in for `tierd` that injects one fault: python faulty.py FAULT llama ARGUMENTS..."""

import os
import sys
import time

from tierd.cli.main import main
from tierd_client.llama import process, run, state, storage, weights


def other_version():
    """The server's files then have a version that tierd does not know."""
    state.VERSION = 7


def refused_restores():
    """The server finds a wrong type in each file, after it has restored a part."""
    load = storage.Storage.load

    def spoilt(self, chain, length, slot, path, *others):
        length = load(self, chain, length, slot, path, *others)
        data, layout = bytearray(path.read_bytes()), self._layout
        if layout.recurrent_bytes:
            data[len(data) - layout.recurrent_bytes + 20] ^= 1
        else:
            data[data.rindex(layout.paged[0].arrays[-1].header)] ^= 1
        path.write_bytes(data)
        return length

    storage.Storage.load = spoilt


def slow_restores():
    """A restore is expected to take three seconds for a thousand tokens."""
    storage._RESTORE_BYTES_PER_SECOND = 3e5


def full_scratch():
    """While the working folder has a file named full, no scratch file can be written."""
    new_file = process.Scratch.new_file

    def on_full_device(self):
        path = new_file(self)
        if os.path.exists("full"):
            path.symlink_to("/dev/full")
        return path

    process.Scratch.new_file = on_full_device


def bug():
    storage.Storage.load = None


def slow_hash():
    """Hashing lasts for as long as the working folder has a file named slow."""
    digest, run._HASH_SECONDS = weights._digest, 0.1

    def slowly(path):
        while os.path.exists("slow"):
            time.sleep(0.01)
        return digest(path)

    weights._digest = slowly


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    sys.exit(main())
