from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PeerHello(_message.Message):
    __slots__ = ("version", "nonce", "proof")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    version: int
    nonce: bytes
    proof: bytes
    def __init__(self, version: _Optional[int] = ..., nonce: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class PeerGeneration(_message.Message):
    __slots__ = ("tenant", "namespace")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    tenant: int
    namespace: int
    def __init__(self, tenant: _Optional[int] = ..., namespace: _Optional[int] = ...) -> None: ...

class PeerRequest(_message.Message):
    __slots__ = ("tenant", "name", "block_bytes", "generation", "keys", "read")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    name: str
    block_bytes: int
    generation: PeerGeneration
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    read: bool
    def __init__(self, tenant: _Optional[str] = ..., name: _Optional[str] = ..., block_bytes: _Optional[int] = ..., generation: _Optional[_Union[PeerGeneration, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., read: _Optional[bool] = ...) -> None: ...

class PeerResponse(_message.Message):
    __slots__ = ("generation", "present", "parents")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    generation: PeerGeneration
    present: bytes
    parents: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, generation: _Optional[_Union[PeerGeneration, _Mapping]] = ..., present: _Optional[bytes] = ..., parents: _Optional[_Iterable[bytes]] = ...) -> None: ...
