"""Who is asking, and for how long the store may make them wait."""

from collections.abc import Callable
from dataclasses import dataclass

from tierd.index.engines import Engine

MAX_WAIT = 60.0  # for a call with a later deadline, or none


@dataclass
class Call:
    tenant: str
    deadline: float  # monotonic; a little before the caller's own
    pod: str = ""
    request_id: str = ""
    model: str = ""
    key_scheme: str = ""
    admin: bool = False
    engine: Engine | None = None  # if the caller is attached
    # Hears how many leading blocks a put or a get has done, and may then move the deadline.
    on_progress: Callable[[int], None] | None = None
