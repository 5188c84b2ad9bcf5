from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClientFrame(_message.Message):
    __slots__ = ("open", "request", "slot", "end")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    open: str
    request: Request
    slot: Slot
    end: bool
    def __init__(self, open: _Optional[str] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., slot: _Optional[_Union[Slot, _Mapping]] = ..., end: _Optional[bool] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("method", "message", "token", "timeout_seconds", "ring")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    method: str
    message: bytes
    token: str
    timeout_seconds: float
    ring: bool
    def __init__(self, method: _Optional[str] = ..., message: _Optional[bytes] = ..., token: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., ring: _Optional[bool] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("window_id", "offset", "count")
    WINDOW_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    window_id: str
    offset: int
    count: int
    def __init__(self, window_id: _Optional[str] = ..., offset: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class DaemonFrame(_message.Message):
    __slots__ = ("response", "refusal", "moved", "paused")
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    response: bytes
    refusal: Refusal
    moved: int
    paused: int
    def __init__(self, response: _Optional[bytes] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., moved: _Optional[int] = ..., paused: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("message", "reason", "count")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    message: str
    reason: str
    count: int
    def __init__(self, message: _Optional[str] = ..., reason: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...
