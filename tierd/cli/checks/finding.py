from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "warn", "fail", "skip"]
    found: str
    advice: str = ""  # what to change
