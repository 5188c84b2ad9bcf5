"""Moves a call of any length through a few slots at once, so that staging and RPCs overlap."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic

from tierd.v1 import wire
from tierd_client.batch import Batch
from tierd_client.connection import Connection
from tierd_client.errors import Refused, TierdError, Unavailable
from tierd_client.slots import Slots, W

MAX_QUEUED_PARTS = 16_384

# Copies blocks [start, stop) of a call between the caller's memory and the start of a slot.
Stage = Callable[[W, int, int], None]


class _Transfer:
    """The parts of one call. They run at once, and are counted in order."""

    def __init__(self, batch: Batch, step: int) -> None:
        self.batch = batch
        self.parts = [
            (at, min(at + step, len(batch.keys))) for at in range(0, len(batch.keys), step)
        ]
        self.future: Future[int] = Future()
        self.future.set_running_or_notify_cancel()  # so that it cannot be cancelled
        self.end = len(batch.keys)  # no block from here on will be done
        self._error: BaseException | None = None
        self._has_slot = [threading.Event() for _ in self.parts]  # or needs none
        self._answered = [threading.Event() for _ in self.parts]
        self._left = len(self.parts)
        self._lock = threading.Lock()
        if not self.parts:
            self.future.set_result(0)

    @contextmanager
    def slot(self, part: int, slots: Slots[W]) -> Iterator[W]:
        """In order: a part keeps its slot while it waits for earlier ones, which need theirs."""
        if part:
            self._has_slot[part - 1].wait()
        with slots.borrow() as window:
            self._has_slot[part].set()
            yield window

    def wait_for_turn(self, part: int) -> bool:
        """Waits until the daemon has answered every earlier part. False if one fell short."""
        for answered in self._answered[max(0, part - 8) : part]:  # more than ever run at once
            answered.wait()
        return self.end > self.parts[part][0]

    def answered(self, part: int, count: int, error: BaseException | None = None) -> None:
        start, stop = self.parts[part]
        with self._lock:
            if start + count < min(stop, self.end):
                self.end, self._error = start + count, error
        self._has_slot[part].set()
        self._answered[part].set()

    def part_ended(self) -> None:
        with self._lock:
            self._left -= 1
            if self._left:
                return
        if isinstance(self._error, TierdError):
            self._error.count = self.end
        if self._error:
            self.future.set_exception(self._error)
        else:
            self.future.set_result(self.end)


class Pipeline(Generic[W]):
    def __init__(
        self,
        connection: Connection,
        open_window: Callable[[], W],
        slot_bytes: int,
        slots: int,
        overlap_puts: bool = False,
    ) -> None:
        """Without `overlap_puts` one put runs at a time, so a chain arrives strictly head first."""
        self.slots = Slots(open_window, slots, connection.options.timeout)
        self._connection = connection
        self._pid = connection.pid
        self._slot_bytes = slot_bytes
        self._overlap_puts = overlap_puts
        # Apart, so that a load never queues behind a backlog of stores.
        self._loaders = ThreadPoolExecutor(slots, "tierd-load")
        self._storers = ThreadPoolExecutor(slots, "tierd-store")
        self._lock = threading.Lock()
        self._queued = 0

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, whose threads are gone and windows shared."""
        return self._pid != self._connection.pid

    def store(self, batch: Batch, gather: Stage[W], here: bool = False) -> Future[int]:
        """With `here`, a call that fits one slot runs on the caller's thread."""
        return self._start(self._storers, self._store_part, batch, gather, here)

    def load(self, batch: Batch, scatter: Stage[W], here: bool = False) -> Future[int]:
        """Only the leading run is scattered. The future ends when nothing more will be."""
        return self._start(self._loaders, self._load_part, batch, scatter, here)

    def close(self) -> None:
        if not self.inherited:
            self.slots.close()
            self._loaders.shutdown(wait=False)
            self._storers.shutdown(wait=False)

    def _start(
        self,
        threads: ThreadPoolExecutor,
        work: Callable[[_Transfer, int, Stage[W]], None],
        batch: Batch,
        stage: Stage[W],
        here: bool,
    ) -> Future[int]:
        if self.inherited:
            raise Unavailable("this cache was made before a fork: make another in the child")
        transfer = _Transfer(
            batch, min(wire.MAX_KEYS, self._slot_bytes // batch.namespace.block_bytes)
        )
        here = here and len(transfer.parts) == 1
        with self._lock:
            if self._queued > MAX_QUEUED_PARTS:
                raise Refused("too many transfers are queued in the client", reason="over_limit")
            self._queued += len(transfer.parts)
        for part in range(len(transfer.parts)):
            try:
                if not here:
                    threads.submit(self._run, work, transfer, part, stage)
                    continue
            except RuntimeError:  # closed, or the interpreter is exiting
                pass
            self._run(work, transfer, part, stage)
        return transfer.future

    def _run(
        self,
        work: Callable[[_Transfer, int, Stage[W]], None],
        transfer: _Transfer,
        part: int,
        stage: Stage[W],
    ) -> None:
        try:
            if transfer.end > transfer.parts[part][0]:
                work(transfer, part, stage)
            else:
                transfer.answered(part, 0)
        except BaseException as error:
            transfer.answered(part, error.count if isinstance(error, TierdError) else 0, error)
        finally:
            with self._lock:
                self._queued -= 1
            transfer.part_ended()

    def _store_part(self, transfer: _Transfer, part: int, gather: Stage[W]) -> None:
        session, count = self._connection.session(grace=False), 0
        with transfer.slot(part, self.slots) as window:
            if session.lifeline:
                window.attach(session)  # first, since attaching a GPU window writes to it
            gather(window, *transfer.parts[part])
            if self._overlap_puts or transfer.wait_for_turn(part):
                count = transfer.batch.part(*transfer.parts[part]).put(session, window)
        transfer.answered(part, count)

    def _load_part(self, transfer: _Transfer, part: int, scatter: Stage[W]) -> None:
        session, (start, stop) = self._connection.session(grace=False), transfer.parts[part]
        with transfer.slot(part, self.slots) as window:
            count = transfer.batch.part(start, stop).get(session, window)
            transfer.answered(part, count)
            if count and transfer.wait_for_turn(part):
                scatter(window, start, start + count)
