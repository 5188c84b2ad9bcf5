"""One client process: random calls until it is told to stop, with every byte checked."""

import ctypes
import faulthandler
import os
import random
import signal
import threading
import time
import traceback
from contextlib import suppress
from functools import partial

import grpc
import numpy as np

from tests.soak.board import (
    CALL_BYTES,
    LARGE,
    PATHS,
    PURGED,
    SMALL_SLOT_SEAT,
    STEADY,
    TIERS,
    content,
    open_board,
)
from tests.support.data import chain
from tierd.v1.block_store_pb2 import LookupRequest
from tierd.v1.rpcs import LOOKUP
from tierd_client import Client, TierdError, Unavailable
from tierd_client._transport import pipeline

TIMEOUT = 0.5
_EXPECTED = {
    *("unavailable", "timeout", "revoked", "not_attached", "purged"),
    *("no_room", "disk_behind", "over_limit", "tier_failed"),
}
_UNTOUCHED = 0xEE
_M_ARENA_MAX = -8  # from malloc.h
_CHAIN_SECONDS = 2  # new chains keep coming, so a table that forgets nothing would grow


class Interrupt(KeyboardInterrupt):
    """What the timer's signal handler raises."""


def _interrupt(_, frame):
    """Only inside the client, and not in a finalizer, where Python would print and ignore it."""
    names = [
        (each.f_code.co_name, each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)
    ]
    if any("tierd_client" in file for _, file in names) and not any(
        name == "__del__" or "weakref" in file for name, file in names
    ):
        raise Interrupt


def run(folder, seat, address, seed, watched):
    if watched:  # Otherwise a new thread may get an arena of its own, which keeps what it frees.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    board, stop = open_board(folder), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # so that a client that hangs can say where
    signal.signal(signal.SIGALRM, _interrupt)
    if seat == SMALL_SLOT_SEAT:
        pipeline.SLOT_BYTES = 64 << 10
    try:
        with (
            Client(address, f"pod-{os.getpid()}", "a", timeout=TIMEOUT) as a,
            Client(address, f"pod-{os.getpid()}", "b", timeout=TIMEOUT) as b,
        ):
            engine = Engine({"a": a, "b": b}, board, seat, random.Random(seed))
            if watched:
                engine.warm_up()
            while not stop.is_set():
                engine.step()
    except BaseException:
        board[seat]["failed"] = 1  # in case a kill comes before the exit does
        raise


class Engine:
    def __init__(self, clients, board, seat, rng):
        self._clients, self._board, self._mine, self._rng = clients, board, board[seat], rng
        self._path = PATHS[seat]
        self._windows = {}
        self._memory = np.empty(CALL_BYTES, np.uint8)
        self._stored = None  # the doomed chain, once its put has been answered
        self._weights = {
            self._request: 40,
            self._check_purged: 10,
            self._read_doomed: 4,
            self._put: 4,
            self._promote: 5,
            self._demote: 2,
            self._pin: 3,
            self._report: 3,
            self._purge: 1.5,
        }

    def warm_up(self):
        """Makes the largest calls first. The memory that malloc keeps from them is no leak."""
        keys = chain("largest", LARGE.longest)
        for call in (self._store, self._get) * 3:
            self._run(partial(call, LARGE, keys))

    def step(self):
        (action,) = self._rng.choices(list(self._weights), list(self._weights.values()))
        self._run(self._rest if self._mine["rest_wanted"] else action)

    def _run(self, action):
        try:
            action()
        except Interrupt:
            self._mine["interrupts"] += 1
        except TierdError as error:
            if error.reason not in _EXPECTED:
                raise
            if isinstance(error, Unavailable):
                time.sleep(0.05)
        self._mine["calls"] += 1

    def _rest(self):
        """Opens all that opens on demand, then makes no call while the soak counts descriptors.

        Slots come and go with interrupts, and an attached client first connects to gRPC after a
        timeout. Counted at random moments, either would look like a leak.
        """
        number = int(self._mine["rest_wanted"])
        for space in (*STEADY, *PURGED, LARGE):
            blocks, count = self._blocks(space), space.longest
            blocks.get(chain("absent", count), self._rows(space, count))
            with suppress(grpc.RpcError):  # A refusal needs a connection too.
                blocks.connection.session()._channel.method(LOOKUP)(LookupRequest(), TIMEOUT)
        self._mine["resting"] = number
        while number and self._mine["rest_wanted"] == number:
            time.sleep(0.002)

    def _request(self):
        """What an engine does with a prompt."""
        space, keys = self._pick()
        found = self._blocks(space).lookup(keys, request_id=str(self._rng.getrandbits(64)))
        count = self._get(space, keys)
        for tier in TIERS:
            self._mine[tier] += found.tiers[:count].count(tier)
        if count < len(keys):
            self._store(space, keys[count:], keys[count - 1] if count else None)

    def _put(self):
        space, keys = self._pick()
        self._store(space, self._rng.choices(keys, k=len(keys)))  # out of order, with repeats

    def _promote(self):
        space, keys = self._pick()
        self._blocks(space).promote(keys, wait=self._rng.random() < 0.5)

    def _demote(self):
        space, keys = self._pick()
        self._blocks(space).demote(keys, wait=self._rng.random() < 0.3)

    def _pin(self):
        space, keys = self._pick()
        self._blocks(space).pin(keys, ttl=self._rng.uniform(0.1, 2))
        if self._rng.random() < 0.5:
            self._blocks(space).unpin(keys)

    def _report(self):
        space, keys = self._pick()
        if self._path != "inline":
            self._blocks(space).report(self._rng.choice(["holds", "uses", "cleared"]), keys)

    def _purge(self):
        """Stores a chain that nobody else puts. Next time, purges it: it must never come back."""
        if not self._stored:
            self._mine["doomed"] = number = self._rng.getrandbits(62)
            self._store(*_doomed(number))
            self._stored = number
            return
        space, _ = _doomed(self._stored)
        if space.tenant == "b" and self._rng.random() < 0.5:
            self._clients["b"].purge_tenant()
        else:
            self._blocks(space).purge()
        self._mine["purged"][self._mine["purges"] % len(self._mine["purged"])] = self._stored
        self._mine["purges"] += 1
        self._stored = None

    def _read_doomed(self):
        """So that purges meet reads and writes in flight."""
        space, keys = _doomed(int(self._rng.choice(self._board["doomed"])))
        self._get(space, keys)
        self._blocks(space).demote(keys, wait=False)

    def _check_purged(self):
        seat = self._board[self._rng.randrange(len(PATHS))]
        age = self._rng.choice([0, self._rng.randrange(len(seat["purged"]))])
        at = (seat["purges"] - 1 - age % max(1, seat["purges"])) % len(seat["purged"])
        if number := int(seat["purged"][at]):
            space, keys = _doomed(number)
            tiers = self._blocks(space).lookup(keys).tiers
            assert not any(tiers), f"a purged block of {space} is listed: {tiers}"
            served = self._get(space, self._rng.sample(keys, 1))
            assert not served, f"a purged block of {space} was served"
            self._mine["purge_checks"] += 1

    def _pick(self):
        space = LARGE if self._rng.random() < 0.02 else self._rng.choice(STEADY + PURGED)
        age = int(self._rng.expovariate(1 if space is LARGE else 1 / 12))
        name = int(time.monotonic() / _CHAIN_SECONDS) - age
        return space, chain(name, self._rng.randint(1, space.longest))

    def _blocks(self, space):
        return self._clients[space.tenant].namespace(space.name, space.block_bytes)

    def _rows(self, space, count):
        memory = self._memory
        if self._path == "window":
            window = self._windows.get(space.tenant)
            if not window or window.revoked:
                if window:
                    window.close()
                self._windows.pop(space.tenant, None)
                window = self._clients[space.tenant].window(CALL_BYTES)
            self._windows[space.tenant] = window
            memory = np.frombuffer(window.buffer, np.uint8)
        return memory[: count * space.block_bytes].reshape(count, -1)

    def _store(self, space, keys, parent=None):
        rows = self._rows(space, len(keys))
        for row, key in zip(rows, keys):
            row[:] = content(space, key)
        try:
            self._maybe_interrupted(self._blocks(space).put, keys, rows, parent)
        finally:
            rows.fill(0)  # a daemon that wakes up late must not store this

    def _get(self, space, keys):
        rows = self._rows(space, len(keys))
        rows.fill(_UNTOUCHED)
        try:
            count = self._maybe_interrupted(self._blocks(space).get, keys, rows)
        except Interrupt:
            rows.fill(_UNTOUCHED)
            time.sleep(0.02)
            revoked = self._path == "window" and self._windows[space.tenant].revoked
            assert revoked or (rows == _UNTOUCHED).all(), f"a get wrote after it raised, in {space}"
            raise
        except TierdError as error:
            self._check(space, keys[: error.count], rows)
            raise
        self._check(space, keys[:count], rows)
        assert (rows[count:] == _UNTOUCHED).all(), f"wrong bytes past the hit, in {space}"
        self._mine["hits"] += bool(count)
        return count

    def _maybe_interrupted(self, call, *arguments):
        """A tenth of the calls get a signal, and a third of those get one after another."""
        if self._rng.random() < 0.1:
            again = self._rng.choice([0, 0, 0.0003])
            signal.setitimer(signal.ITIMER_REAL, 10 ** self._rng.uniform(-5, -2), again)
        try:
            return call(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _check(self, space, keys, rows):
        for row, key in zip(rows, keys):
            assert np.array_equal(row, content(space, key)), f"wrong bytes: {space} {key.hex()}"
        self._mine["blocks"] += len(keys)
        self._mine["bytes"] += len(keys) * space.block_bytes


def _doomed(number):
    return PURGED[number % len(PURGED)], chain(f"doomed {number}", 6)
