"""A stand-in for an S3 service that misbehaves: it passes requests to a real one, or answers them.

Its replies follow the S3 API reference.
"""

import http.client
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def error(status, code, details=""):
    return Reply(status, f"<Error><Code>{code}</Code>{details}</Error>".encode())


class Proxy(ThreadingHTTPServer):
    """`rule(request)` may return a Reply; `request.forward()` gives the real one."""

    request_queue_size = 256

    def __init__(self, s3, certificate=None):
        super().__init__(("127.0.0.1", 0), _Request)
        self.s3, self.requests, self.rule = s3, [], lambda request: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}"
        self.url = s3.new_url(self.endpoint)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    def forward(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.s3.port, timeout=30)
        connection.request(self.command, self.path, self.body, dict(self.headers))
        with connection.getresponse() as response:
            reply = Reply(response.status, response.read(), response.getheaders())
        connection.close()
        return reply

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        reply = self.server.rule(self) or self.forward()
        self.send_response_only(reply.status)
        for name, value in reply.headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer
