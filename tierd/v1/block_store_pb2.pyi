from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_NONE: _ClassVar[Tier]
    TIER_GPU: _ClassVar[Tier]
    TIER_RAM: _ClassVar[Tier]
    TIER_DISK: _ClassVar[Tier]
    TIER_PEER: _ClassVar[Tier]
    TIER_SHARED: _ClassVar[Tier]
TIER_NONE: Tier
TIER_GPU: Tier
TIER_RAM: Tier
TIER_DISK: Tier
TIER_PEER: Tier
TIER_SHARED: Tier

class Namespace(_message.Message):
    __slots__ = ("name", "block_bytes", "model", "key_scheme", "traits")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEY_SCHEME_FIELD_NUMBER: _ClassVar[int]
    TRAITS_FIELD_NUMBER: _ClassVar[int]
    name: str
    block_bytes: int
    model: str
    key_scheme: str
    traits: str
    def __init__(self, name: _Optional[str] = ..., block_bytes: _Optional[int] = ..., model: _Optional[str] = ..., key_scheme: _Optional[str] = ..., traits: _Optional[str] = ...) -> None: ...

class Caller(_message.Message):
    __slots__ = ("client_id", "pod", "request_id")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    client_id: str
    pod: str
    request_id: str
    def __init__(self, client_id: _Optional[str] = ..., pod: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("window_id", "offset")
    WINDOW_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    window_id: str
    offset: int
    def __init__(self, window_id: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("namespace", "keys", "parent", "data", "span", "caller")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    parent: bytes
    data: bytes
    span: Span
    caller: Caller
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., parent: _Optional[bytes] = ..., data: _Optional[bytes] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("namespace", "keys", "span", "caller")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    span: Span
    caller: Caller
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ("count", "data", "tiers")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    count: int
    data: bytes
    tiers: _containers.RepeatedScalarFieldContainer[Tier]
    def __init__(self, count: _Optional[int] = ..., data: _Optional[bytes] = ..., tiers: _Optional[_Iterable[_Union[Tier, str]]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also", "caller", "nodes")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: Caller
    nodes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ..., nodes: _Optional[_Iterable[str]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("prefix", "tiers", "load_seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: int
    tiers: _containers.RepeatedScalarFieldContainer[Tier]
    load_seconds: float
    def __init__(self, prefix: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[Tier, str]]] = ..., load_seconds: _Optional[float] = ...) -> None: ...

class PromoteRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also", "caller", "no_wait")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: Caller
    no_wait: bool
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ..., no_wait: _Optional[bool] = ...) -> None: ...

class PromoteResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class DemoteRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also", "caller", "no_wait")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: Caller
    no_wait: bool
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ..., no_wait: _Optional[bool] = ...) -> None: ...

class DemoteResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also", "caller", "ttl_seconds", "label")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: Caller
    ttl_seconds: float
    label: str
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ..., ttl_seconds: _Optional[float] = ..., label: _Optional[str] = ...) -> None: ...

class PinResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also", "caller", "label", "whole_label")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    WHOLE_LABEL_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: Caller
    label: str
    whole_label: bool
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ..., label: _Optional[str] = ..., whole_label: _Optional[bool] = ...) -> None: ...

class UnpinResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ("namespace", "also", "whole_tenant", "every_size_of")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    WHOLE_TENANT_FIELD_NUMBER: _ClassVar[int]
    EVERY_SIZE_OF_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    whole_tenant: bool
    every_size_of: str
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., whole_tenant: _Optional[bool] = ..., every_size_of: _Optional[str] = ...) -> None: ...

class PurgeResponse(_message.Message):
    __slots__ = ("count", "nodes_behind")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    NODES_BEHIND_FIELD_NUMBER: _ClassVar[int]
    count: int
    nodes_behind: int
    def __init__(self, count: _Optional[int] = ..., nodes_behind: _Optional[int] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also", "caller", "kind")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[ReportRequest.Kind]
        KIND_HOLDS: _ClassVar[ReportRequest.Kind]
        KIND_USES: _ClassVar[ReportRequest.Kind]
        KIND_DROPPED: _ClassVar[ReportRequest.Kind]
        KIND_CLEARED: _ClassVar[ReportRequest.Kind]
    KIND_UNSPECIFIED: ReportRequest.Kind
    KIND_HOLDS: ReportRequest.Kind
    KIND_USES: ReportRequest.Kind
    KIND_DROPPED: ReportRequest.Kind
    KIND_CLEARED: ReportRequest.Kind
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    caller: Caller
    kind: ReportRequest.Kind
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., caller: _Optional[_Union[Caller, _Mapping]] = ..., kind: _Optional[_Union[ReportRequest.Kind, str]] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ...) -> None: ...

class LocateResponse(_message.Message):
    __slots__ = ("holders",)
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    def __init__(self, holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("node", "address", "attached_pods", "pod", "tier", "prefix", "load_seconds")
    NODE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_PODS_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    node: str
    address: str
    attached_pods: _containers.RepeatedScalarFieldContainer[str]
    pod: str
    tier: Tier
    prefix: int
    load_seconds: float
    def __init__(self, node: _Optional[str] = ..., address: _Optional[str] = ..., attached_pods: _Optional[_Iterable[str]] = ..., pod: _Optional[str] = ..., tier: _Optional[_Union[Tier, str]] = ..., prefix: _Optional[int] = ..., load_seconds: _Optional[float] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("namespaces",)
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[Namespace]
    def __init__(self, namespaces: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("sequence", "boot_id", "kind", "namespace", "tier", "keys", "pod", "tenant")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[WatchResponse.Kind]
        KIND_STORED: _ClassVar[WatchResponse.Kind]
        KIND_REMOVED: _ClassVar[WatchResponse.Kind]
        KIND_PURGED: _ClassVar[WatchResponse.Kind]
        KIND_SYNCED: _ClassVar[WatchResponse.Kind]
    KIND_UNSPECIFIED: WatchResponse.Kind
    KIND_STORED: WatchResponse.Kind
    KIND_REMOVED: WatchResponse.Kind
    KIND_PURGED: WatchResponse.Kind
    KIND_SYNCED: WatchResponse.Kind
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    boot_id: str
    kind: WatchResponse.Kind
    namespace: Namespace
    tier: Tier
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    pod: str
    tenant: str
    def __init__(self, sequence: _Optional[int] = ..., boot_id: _Optional[str] = ..., kind: _Optional[_Union[WatchResponse.Kind, str]] = ..., namespace: _Optional[_Union[Namespace, _Mapping]] = ..., tier: _Optional[_Union[Tier, str]] = ..., keys: _Optional[_Iterable[bytes]] = ..., pod: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("namespace", "keys", "also")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    also: _containers.RepeatedCompositeFieldContainer[Namespace]
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., also: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("prefix", "tiers", "misses", "failed_tiers", "another_tenant_has_it", "other_tenants")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    FAILED_TIERS_FIELD_NUMBER: _ClassVar[int]
    ANOTHER_TENANT_HAS_IT_FIELD_NUMBER: _ClassVar[int]
    OTHER_TENANTS_FIELD_NUMBER: _ClassVar[int]
    prefix: int
    tiers: _containers.RepeatedScalarFieldContainer[Tier]
    misses: _containers.RepeatedCompositeFieldContainer[Miss]
    failed_tiers: _containers.RepeatedCompositeFieldContainer[TierStatus]
    another_tenant_has_it: bool
    other_tenants: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, prefix: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[Tier, str]]] = ..., misses: _Optional[_Iterable[_Union[Miss, _Mapping]]] = ..., failed_tiers: _Optional[_Iterable[_Union[TierStatus, _Mapping]]] = ..., another_tenant_has_it: _Optional[bool] = ..., other_tenants: _Optional[_Iterable[str]] = ...) -> None: ...

class Miss(_message.Message):
    __slots__ = ("namespace", "cause", "time", "tier", "detail", "purged_at")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CAUSE_UNSPECIFIED: _ClassVar[Miss.Cause]
        CAUSE_NEVER_STORED: _ClassVar[Miss.Cause]
        CAUSE_NOT_STORED_LATELY: _ClassVar[Miss.Cause]
        CAUSE_EVICTED: _ClassVar[Miss.Cause]
        CAUSE_PURGED: _ClassVar[Miss.Cause]
        CAUSE_TIER_FAILED: _ClassVar[Miss.Cause]
        CAUSE_TOO_LARGE: _ClassVar[Miss.Cause]
    CAUSE_UNSPECIFIED: Miss.Cause
    CAUSE_NEVER_STORED: Miss.Cause
    CAUSE_NOT_STORED_LATELY: Miss.Cause
    CAUSE_EVICTED: Miss.Cause
    CAUSE_PURGED: Miss.Cause
    CAUSE_TIER_FAILED: Miss.Cause
    CAUSE_TOO_LARGE: Miss.Cause
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    PURGED_AT_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    cause: Miss.Cause
    time: float
    tier: Tier
    detail: str
    purged_at: float
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., cause: _Optional[_Union[Miss.Cause, str]] = ..., time: _Optional[float] = ..., tier: _Optional[_Union[Tier, str]] = ..., detail: _Optional[str] = ..., purged_at: _Optional[float] = ...) -> None: ...

class ListNamespacesRequest(_message.Message):
    __slots__ = ("name", "model")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class ListNamespacesResponse(_message.Message):
    __slots__ = ("namespaces", "gaps")
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[KnownNamespace]
    gaps: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, namespaces: _Optional[_Iterable[_Union[KnownNamespace, _Mapping]]] = ..., gaps: _Optional[_Iterable[str]] = ...) -> None: ...

class KnownNamespace(_message.Message):
    __slots__ = ("namespace", "tenant", "places", "last_use")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    LAST_USE_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    tenant: str
    places: _containers.RepeatedScalarFieldContainer[str]
    last_use: float
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., tenant: _Optional[str] = ..., places: _Optional[_Iterable[str]] = ..., last_use: _Optional[float] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("step", "done_bytes", "total_bytes", "finished", "blocks", "bytes", "left_blocks", "left_bytes", "problems")
    STEP_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LEFT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LEFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    step: str
    done_bytes: int
    total_bytes: int
    finished: bool
    blocks: int
    bytes: int
    left_blocks: int
    left_bytes: int
    problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, step: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., finished: _Optional[bool] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., left_blocks: _Optional[int] = ..., left_bytes: _Optional[int] = ..., problems: _Optional[_Iterable[str]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("fleet", "check_disk")
    FLEET_FIELD_NUMBER: _ClassVar[int]
    CHECK_DISK_FIELD_NUMBER: _ClassVar[int]
    fleet: bool
    check_disk: bool
    def __init__(self, fleet: _Optional[bool] = ..., check_disk: _Optional[bool] = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "boot_id", "node", "uptime_seconds", "tiers", "tenants", "clients", "namespaces", "index_blocks", "index_max_blocks", "pinned_bytes", "held_bytes", "page_locked_bytes", "fleet_id", "settings_error", "restart_needed", "refill_bytes", "lookup_blocks", "address", "nodes", "disk_shortfall_bytes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    INDEX_MAX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAGE_LOCKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLEET_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_ERROR_FIELD_NUMBER: _ClassVar[int]
    RESTART_NEEDED_FIELD_NUMBER: _ClassVar[int]
    REFILL_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    DISK_SHORTFALL_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: str
    boot_id: str
    node: str
    uptime_seconds: float
    tiers: _containers.RepeatedCompositeFieldContainer[TierStatus]
    tenants: _containers.RepeatedCompositeFieldContainer[TenantStatus]
    clients: _containers.RepeatedCompositeFieldContainer[ClientStatus]
    namespaces: _containers.RepeatedCompositeFieldContainer[NamespaceStatus]
    index_blocks: int
    index_max_blocks: int
    pinned_bytes: int
    held_bytes: int
    page_locked_bytes: int
    fleet_id: str
    settings_error: str
    restart_needed: _containers.RepeatedScalarFieldContainer[str]
    refill_bytes: int
    lookup_blocks: int
    address: str
    nodes: _containers.RepeatedCompositeFieldContainer[StatusResponse]
    disk_shortfall_bytes: int
    def __init__(self, version: _Optional[str] = ..., boot_id: _Optional[str] = ..., node: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., tiers: _Optional[_Iterable[_Union[TierStatus, _Mapping]]] = ..., tenants: _Optional[_Iterable[_Union[TenantStatus, _Mapping]]] = ..., clients: _Optional[_Iterable[_Union[ClientStatus, _Mapping]]] = ..., namespaces: _Optional[_Iterable[_Union[NamespaceStatus, _Mapping]]] = ..., index_blocks: _Optional[int] = ..., index_max_blocks: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., held_bytes: _Optional[int] = ..., page_locked_bytes: _Optional[int] = ..., fleet_id: _Optional[str] = ..., settings_error: _Optional[str] = ..., restart_needed: _Optional[_Iterable[str]] = ..., refill_bytes: _Optional[int] = ..., lookup_blocks: _Optional[int] = ..., address: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[StatusResponse, _Mapping]]] = ..., disk_shortfall_bytes: _Optional[int] = ...) -> None: ...

class TierStatus(_message.Message):
    __slots__ = ("tier", "capacity_bytes", "used_bytes", "blocks", "error", "detail", "unwritten_bytes", "hit_blocks", "key_id", "old_blocks", "unreadable_blocks", "unwiped_bytes")
    TIER_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    HIT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    OLD_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNREADABLE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNWIPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    tier: Tier
    capacity_bytes: int
    used_bytes: int
    blocks: int
    error: str
    detail: str
    unwritten_bytes: int
    hit_blocks: int
    key_id: str
    old_blocks: int
    unreadable_blocks: int
    unwiped_bytes: int
    def __init__(self, tier: _Optional[_Union[Tier, str]] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., blocks: _Optional[int] = ..., error: _Optional[str] = ..., detail: _Optional[str] = ..., unwritten_bytes: _Optional[int] = ..., hit_blocks: _Optional[int] = ..., key_id: _Optional[str] = ..., old_blocks: _Optional[int] = ..., unreadable_blocks: _Optional[int] = ..., unwiped_bytes: _Optional[int] = ...) -> None: ...

class TenantStatus(_message.Message):
    __slots__ = ("name", "ram_bytes", "disk_bytes", "ram_quota", "disk_quota", "lookup_blocks", "hit_blocks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAM_QUOTA_FIELD_NUMBER: _ClassVar[int]
    DISK_QUOTA_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HIT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    ram_bytes: int
    disk_bytes: int
    ram_quota: int
    disk_quota: int
    lookup_blocks: int
    hit_blocks: int
    def __init__(self, name: _Optional[str] = ..., ram_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., ram_quota: _Optional[int] = ..., disk_quota: _Optional[int] = ..., lookup_blocks: _Optional[int] = ..., hit_blocks: _Optional[int] = ...) -> None: ...

class ClientStatus(_message.Message):
    __slots__ = ("pod", "windows", "window_bytes", "gpu_blocks", "tenant")
    POD_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    pod: str
    windows: int
    window_bytes: int
    gpu_blocks: int
    tenant: str
    def __init__(self, pod: _Optional[str] = ..., windows: _Optional[int] = ..., window_bytes: _Optional[int] = ..., gpu_blocks: _Optional[int] = ..., tenant: _Optional[str] = ...) -> None: ...

class NamespaceStatus(_message.Message):
    __slots__ = ("namespace", "tenant", "ram_bytes", "disk_bytes", "last_use")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAST_USE_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    tenant: str
    ram_bytes: int
    disk_bytes: int
    last_use: float
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., tenant: _Optional[str] = ..., ram_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., last_use: _Optional[float] = ...) -> None: ...
