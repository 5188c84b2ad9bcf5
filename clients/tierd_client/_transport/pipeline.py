"""Moves a transfer of any length through a few slots, so that its two copies overlap.

While the daemon fills or empties one slot, the client stages another: it copies between that slot
and the caller's memory.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Generic, cast

from tierd.v1 import wire
from tierd_client._transport.calls import Batch, Bytes, CallForEachSlot, RingCall, Slot, SlotCarrier
from tierd_client._transport.resources import need_stack, reports_no_memory
from tierd_client._transport.session import Connection, Session
from tierd_client._transport.threads import cleaner, shielded
from tierd_client._transport.windows import Owner, SlotPool, W, Window
from tierd_client.errors import OutOfResources, Refused, TierdError, Unavailable

MAX_QUEUED_PARTS = 16_384

# A Stage copies blocks [start, stop) between the caller's memory and the start of a slot.
Stage = Callable[[W, int, int], None]

SLOT_BYTES = 4 << 20  # A transfer's slots then stay in the processor's cache between two copies.
_DEPTH = 4  # One transfer uses this many slots at once.
_POOL_BYTES = 128 << 20  # Slots open on demand, so only many threads at once use all of this.


class Pipeline(Generic[W]):
    """Owns a pool of slots, and runs the transfers that share it, each on one thread."""

    def __init__(
        self,
        connection: Connection,
        open_window: Callable[[], W],
        slot_bytes: int,
        slots: int,
        overlap_puts: bool = False,
        depth: int | None = None,
    ) -> None:
        """A transfer uses at most `depth` of the slots at once, or all of them.

        `overlap_puts` lets a chain's calls arrive in any order, where each slot needs its own.
        """
        self._depth = depth or slots
        self.slots = SlotPool(open_window, slots, self._depth, connection.options.timeout)
        self._connection = connection
        self._pid = connection.pid
        self._slot_bytes = slot_bytes
        self._overlap_puts = overlap_puts
        # The two pools are separate, so that a load never queues behind a backlog of stores.
        self._loaders = ThreadPoolExecutor(slots, "tierd-load")
        self._storers = ThreadPoolExecutor(slots, "tierd-store")
        self._lock = threading.Lock()
        self._queued = 0

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, whose threads are gone and windows shared."""
        return self._pid != self._connection.pid

    def store(self, batch: Batch, gather: Stage[W]) -> Future[int]:
        """Starts a put on another thread. The future has the number of blocks stored."""
        return self._start(self._storers, batch, gather, storing=True)

    def load(self, batch: Batch, scatter: Stage[W]) -> Future[int]:
        """Starts a get. It scatters only the leading run, and nothing after its future ends."""
        return self._start(self._loaders, batch, scatter, storing=False)

    @reports_no_memory
    def run(self, batch: Batch, stage: Stage[W], storing: bool) -> int:
        """Runs a transfer on this thread. No other calls `stage`, so an exception stops it."""
        if not batch.keys:
            return 0
        try:
            with (owner := threading.Lock()):
                session, step = self._connection.session(grace=False), self._step(batch)
                transfer = _RunningTransfer(self, session, owner, batch, stage, storing)
                return transfer.run(step, self._depth)
        except BaseException:
            shielded(self.slots.reclaim)
            raise

    def open_carrier(self, session: Session, batch: Batch, storing: bool) -> SlotCarrier:
        step = self._step(batch)
        if len(batch.keys) > step and (connection := session.take_connection()):
            return RingCall(session, connection, batch, storing, step)
        return CallForEachSlot(session, batch, storing, self._overlap_puts or not storing)

    def close(self) -> None:
        if not self.inherited:
            self.slots.close()
            self._loaders.shutdown(wait=False)
            self._storers.shutdown(wait=False)

    def _step(self, batch: Batch) -> int:
        return min(wire.MAX_KEYS, self._slot_bytes // batch.namespace.block_bytes)

    @reports_no_memory
    def _start(
        self, threads: ThreadPoolExecutor, batch: Batch, stage: Stage[W], storing: bool
    ) -> Future[int]:
        if self.inherited:
            raise Unavailable("this cache was made before a fork: make another in the child")
        need_stack()  # The pool may start a thread.
        parts = -(-len(batch.keys) // self._step(batch))
        with self._lock:
            if self._queued > MAX_QUEUED_PARTS:
                raise Refused("too many transfers are queued in the client", reason="over_limit")
            self._queued += parts
        future: Future[int] = Future()
        future.set_running_or_notify_cancel()  # A running future cannot be cancelled.

        def work() -> None:
            try:
                try:
                    count = self.run(batch, stage, storing)
                finally:
                    with self._lock:
                        self._queued -= parts
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(count)

        unclaimed = [work]  # A failed `submit` leaves its job in the pool's queue.
        try:
            threads.submit(_claim, unclaimed) if parts else work()
        except RuntimeError as error:
            # The pool is closed, the interpreter is exiting, or there are no threads left.
            if not str(error).startswith(("cannot schedule", "can't")):
                raise
            shielded(partial(_claim, unclaimed))
        return future


def _claim(unclaimed: list[Callable[[], None]]) -> None:
    try:
        work = unclaimed.pop()
    except IndexError:
        return
    work()


class _RunningTransfer(Generic[W]):
    """One put or get. It keeps the daemon supplied with slots, and stages each in order.

    It opens its carrier only after it has staged the first slot, so that a store is gathered even
    if the daemon hangs. `_failure` is the error of a slot that never reached the daemon.
    """

    def __init__(
        self,
        pipeline: Pipeline[W],
        session: Session,
        owner: Owner,
        batch: Batch,
        stage: Stage[W],
        storing: bool,
    ) -> None:
        self._open_carrier = partial(pipeline.open_carrier, session, batch, storing)
        self._slots = pipeline.slots
        self._session, self._owner = session, owner
        self._batch, self._stage, self._storing = batch, stage, storing
        self._carrier: SlotCarrier | None = None
        self._taken: deque[Slot] = deque()
        self._failure: TierdError | None = None
        self._done = 0

    def run(self, step: int, depth: int) -> int:
        try:
            try:
                self._move(step, depth)
            except TierdError:
                with suppress(TierdError):
                    self._finish()
                raise
            self._finish()
        except TierdError as error:
            if not self._storing:
                error.count = self._done
            raise
        except BaseException:
            if self._carrier:
                self._carrier.abandon()
            raise
        if self._failure:
            self._failure.count = self._done
            raise self._failure
        return self._done

    def _move(self, step: int, depth: int) -> None:
        total, offered = len(self._batch.keys), 0
        while True:
            while offered < total and len(self._taken) < depth and not self._failure:
                if not self._offer(offered, stop := min(offered + step, total)):
                    break
                offered = stop
            if not self._taken:
                return
            assert self._carrier
            window, start, stop = self._taken[0]
            reached = self._carrier.answer()
            if reached > start and not self._storing:
                self._scatter(cast(W, window), start, reached)
            self._done = reached
            if reached < stop:
                self._failure = None  # The run ends at a miss before that slot.
                return
            self._slots.give_back(cast(W, self._taken.popleft().window))

    def _offer(self, start: int, stop: int) -> bool:
        """Offers a slot. It waits for one only if it has none, so transfers cannot deadlock."""
        window = None
        try:
            if not (window := self._slots.take(self._owner, wait=not self._taken)):
                return False
            if self._session.attach_socket:
                window.attach(self._session)  # It comes first: attaching writes to a GPU window.
            if self._storing:
                self._stage(window, start, stop)
            self._carrier = self._carrier or self._open_carrier()
        except TierdError as error:  # The slots that were offered before still count.
            if window and error.reason == "over_limit":  # The client has too many windows.
                window.revoke()
            if not (self._taken and error.reason in ("over_limit", OutOfResources.reason)):
                self._failure = error
            if window:
                self._slots.give_back(window)
            return False
        self._taken.append(slot := Slot(window, start, stop))
        self._carrier.offer(slot)
        return True

    def _scatter(self, window: W, start: int, stop: int) -> None:
        try:
            self._stage(window, start, stop)
        except TierdError as error:
            self._done = start + error.count
            raise

    def _finish(self) -> None:
        try:
            if self._carrier:
                self._carrier.finish()
        except TierdError:
            self._give_all_back()
            raise
        self._give_all_back()

    def _give_all_back(self) -> None:
        while self._taken:
            self._slots.give_back(cast(W, self._taken.popleft().window))


def host_pipeline(
    connection: Connection, block_bytes: int, window_bytes: int | None = None
) -> Pipeline[Window]:
    """Returns a pipeline in shared memory for an adapter, with blocks of up to `block_bytes`."""
    size = (window_bytes or _POOL_BYTES) // _DEPTH
    if connection.options.socket_path and not connection.options.grpc_only:
        size = min(size, SLOT_BYTES)  # Over gRPC each slot is a call, so large ones are faster.
    size = max(size, block_bytes)
    return Pipeline(connection, partial(Window, size), size, _DEPTH)


class Staging:
    """Owns a client's windows: those that the caller opened, and the slots that stage other
    buffers.

    The client and each of its `Blocks` refer to it. When the last of them is gone, the connection
    closes.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._lent: list[weakref.ref[Window]] = []
        self._pipelines: dict[int, Pipeline[Window]] = {}
        cleaner.when_dropped(self, partial(_close, connection, self._pipelines))

    def lend(self, size: int) -> Window:
        handed = (window := Window(size)).hand_out()
        with self._lock:
            self._lent = [*(each for each in self._lent if each()), weakref.ref(window)]
        return handed

    def find(self, buffer: Bytes) -> tuple[Window, int] | None:
        """Returns the caller's window that `buffer` lies in, and its offset there."""
        address, size = buffer.ctypes.data, len(buffer)
        for reference in self._lent:
            window = reference()
            if window and window.usable and 0 <= address - window.address <= window.size - size:
                return window, address - window.address
        return None

    def pipeline(self, block_bytes: int) -> Pipeline[Window]:
        least = SLOT_BYTES * (2 if self._connection.options.grpc_only else 1)
        size = max(least, 1 << (block_bytes - 1).bit_length())
        pipeline = self._pipelines.get(size)
        if pipeline is None or pipeline.inherited:
            with self._lock:
                if self._pipelines.get(size) is pipeline:
                    depth = _DEPTH if size <= 2 * SLOT_BYTES else 2
                    slots = max(depth, _POOL_BYTES // max(size, 4 << 20))
                    self._pipelines[size] = Pipeline(
                        self._connection, partial(Window, size), size, slots, depth=depth
                    )
        return self._pipelines[size]

    def close(self) -> None:
        for reference in self._lent:
            if window := reference():
                window.close()
        _close(self._connection, self._pipelines)


def _close(connection: Connection, pipelines: dict[int, Pipeline[Window]]) -> None:
    for pipeline in list(pipelines.values()):
        pipeline.close()
    connection.close()
