from tierd.v1 import block_store_pb2 as _block_store_pb2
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
    __slots__ = ("tenant", "name", "block_bytes", "generation", "keys", "read", "offer", "listing", "takes_records")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    TAKES_RECORDS_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    name: str
    block_bytes: int
    generation: PeerGeneration
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    read: bool
    offer: PeerOffer
    listing: PeerListing
    takes_records: bool
    def __init__(self, tenant: _Optional[str] = ..., name: _Optional[str] = ..., block_bytes: _Optional[int] = ..., generation: _Optional[_Union[PeerGeneration, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., read: _Optional[bool] = ..., offer: _Optional[_Union[PeerOffer, _Mapping]] = ..., listing: _Optional[_Union[PeerListing, _Mapping]] = ..., takes_records: _Optional[bool] = ...) -> None: ...

class PeerChain(_message.Message):
    __slots__ = ("namespace", "keys", "age_seconds")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    namespace: _block_store_pb2.KnownNamespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    age_seconds: float
    def __init__(self, namespace: _Optional[_Union[_block_store_pb2.KnownNamespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class PeerOffer(_message.Message):
    __slots__ = ("chain", "source")
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    chain: PeerChain
    source: int
    def __init__(self, chain: _Optional[_Union[PeerChain, _Mapping]] = ..., source: _Optional[int] = ...) -> None: ...

class PeerListing(_message.Message):
    __slots__ = ("tenant", "model", "start")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    model: str
    start: int
    def __init__(self, tenant: _Optional[str] = ..., model: _Optional[str] = ..., start: _Optional[int] = ...) -> None: ...

class PeerResponse(_message.Message):
    __slots__ = ("generation", "present", "parents", "migrates", "has_room", "chains", "next", "total_bytes", "record_key")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    MIGRATES_FIELD_NUMBER: _ClassVar[int]
    HAS_ROOM_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECORD_KEY_FIELD_NUMBER: _ClassVar[int]
    generation: PeerGeneration
    present: bytes
    parents: _containers.RepeatedScalarFieldContainer[bytes]
    migrates: bool
    has_room: bool
    chains: _containers.RepeatedCompositeFieldContainer[PeerChain]
    next: int
    total_bytes: int
    record_key: bytes
    def __init__(self, generation: _Optional[_Union[PeerGeneration, _Mapping]] = ..., present: _Optional[bytes] = ..., parents: _Optional[_Iterable[bytes]] = ..., migrates: _Optional[bool] = ..., has_room: _Optional[bool] = ..., chains: _Optional[_Iterable[_Union[PeerChain, _Mapping]]] = ..., next: _Optional[int] = ..., total_bytes: _Optional[int] = ..., record_key: _Optional[bytes] = ...) -> None: ...
