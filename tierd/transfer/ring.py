"""Passes one call's blocks through a few of the client's slots, off the event loop.

A slot is a small part of a window, which the client offers with a frame on the call's connection.
The event loop adds pieces, which say where runs of blocks lie in the arena. Each overlap of a piece
and a slot is copied as one step. One copy thread at a time serves a ring: it reads the connection,
does the steps in order, tells the client of each finished slot, and tells the event loop of each
finished piece.

A client cannot tie up that thread: a ring with nothing to do gives it back, and sends never block.
Slots are named only in frames, so there is no counter in shared memory that a client could corrupt.
"""

import asyncio
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tierd.core.errors import Invalid, NotAttached, Refusal
from tierd.runtime.workers import TENANT, Workers, settle
from tierd.transfer.windows import PIECES_IN_RAM, Copied, Copy, Move, Window
from tierd.v1 import calls_pb2 as pb
from tierd.v1 import wire
from tierd.v1.frames import Frames, FrameTooLong, frame

# A call is paused when its client has offered no slot for this long, or has taken ten times as
# long over one piece. That frees the call's RAM for others.
MAX_IDLE_SECONDS = 0.5
# Each piece costs the event loop about half a millisecond, so it should last far longer.
_PIECE_SECONDS = 0.025
_FIRST_PIECE_BYTES, _MAX_PIECE_BYTES = 256 << 20, 1 << 30
# A thread that no other job needs waits this long for the next slot. Waking it again costs more.
_LINGER_MS = 1

# Finds a client's window by its id, and checks that it has this offset and size.
FindWindow = Callable[[str, int, int], Window]


class _Slot(NamedTuple):
    """A place in a window that the client has offered for the call's next blocks."""

    window: Window
    shift: int  # Add this to a byte's offset in the call to get its offset in the window.
    stop: int  # Every start and stop in this file counts blocks from the start of the call.


class _Piece(NamedTuple):
    """A run of the call's blocks that the store has found or made room for in the arena."""

    stop: int
    copy: Copy
    moves: deque[Move]  # A step removes the moves that it takes.
    copied: asyncio.Future[Copied]


class _Step(NamedTuple):
    """A running copy of the blocks that one piece and one slot have in common."""

    stop: int
    ends_slot: bool
    finish: Callable[[], Exception | None]


class Rings:
    """Runs one thread for all rings, which wakes an idle ring when its client sends a frame."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers  # A ring runs on these threads until it has seen a window.
        self._epoll = select.epoll()
        self._wakers: dict[int, Callable[[], None]] = {}
        threading.Thread(target=self._listen, name="rings", daemon=True).start()

    def wake_when_readable(self, fd: int, wake: Callable[[], None]) -> None:
        """Calls `wake` once, on the listening thread, when `fd` can be read."""
        watch = self._epoll.modify if fd in self._wakers else self._epoll.register
        self._wakers[fd] = wake
        watch(fd, select.EPOLLIN | select.EPOLLONESHOT)

    def forget(self, fd: int) -> None:
        if self._wakers.pop(fd, None):
            self._epoll.unregister(fd)

    def _listen(self) -> None:
        while True:
            for fd, _ in self._epoll.poll(maxevents=64):
                if wake := self._wakers.get(fd):
                    wake()


class Ring:
    """The endpoint of a call whose blocks pass through slots.

    It owns the call's connection until `close`.
    """

    def __init__(
        self,
        rings: Rings,
        connection: socket.socket,
        frames: Frames,
        find_window: FindWindow,
        block_bytes: int,
        on_broken: Callable[[], None],
    ) -> None:
        """`on_broken` runs on the event loop if the client hangs up or breaks the framing."""
        self.paused = self.broken = False
        self._began = time.monotonic()
        self.client_waits_since = self._began  # The client's wait began no earlier than this.
        self._rings, self._connection, self._frames = rings, connection, frames
        self._find_window, self._block_bytes = find_window, block_bytes
        self._on_broken = on_broken
        self._loop, self._tenant = asyncio.get_running_loop(), TENANT.get()
        self._workers = rings.workers
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

        self._lock = threading.Lock()  # Guards reading the connection, and the next three flags.
        self._working = self._woken = self._closed = False
        # The event loop adds to the next two and sets `_stopped`. The copy thread owns the rest.
        self._pieces: deque[_Piece] = deque()  # These have blocks that no step has taken yet.
        self._unfinished: deque[_Piece] = deque()
        self._slots: deque[_Slot] = deque()  # These have blocks that no step has taken yet.
        self._steps: deque[_Step] = deque()  # These have begun and are not finished.
        self._waiting_slots = 0  # The client has offered this many and had no answer yet.
        self._offered = self._moved = 0
        self._piece_since = 0.0  # The oldest unfinished piece became the oldest at this time.
        self._ending = self._stopped = self._step_failed = False
        self._error: Exception | None = None

        self._stall_timer = self._loop.call_later(MAX_IDLE_SECONDS, self._pause_if_stalled)
        self._take_frames()  # The first slots usually came with the request.

    def piece_bytes(self, tenant_ram: int) -> int:
        """Gives only a fast client large pieces, since a piece holds RAM while it awaits slots."""
        speed = self._moved * self._block_bytes / (time.monotonic() - self._began)
        first = min(_FIRST_PIECE_BYTES, tenant_ram // 32)
        wanted = max(first, int(speed * _PIECE_SECONDS))
        return min(wanted, _MAX_PIECE_BYTES, tenant_ram // PIECES_IN_RAM)

    def copy(self, start: int, stop: int, copy: Copy) -> asyncio.Future[Copied]:
        piece = _Piece(stop, copy, deque(copy.moves), self._loop.create_future())
        if not self._unfinished:
            self._piece_since = time.monotonic()
        self._unfinished.append(piece)
        self._pieces.append(piece)
        self._wake()
        return piece.copied

    def pause(self) -> None:
        """Begins no more steps. The pieces end once the running steps have."""
        self._stopped = True
        self._wake()

    def close(self) -> None:
        """Gives the connection back. Call it only after every piece has ended."""
        self._stall_timer.cancel()
        with self._lock:
            self._closed = self._stopped = True
            self._rings.forget(self._connection.fileno())

    def _pause_if_stalled(self) -> None:
        now, idle_since = time.monotonic(), max(self._piece_since, self.client_waits_since)
        late = min(idle_since + MAX_IDLE_SECONDS, self._piece_since + 10 * MAX_IDLE_SECONDS) < now
        if late and self._unfinished and not self._waiting_slots:
            self.pause()
        else:
            self._wake()  # This notices a client that has hung up before the first piece.
            self._stall_timer = self._loop.call_later(MAX_IDLE_SECONDS / 2, self._pause_if_stalled)

    def _wake(self) -> None:
        with self._lock:
            self._woken = True
            if self._working or self._closed:
                return
            self._working = True
        self._workers.submit(self._tenant, self._work, self._after_work)

    def _work(self) -> bool:
        """Serves the ring on a copy thread, until it is idle or another job needs the thread.

        Returns True if there is more to do. The ring then queues again behind the waiting jobs.
        """
        workers = self._workers
        while True:
            self._woken = False
            self._read()
            if self._workers is not workers:
                return True
            while self._slots and self._pieces and not self._stopped:
                self._begin_step(self._slots[0], self._pieces[0])
            if self._steps:
                self._finish_step(self._steps.popleft())
                if workers.jobs:
                    return True
            elif self._stopped or (self._ending and not self._waiting_slots):
                self._end_pieces()
                return False
            elif not self._pieces or workers.jobs or not self._readable.poll(_LINGER_MS):
                return False

    def _after_work(self, more: bool | None, error: Exception | None) -> None:
        if error:  # This is a bug. The call reports it once the running steps have ended.
            self._stop(error)
        with self._lock:
            if not (more or error or self._woken) or self._closed:
                self._working = False
                if not self._stopped:
                    with suppress(OSError):  # If this fails, `_pause_if_stalled` wakes the ring.
                        self._rings.wake_when_readable(self._connection.fileno(), self._wake)
                return
        self._workers.submit(self._tenant, self._work, self._after_work)

    def _read(self) -> None:
        with self._lock:
            if self._stopped:
                return
            try:
                data = self._connection.recv(4096)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._frames.received += data
            self._take_frames() if data else self._break()

    def _take_frames(self) -> None:
        try:
            while not self._stopped and (data := self._frames.next()) is not None:
                message = pb.ClientFrame.FromString(data)
                if message.HasField("slot") and not self._ending:
                    self._add_slot(message.slot)
                elif message.end and not self._ending:
                    self._ending = True
                else:
                    self._break()
        except (DecodeError, FrameTooLong):
            self._break()
        except Refusal as refusal:
            self._stop(refusal)

    def _add_slot(self, slot: pb.Slot) -> None:
        count, offset = slot.count, slot.offset
        if not count or self._waiting_slots >= wire.MAX_WAITING_SLOTS:
            raise Invalid(f"a slot has 1 block or more, and {wire.MAX_WAITING_SLOTS} may wait")
        window = self._find_window(slot.window_id, offset, count * self._block_bytes)
        shift = offset - self._offered * self._block_bytes
        if not self._waiting_slots:
            self.client_waits_since = time.monotonic()
            self._workers = window.workers
        self._offered += count
        self._waiting_slots += 1
        self._slots.append(_Slot(window, shift, self._offered))

    def _begin_step(self, slot: _Slot, piece: _Piece) -> None:
        stop = min(slot.stop, piece.stop)
        moves = _take_moves(piece.moves, stop * self._block_bytes, slot.shift)
        try:
            finish = slot.window.begin(Copy(moves, *piece.copy[1:])) if moves else lambda: None
        except Refusal as refusal:
            self._stop(refusal)
            return
        self._steps.append(_Step(stop, stop == slot.stop, finish))
        if stop == slot.stop:
            self._slots.popleft()
        if stop == piece.stop:
            self._pieces.popleft()

    def _finish_step(self, step: _Step) -> None:
        if error := step.finish():
            self._step_failed = True
            self._stop(error)
        if self._step_failed:  # Nothing after a failed step counts.
            return
        self._moved = step.stop
        if step.ends_slot:
            self._waiting_slots -= 1
            self._tell_client()
        if self._unfinished[0].stop == step.stop:
            self._piece_since = time.monotonic()
            settle(self._unfinished.popleft().copied, Copied(step.stop))

    def _end_pieces(self) -> None:
        self._stopped = True
        while self._unfinished:
            self.paused = not self._error
            settle(self._unfinished.popleft().copied, Copied(self._moved, self._error))

    def _tell_client(self) -> None:
        data = frame(pb.DaemonFrame(moved=self._moved))
        self.client_waits_since = time.monotonic()
        try:
            sent = self._connection.send(data, socket.MSG_NOSIGNAL)
        except OSError:  # The client has gone, or has left hundreds of answers unread.
            sent = 0
        if sent < len(data):
            self._break()

    def _break(self) -> None:
        """Stops the ring because the client has hung up or has broken the protocol."""
        self.broken = True
        self._stop(NotAttached("the call's connection is closed"))
        self._loop.call_soon_threadsafe(self._on_broken)

    def _stop(self, error: Exception) -> None:
        self._error, self._stopped = self._error or error, True


def _take_moves(moves: deque[Move], end: int, shift: int) -> list[Move]:
    """Removes the moves before byte `end` of the call, and returns them with a window's offsets."""
    taken = []
    while moves and moves[0][0] < end:
        at, arena, length = moves.popleft()
        if (over := at + length - end) > 0:
            length -= over
            moves.appendleft((end, arena + length, over))
        taken.append((at + shift, arena, length))
    return taken
