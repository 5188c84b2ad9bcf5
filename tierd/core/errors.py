"""The daemon's errors: one that stops it from starting, and those that refuse a call."""


class StartError(Exception):
    """The daemon cannot start. The message says what to change."""


class Refusal(Exception):
    """A call that the daemon turns down, after it has done `count` leading blocks."""

    code = "INTERNAL"  # The gRPC status.
    reason = "internal"  # One word, for clients and for the metrics.

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count


class Invalid(Refusal):
    """The request is malformed, or past a limit for one call."""

    code, reason = "INVALID_ARGUMENT", "invalid"


class Unauthenticated(Refusal):
    """The token is missing or wrong."""

    code, reason = "UNAUTHENTICATED", "unauthenticated"


class NotAttached(Refusal):
    """The call names a client or a window that the daemon does not know."""

    code, reason = "NOT_FOUND", "not_attached"


class Revoked(Refusal):
    """The client took its window back before the copy ended."""

    code, reason = "ABORTED", "revoked"


class Purged(Refusal):
    """The namespace was purged during the put."""

    code, reason = "ABORTED", "purged"


class NoRoom(Refusal):
    """RAM or the index is full of blocks that cannot be evicted."""

    code, reason = "RESOURCE_EXHAUSTED", "no_room"


class WritesBehind(Refusal):
    """Too much of RAM is waiting to be written to a lower tier."""

    code, reason = "RESOURCE_EXHAUSTED", "disk_behind"


class OverLimit(Refusal):
    """A limit of the node is reached. The call may work later."""

    code, reason = "RESOURCE_EXHAUSTED", "over_limit"


class NoLowerTier(Refusal):
    """A demote has no tier to demote to."""

    code, reason = "FAILED_PRECONDITION", "no_lower_tier"
    ADVICE = "there is no tier below RAM to demote to: set disk.path or shared.url"


class TierFailed(Refusal):
    """The call needs a tier that is marked failed."""

    code, reason = "UNAVAILABLE", "tier_failed"


class CudaFailed(Refusal):
    """The daemon cannot use a client's GPU memory."""

    code, reason = "FAILED_PRECONDITION", "cuda"
