"""One put or one get: one RPC, through a window if there is a lifeline and inline if not."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierd.v1 import block_store_pb2 as pb
from tierd_client.session import Session
from tierd_client.window import Window

Bytes = NDArray[np.uint8]


class Batch(NamedTuple):
    namespace: pb.Namespace
    keys: Sequence[bytes]
    parent: bytes | None = None
    request_id: str | None = None

    def part(self, start: int, stop: int) -> "Batch":
        parent = self.keys[start - 1] if start else self.parent
        return self._replace(keys=self.keys[start:stop], parent=parent)

    def put(self, session: Session, window: Window, offset: int = 0) -> int:
        if not session.lifeline:
            return self.put_inline(session, self._bytes(window, offset))
        request = pb.PutRequest(
            namespace=self.namespace,
            keys=self.keys,
            parent=self.parent,
            caller=session.caller(self.request_id),
            span=pb.Span(window_id=window.attach(session), offset=offset),
        )
        return int(session.call("Put", request, window.revoke).count)

    def get(self, session: Session, window: Window, offset: int = 0) -> int:
        if not session.lifeline:
            return self.get_inline(session, self._bytes(window, offset))
        request = pb.GetRequest(
            namespace=self.namespace,
            keys=self.keys,
            caller=session.caller(self.request_id),
            span=pb.Span(window_id=window.attach(session), offset=offset),
        )
        return int(session.call("Get", request, window.revoke).count)

    def put_inline(self, session: Session, data: Bytes) -> int:
        request = pb.PutRequest(
            namespace=self.namespace,
            keys=self.keys,
            parent=self.parent,
            caller=session.caller(self.request_id),
            data=data.tobytes(),
        )
        return int(session.call("Put", request).count)

    def get_inline(self, session: Session, out: Bytes) -> int:
        caller = session.caller(self.request_id)
        response = session.call(
            "Get", pb.GetRequest(namespace=self.namespace, keys=self.keys, caller=caller)
        )
        data = np.frombuffer(response.data, np.uint8)
        out[: len(data)] = data
        return int(response.count)

    def _bytes(self, window: Window, offset: int) -> Bytes:
        return np.frombuffer(
            window.buffer, np.uint8, len(self.keys) * self.namespace.block_bytes, offset
        )
