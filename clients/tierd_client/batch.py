"""One put or one get: one call, through a window if there is a lifeline and inline if not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.v1 import block_store_pb2 as pb
from tierd_client.call_socket import CallConnection
from tierd_client.resources import need_message
from tierd_client.session import Session
from tierd_client.window import Window

Bytes = NDArray[np.uint8]


class Batch(NamedTuple):
    namespace: pb.Namespace
    keys: Sequence[bytes]
    parent: bytes | None = None
    request_id: str | None = None

    def part(self, start: int, stop: int) -> "Batch":
        if not start and stop >= len(self.keys):
            return self
        parent = self.keys[start - 1] if start else self.parent
        return Batch(self.namespace, self.keys[start:stop], parent, self.request_id)

    def request(self, session: Session, storing: bool, **fields: Any) -> tuple[str, Any]:
        """The method's name, and its request."""
        fields.update(
            namespace=self.namespace, keys=self.keys, caller=session.caller(self.request_id)
        )
        if storing:
            return "Put", pb.PutRequest(parent=self.parent, **fields)
        return "Get", pb.GetRequest(**fields)

    def put(self, session: Session, window: Window, offset: int = 0) -> int:
        if not session.lifeline:
            return self.put_inline(session, self._bytes(window, offset))
        return self.through(session, window, offset, storing=True)

    def get(self, session: Session, window: Window, offset: int = 0) -> int:
        if not session.lifeline:
            return self.get_inline(session, self._bytes(window, offset))
        return self.through(session, window, offset, storing=False)

    def put_inline(self, session: Session, data: Bytes) -> int:
        need_message(len(data))
        return int(session.call(*self.request(session, True, data=data.tobytes())).count)

    def get_inline(self, session: Session, out: Bytes) -> int:
        response = session.call(*self.request(session, False))
        data = np.frombuffer(response.data, np.uint8)
        out[: len(data)] = data
        return int(response.count)

    def through(
        self,
        session: Session,
        window: Window,
        offset: int,
        storing: bool,
        connection: CallConnection | None = None,
    ) -> int:
        span = pb.Span(window_id=window.attach(session), offset=offset)
        method, request = self.request(session, storing, span=span)
        return int(session.call(method, request, window.revoke, connection).count)

    def _bytes(self, window: Window, offset: int) -> Bytes:
        return np.frombuffer(
            window.buffer, np.uint8, len(self.keys) * self.namespace.block_bytes, offset
        )
