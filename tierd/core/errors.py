"""The ways in which the daemon says no."""


class StartError(Exception):
    """The daemon cannot start. The message says what to change."""


class Refusal(Exception):
    """A call that the daemon turns down, after it has done `count` leading blocks."""

    code = "INTERNAL"  # the gRPC status
    reason = "internal"  # one word, for clients and for the metrics

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


class Invalid(Refusal):
    code, reason = "INVALID_ARGUMENT", "invalid"


class Unauthenticated(Refusal):
    code, reason = "UNAUTHENTICATED", "unauthenticated"


class NotAttached(Refusal):
    code, reason = "NOT_FOUND", "not_attached"


class Revoked(Refusal):
    code, reason = "ABORTED", "revoked"


class Purged(Refusal):
    code, reason = "ABORTED", "purged"


class NoRoom(Refusal):
    code, reason = "RESOURCE_EXHAUSTED", "no_room"


class DiskBehind(Refusal):
    code, reason = "RESOURCE_EXHAUSTED", "disk_behind"


class OverLimit(Refusal):
    code, reason = "RESOURCE_EXHAUSTED", "over_limit"


class NoLowerTier(Refusal):
    code, reason = "FAILED_PRECONDITION", "no_lower_tier"


class TierFailed(Refusal):
    code, reason = "UNAVAILABLE", "tier_failed"


class CudaFailed(Refusal):
    code, reason = "FAILED_PRECONDITION", "cuda"
