"""The framing of the call socket, for daemon and client alike. See calls.proto."""

from google.protobuf.message import Message

from tierd.v1 import wire

_HEAD_BYTES = 4


class FrameTooLong(Exception):
    """A frame's length is over the limit, so the rest of the stream means nothing."""


def frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(_HEAD_BYTES, "little") + data


class Frames:
    """Cuts the bytes that were added to `received` into frames."""

    def __init__(self, max_bytes: int = wire.MAX_FRAME_BYTES) -> None:
        self._max_bytes = max_bytes
        self.received = bytearray()

    def next(self) -> bytes | None:
        """None until a whole frame has arrived."""
        received = self.received
        if len(received) < _HEAD_BYTES:
            return None
        length = int.from_bytes(received[:_HEAD_BYTES], "little")
        if length > self._max_bytes:
            raise FrameTooLong
        if len(received) < (end := _HEAD_BYTES + length):
            return None
        data = bytes(received[_HEAD_BYTES:end])
        del received[:end]
        return data
