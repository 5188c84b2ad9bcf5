"""Writes and reads the call socket's frames, for the daemon and the client. See calls.proto."""

from google.protobuf.message import Message

from tierd.v1 import wire

_HEAD_BYTES = 4


class FrameTooLong(Exception):
    """A frame's length is over the limit, so the rest of the stream cannot be read."""


def frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(_HEAD_BYTES, "little") + data


class Frames:
    """Cuts the bytes that were added to `received` into frames."""

    def __init__(self, max_bytes: int = wire.MAX_FRAME_BYTES) -> None:
        self._max_bytes = max_bytes
        self.received = bytearray()

    def next(self) -> bytes | None:
        """Removes and returns the next frame's message, or None if it has not arrived whole."""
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
