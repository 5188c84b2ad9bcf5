"""A stand-in for the network between two processes: a TCP relay that watches, damages or stalls."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self.downstream = lambda data, offset: data  # sees what the server sends, and may change it
        self.seen = bytearray()
        self.target = ("127.0.0.1", int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets += [near, far := socket.create_connection(self.target)]
                for ends in (near, far, False), (far, near, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_down):
        offset = 0
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if is_down:
                    self.seen += data
                    data, offset = self.downstream(data, offset), offset + len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
