"""What can go wrong in a call."""


class TierdError(Exception):
    """`count` is how many leading blocks were done all the same. `reason` is one word."""

    reason = "error"

    def __init__(self, message: str, count: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.count = count
        self.reason = reason or self.reason


class InvalidArgument(TierdError, ValueError):
    reason = "invalid"


class Unsupported(InvalidArgument):
    """A model or a tensor layout that an adapter cannot cache correctly."""

    reason = "unsupported"


class Unavailable(TierdError):
    """The daemon is absent, or has stopped answering."""

    reason = "unavailable"


class Timeout(Unavailable):
    reason = "timeout"


class OutOfResources(Unavailable):
    """This process has no descriptors, threads or address space left. A later call may work."""

    reason = "resources"


class Refused(TierdError):
    """The daemon answered, and said no."""


class CudaUnavailable(TierdError):
    """The transfer mode that was asked for does not work here. `tierd doctor` says why."""

    reason = "cuda"


class WindowRevoked(TierdError):
    """A call through this window timed out or was interrupted, so the daemon may still touch it."""

    reason = "revoked"


def from_daemon(reason: str, message: str, count: int = 0) -> TierdError:
    kind = {"invalid": InvalidArgument, "revoked": WindowRevoked}.get(reason, Refused)
    return kind(message, count, reason)
