"""Passes one call's blocks through a few slots of the client's, without the event loop.

The event loop adds pieces, which say where runs of blocks lie in the arena. The client adds slots,
over the call's connection. Wherever a piece and a slot overlap, a copy thread gets a step to do.
The thread that finishes a slot tells the client, and the one that finishes a piece tells the loop.

No thread ever waits for a client: one thread listens to all rings, and every send is non-blocking.
The slots are named only in frames, so a client has no counter in shared memory to corrupt.
"""

import asyncio
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tierd.errors import Invalid, NotAttached, Refusal
from tierd.transfer.base import Copied, Copy, Move, Window
from tierd.v1 import calls_pb2 as pb
from tierd.v1 import wire
from tierd.v1.frames import Frames, FrameTooLong, frame
from tierd.workers import settle

# A call is paused when its client has been this slow with one piece, so that the piece's RAM is
# free for others again.
MAX_PIECE_SECONDS = 1.0

# Finds a client's window by its id, and checks that it has this offset and size.
FindWindow = Callable[[str, int, int], Window]


class _Slot(NamedTuple):
    window: Window
    shift: int  # from a byte's offset in the call to its offset in the window
    stop: int  # like all starts and stops here, in blocks of the call


class _Piece(NamedTuple):
    stop: int
    copy: Copy
    moves: deque[Move]  # those that no step has taken
    copied: asyncio.Future[Copied]


@dataclass(slots=True)
class _Step:
    stop: int
    ends_slot: bool
    running: bool = True
    failed: bool = False


class RingReader:
    """The thread that reads the connections of all running ring calls."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        threading.Thread(target=self._listen, name="ring", daemon=True).start()

    def add(self, fd: int, read: Callable[[], None]) -> None:
        self._readers[fd] = read
        self._epoll.register(fd, select.EPOLLIN)

    def remove(self, fd: int) -> None:
        """`read` may still be called once more."""
        if self._readers.pop(fd, None):
            self._epoll.unregister(fd)

    def _listen(self) -> None:
        while True:
            for fd, _ in self._epoll.poll(maxevents=64):
                if read := self._readers.get(fd):
                    read()


class Ring:
    """The endpoint of one ring call. It owns the call's connection from `listen` until `close`."""

    waits_for_caller = True

    def __init__(
        self,
        reader: RingReader,
        connection: socket.socket,
        frames: Frames,
        find_window: FindWindow,
        block_bytes: int,
        on_broken: Callable[[], None],
    ) -> None:
        """`on_broken` runs on the event loop if the client hangs up or breaks the framing."""
        self.paused = False
        self.broken = False
        self.client_waits_since = time.monotonic()  # or the client began to wait later
        self._reader, self._connection, self._frames = reader, connection, frames
        self._find_window, self._block_bytes = find_window, block_bytes
        self._on_broken = on_broken
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._slots: deque[_Slot] = deque()  # that have blocks left which no step has taken
        self._pieces: deque[_Piece] = deque()  # likewise
        self._steps: deque[_Step] = deque()  # started, in order
        self._unfinished: deque[_Piece] = deque()
        self._waiting_slots = 0  # offered and not yet answered
        self._offered = self._moved = 0
        self._piece_since = 0.0  # when the oldest unfinished piece became the oldest
        self._ending = self._stopped = False
        self._error: Exception | None = None
        self._watch = self._loop.call_later(MAX_PIECE_SECONDS, self._pause_if_stalled)

    def listen(self) -> None:
        with self._lock:
            self._take_frames()
            if not self._stopped:
                self._reader.add(self._connection.fileno(), self._read)

    def copy(self, start: int, stop: int, copy: Copy) -> asyncio.Future[Copied]:
        piece = _Piece(stop, copy, deque(copy.moves), self._loop.create_future())
        with self._lock:
            if not self._unfinished:
                self._piece_since = time.monotonic()
            self._pieces.append(piece)
            self._unfinished.append(piece)
            self._advance()
        return piece.copied

    def pause(self) -> None:
        """Starts no more steps. The pieces end once the running ones have."""
        with self._lock:
            self._stop(None)
            self._advance()

    def close(self) -> None:
        """Gives the connection back. Every piece has ended."""
        self._watch.cancel()
        with self._lock:
            self._stop(None)

    def _pause_if_stalled(self) -> None:
        with self._lock:
            late = time.monotonic() > self._piece_since + MAX_PIECE_SECONDS
            if late and self._unfinished and not self._waiting_slots:
                self._stop(None)
                self._advance()
        self._watch = self._loop.call_later(MAX_PIECE_SECONDS / 4, self._pause_if_stalled)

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
            if data:
                self._frames.received += data
                self._take_frames()
            else:
                self._break()
            self._advance()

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
        self._offered += count
        self._waiting_slots += 1
        self._slots.append(_Slot(window, shift, self._offered))

    def _advance(self) -> None:
        """Starts the steps that can start, and reports the slots and pieces that are finished."""
        while self._slots and self._pieces and not self._stopped:
            self._start_step(self._slots[0], self._pieces[0])
        steps, moved = self._steps, 0
        while steps and not (steps[0].running or steps[0].failed):
            step = steps.popleft()
            self._moved = step.stop
            if step.ends_slot:
                self._waiting_slots -= 1
                moved = step.stop
        if moved and not self.broken:
            self._tell_client(moved)
        if self._ending and not self._waiting_slots:
            self._stop(None)
        over = self._stopped and not any(step.running for step in steps)
        while self._unfinished and (over or self._unfinished[0].stop <= self._moved):
            piece, self._piece_since = self._unfinished.popleft(), time.monotonic()
            if piece.stop <= self._moved:
                settle(piece.copied, Copied(piece.stop))
            else:
                self.paused = not self._error
                settle(piece.copied, Copied(self._moved, self._error))

    def _start_step(self, slot: _Slot, piece: _Piece) -> None:
        stop = min(slot.stop, piece.stop)
        step = _Step(stop, ends_slot=stop == slot.stop)
        self._steps.append(step)
        if step.ends_slot:
            self._slots.popleft()
        if stop == piece.stop:
            self._pieces.popleft()
        moves = _take_moves(piece.moves, stop * self._block_bytes, slot.shift)
        step.running = bool(moves)
        try:
            if moves:
                _, to_arena, tenant, meter, _ = piece.copy
                copy = Copy(moves, to_arena, tenant, meter, in_ring=True)
                slot.window.start(copy, partial(self._step_ended, step))
        except Refusal as refusal:
            step.running, step.failed = False, True
            self._stop(refusal)

    def _step_ended(self, step: _Step, error: Exception | None) -> None:
        with self._lock:
            step.running, step.failed = False, bool(error)
            if error:
                self._stop(error)
            self._advance()

    def _tell_client(self, moved: int) -> None:
        data = frame(pb.DaemonFrame(moved=moved))
        self.client_waits_since = time.monotonic()
        try:
            sent = self._connection.send(data, socket.MSG_NOSIGNAL)
        except OSError:  # It has gone, or has left hundreds of answers unread.
            sent = 0
        if sent < len(data):
            self._break()

    def _break(self) -> None:
        self.broken = True
        self._stop(NotAttached("the call's connection is closed"))
        self._loop.call_soon_threadsafe(self._on_broken)

    def _stop(self, error: Exception | None) -> None:
        self._error = self._error or error
        if not self._stopped:
            self._stopped = True
            self._reader.remove(self._connection.fileno())


def _take_moves(moves: deque[Move], end: int, shift: int) -> list[Move]:
    """Removes what lies before the byte `end` of the call, and gives it a window's offsets."""
    taken = []
    while moves and moves[0][0] < end:
        at, arena, length = moves.popleft()
        if (over := at + length - end) > 0:
            length -= over
            moves.appendleft((end, arena + length, over))
        taken.append((at + shift, arena, length))
    return taken
