"""The call socket as a client in another language sees it: frames, and no checks."""

import mmap
import socket

from tests.support.raw import Raw, ask
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import calls_pb2, wire
from tierd.v1.frames import Frames, frame


def packed(**fields):
    return frame(calls_pb2.ClientFrame(**fields))


class RawCalls(Raw):
    """An attached client with one window, whose control page and bytes are at `mapping`."""

    def __init__(self, daemon, window_bytes, tenant="default", token=""):
        super().__init__(daemon, tenant)
        self.token, self._calls_path = token, f"{daemon.settings['socket']}{wire.CALLS_SUFFIX}"
        self.attachment, fd = self.connect(), self.memfd(window_bytes)
        self.id = ask(self.attachment, hello={"tenant": tenant, "token": token}).id
        self.window_id = ask(self.attachment, [fd], add_window={"size": window_bytes}).id
        self.mapping = mmap.mmap(fd, wire.CONTROL_BYTES + window_bytes)
        self.memory = memoryview(self.mapping)[wire.CONTROL_BYTES :]

    def dial(self, opened=True):
        connection = self.enter_context(Connection(self._calls_path))
        if opened:
            connection.sendall(packed(open=self.id))
            assert connection.next().HasField("response")
        return connection

    def request(self, method, ring=False, timeout=20, **fields):
        kind = getattr(pb, f"{method}Request")
        if "caller" in kind.DESCRIPTOR.fields_by_name:
            fields.setdefault("caller", {"client_id": self.id})
        request = {"method": method, "message": kind(**fields).SerializeToString(), "ring": ring}
        return packed(request=request | {"token": self.token, "timeout_seconds": timeout})

    def slot(self, count, offset=0):
        return packed(slot={"window_id": self.window_id, "offset": offset, "count": count})


class Connection(socket.socket):
    def __init__(self, path):
        super().__init__(socket.AF_UNIX, socket.SOCK_STREAM)
        self._frames = Frames()
        self.settimeout(20)
        self.connect(path)

    def next(self):
        """The next frame, or None once the daemon has hung up."""
        while (data := self._frames.next()) is None:
            try:
                received = self.recv(1 << 16)
            except ConnectionResetError:
                return None
            if not received:
                return None
            self._frames.received += received
        return calls_pb2.DaemonFrame.FromString(data)

    def last(self):
        """The frame that ends the running call."""
        while (answer := self.next()) and answer.HasField("moved"):
            pass
        return answer
