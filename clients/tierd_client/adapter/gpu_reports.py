"""Tells the daemon which blocks an engine holds on the `gpu` tier, off the engine's thread."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from tierd.v1 import wire
from tierd_client._transport.session import Session
from tierd_client._transport.threads import BackgroundThread, cleaner, weak_twin
from tierd_client.blocks import Blocks
from tierd_client.errors import Refused, TierdError

_RETRY_SECONDS = 0.5
_MAX_USES = 1024  # Uses are only hints, so the oldest are dropped when this many wait.

Keys = dict[bytes, None]  # This is an ordered set, so that the heads of chains are sent first.


class GpuReporter:
    """Reports one namespace's blocks as the engine caches, uses and drops them.

    It keeps the latest state and not a log, so its memory is bounded while the daemon is away, and
    a restarted daemon gets the whole state. `_synced_session` knows all of `_held` but the
    `_unsent` changes. `_waiting` has the held keys that the daemon has yet to accept. A reporter
    that is dropped closes itself.
    """

    def __init__(self, blocks: Blocks, also: Sequence[Blocks] = ()) -> None:
        self._blocks, self._also = blocks, also
        self._state, self._sending = threading.Lock(), threading.Lock()
        self._held: Keys = {}
        self._unsent: Keys = {}
        self._waiting: Keys = {}
        self._full_until = 0.0
        self._uses: deque[Sequence[bytes]] = deque(maxlen=_MAX_USES)
        self._synced_session: Session | None = None
        self._wake = threading.Event()
        self._closed = False
        self._thread = BackgroundThread("tierd-report")
        cleaner.when_dropped(self, weak_twin(self, GpuReporter).close)
        self._start()

    def holds(self, keys: Sequence[bytes]) -> None:
        with self._state:
            self._held.update(dict.fromkeys(keys))
            self._changed(keys)
        self._start()

    def dropped(self, keys: Sequence[bytes]) -> None:
        with self._state:
            _remove(self._held, keys)
            self._changed(keys)
        self._start()

    def uses(self, chain: Sequence[bytes]) -> None:
        self._uses.append(chain)
        self._wake.set()
        self._start()

    def flush(self) -> None:
        """Sends what is waiting, on this thread."""
        with self._sending:
            try:
                if self._blocks.connection.options.socket_path:  # TCP clients cannot report.
                    self._send()
            except (TierdError, MemoryError):  # The engine's own lookups log the cause.
                self._synced_session = None

    def close(self) -> None:
        self._closed = True
        self.dropped(list(self._held))

    def _start(self) -> None:
        if not self._closed:
            self._thread.start(weak_twin(self, GpuReporter)._run)

    def _changed(self, keys: Sequence[bytes]) -> None:
        if self._synced_session:
            self._unsent.update(dict.fromkeys(keys))
        self._wake.set()

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(_RETRY_SECONDS)
            self._wake.clear()
            if self._held or self._synced_session:
                self.flush()
        if self._synced_session:
            self.flush()

    def _send(self) -> None:
        session = self._blocks.connection.session(grace=False)
        with self._state:
            afresh = self._synced_session is not session
            held = [key for key in self._unsent if key in self._held]
            dropped = self._unsent.keys() - held
            if afresh:
                held, dropped = list(self._held), set()
            self._synced_session, self._unsent = session, {}
        if afresh:
            self._waiting, self._full_until = {}, 0.0
            self._blocks.report("cleared", also=self._also)
        if dropped:
            self._blocks.report("dropped", dropped, also=self._also)
        _remove(self._waiting, dropped)
        self._waiting.update(dict.fromkeys(held))
        self._send_waiting()
        while self._uses:
            self._blocks.report("uses", self._uses.popleft(), also=self._also)

    def _send_waiting(self) -> None:
        """Sends the held keys. At the daemon's limit it sends what fits, and the rest later."""
        step = wire.MAX_KEYS
        while self._waiting and time.monotonic() >= self._full_until:
            keys = list(islice(self._waiting, step))
            try:
                self._blocks.report("holds", keys, also=self._also)
            except Refused as refusal:
                if refusal.reason != "over_limit":
                    raise
                if not (step := len(keys) // 2):
                    self._full_until = time.monotonic() + _RETRY_SECONDS
            else:
                _remove(self._waiting, keys)


def _remove(table: Keys, keys: Iterable[bytes]) -> None:
    for key in keys:
        table.pop(key, None)
