"""What two paths could reach on this machine if tierd's own work took no time.

Each row does only a path's reads, hashes and copies, in calls of 32 x 2 MiB, with no daemon.
Run it from the checkout's root: python -m benchmarks.floors
"""

import ctypes
import mmap
import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from xxhash import xxh3_64

from tierd.cli.main import tuned_environment
from tierd.cli.measure.harness import HEADER, MIB, Row, interleaved, speed, timed
from tierd.tiers.ram.tier import Arena
from tierd_client._transport.pipeline import SLOT_BYTES

SIZE, CALL, BLOCK, LAYER = 512 * MIB, 64 * MIB, 2 * MIB, 64 << 10
THREADS = SLOTS = 4
ROUNDS = 15


def shared_memory(size: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)


def from_disk(arena: Arena) -> Row:
    window = shared_memory(SIZE)
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        open(os.open(f"{folder}/data", os.O_RDWR | os.O_CREAT | os.O_DIRECT), "rb", 0) as file,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        os.pwrite(file.fileno(), arena.view, 0)
        os.fdatasync(file.fileno())

        def read(start: int, size: int, serve: bool, thread: int) -> None:
            for at in range(start + thread * BLOCK, start + size, THREADS * BLOCK):
                os.preadv(file.fileno(), [block := arena.view[at : at + BLOCK]], at)
                if serve:
                    xxh3_64(block)
                    ctypes.memmove(window.ctypes.data + at, arena.address + at, BLOCK)

        def calls(size: int, serve: bool) -> None:
            for start in range(0, SIZE, size):
                list(threads.map(partial(read, start, size, serve), range(THREADS)))

        served, plain = partial(calls, CALL, True), partial(calls, SIZE, False)
        seconds, base = interleaved(partial(timed, served), partial(timed, plain), rounds=ROUNDS)
    return speed("read, hash and copy", seconds, "O_DIRECT, 4 threads", base, SIZE, None)


def into_layers(arena: Arena) -> Row:
    slots = shared_memory(SLOTS * SLOT_BYTES).reshape(SLOTS, -1, LAYER)
    blocks = np.frombuffer(arena.view, np.uint8).reshape(-1, LAYER)
    layers, per_slot = np.ones_like(blocks), slots.shape[1]
    places = np.random.permutation(len(blocks)).reshape(-1, per_slot)
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        step = 0
        while theirs.recv(1):  # A byte says that a slot is free, or full.
            for at, row in enumerate(slots[step % SLOTS], step % len(places) * per_slot):
                row[:] = blocks[at]
            theirs.send(b"x")
            step += 1
        os._exit(0)

    def two_copies() -> None:
        for call in places.reshape(SIZE // CALL, -1, per_slot):
            ours.send(bytes(SLOTS))
            for step, where in enumerate(call):
                ours.recv(1)
                layers[where] = slots[step % SLOTS]
                if step + SLOTS < len(call):
                    ours.send(b"x")

    def one_copy() -> None:
        layers[places.ravel()] = blocks

    with ours, theirs:
        seconds, base = interleaved(
            *(partial(timed, f) for f in (two_copies, one_copy)), rounds=ROUNDS
        )
    os.waitpid(child, 0)
    return speed("two copies into paged layers", seconds, "one copy", base, SIZE, None)


if __name__ == "__main__":
    if "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.floors"], tuned_environment())
    memory = Arena(SIZE)
    memory.view[:] = np.random.default_rng().bytes(SIZE)
    print(HEADER)
    for measure in (into_layers, from_disk):
        print(measure(memory).line(), flush=True)
