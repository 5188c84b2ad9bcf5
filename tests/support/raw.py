"""The API as a client in another language sees it: messages and sockets, and no checks."""

import fcntl
import mmap
import os
import socket
from contextlib import ExitStack

import grpc
import pytest

from tierd.v1 import attach_pb2, wire
from tierd.v1 import block_store_pb2 as pb

_ANY_LENGTH = [("grpc.max_receive_message_length", -1)]


class Raw(ExitStack):
    def __init__(self, daemon, tenant="default"):
        super().__init__()
        self.channel = self.enter_context(grpc.insecure_channel(daemon.address, _ANY_LENGTH))
        self.tenant = tenant
        self._path = f"{daemon.settings['socket']}.attach"

    def start(self, name, request):
        """Sends bytes as they are, and returns a future."""
        response = getattr(pb, f"{name}Response")
        method = self.channel.unary_unary(f"/{wire.SERVICE}/{name}", None, response.FromString)
        return method.future(request, 20, [("tierd-tenant", self.tenant)])

    def send(self, name, **fields):
        return self.start(name, getattr(pb, f"{name}Request")(**fields).SerializeToString())

    def call(self, name, **fields):
        return self.send(name, **fields).result()

    def refusal(self, name, **fields):
        with pytest.raises(grpc.RpcError) as raised:
            self.call(name, **fields)
        return raised.value.code().name, raised.value.details()

    def connect(self):
        connection = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.settimeout(20)
        connection.connect(self._path)
        return connection

    def attach(self):
        """A connection to the attach socket, and the id that it was given."""
        connection = self.connect()
        return connection, ask(connection, hello={"tenant": self.tenant}).id

    def memfd(self, size, sealed=True, allocated=True):
        fd = os.memfd_create("raw", os.MFD_ALLOW_SEALING)
        self.callback(os.close, fd)
        (os.posix_fallocate(fd, 0, 4096 + size) if allocated else os.ftruncate(fd, 4096 + size))
        if sealed:
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return fd

    def window(self, size):
        """The fields that name a new window in a call, and its memory after the control page."""
        (connection, client_id), fd = self.attach(), self.memfd(size)
        window_id = ask(connection, [fd], add_window={"size": size}).id
        fields = {"caller": {"client_id": client_id}, "span": {"window_id": window_id}}
        return fields, mmap.mmap(fd, size, offset=4096)


def ask(connection, fds=(), data=None, **request):
    data = data or attach_pb2.AttachRequest(**request).SerializeToString()
    socket.send_fds(connection, [data], fds) if fds else connection.send(data)
    return attach_pb2.AttachResponse.FromString(connection.recv(4096))
