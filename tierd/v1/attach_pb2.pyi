from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AttachRequest(_message.Message):
    __slots__ = ("hello", "add_window", "release_window")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ADD_WINDOW_FIELD_NUMBER: _ClassVar[int]
    RELEASE_WINDOW_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    add_window: AddWindow
    release_window: ReleaseWindow
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., add_window: _Optional[_Union[AddWindow, _Mapping]] = ..., release_window: _Optional[_Union[ReleaseWindow, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("tenant", "pod", "token")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    pod: str
    token: str
    def __init__(self, tenant: _Optional[str] = ..., pod: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class AddWindow(_message.Message):
    __slots__ = ("size", "cuda", "fallback")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    size: int
    cuda: CudaMemory
    fallback: str
    def __init__(self, size: _Optional[int] = ..., cuda: _Optional[_Union[CudaMemory, _Mapping]] = ..., fallback: _Optional[str] = ...) -> None: ...

class CudaMemory(_message.Message):
    __slots__ = ("gpu_uuid", "ipc_handle", "pattern")
    GPU_UUID_FIELD_NUMBER: _ClassVar[int]
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    gpu_uuid: bytes
    ipc_handle: bytes
    pattern: bytes
    def __init__(self, gpu_uuid: _Optional[bytes] = ..., ipc_handle: _Optional[bytes] = ..., pattern: _Optional[bytes] = ...) -> None: ...

class ReleaseWindow(_message.Message):
    __slots__ = ("window_id",)
    WINDOW_ID_FIELD_NUMBER: _ClassVar[int]
    window_id: str
    def __init__(self, window_id: _Optional[str] = ...) -> None: ...

class AttachResponse(_message.Message):
    __slots__ = ("error", "reason", "id", "open_gpus", "has_call_socket")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OPEN_GPUS_FIELD_NUMBER: _ClassVar[int]
    HAS_CALL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    error: str
    reason: str
    id: str
    open_gpus: _containers.RepeatedScalarFieldContainer[bytes]
    has_call_socket: bool
    def __init__(self, error: _Optional[str] = ..., reason: _Optional[str] = ..., id: _Optional[str] = ..., open_gpus: _Optional[_Iterable[bytes]] = ..., has_call_socket: _Optional[bool] = ...) -> None: ...
